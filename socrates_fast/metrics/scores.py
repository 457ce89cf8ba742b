"""The prediction and the three scores of each row."""

from typing import Literal, NamedTuple, get_args

from torch import Tensor

from socrates_fast.backends import Backend
from socrates_fast.metrics.inputs import Array, Kind
from socrates_fast.metrics.scan import Scanner
from socrates_kernels.interface import Field

Score = Literal["confidence", "gap", "idk"]
KEY_FIELDS: dict[Score, Field] = {"confidence": "confidence_key", "gap": "gap_key", "idk": "idk_key"}


class Scores(NamedTuple):
    """One entry for each row. A key is its score's log-odds, and still ranks where the score rounds to 1."""

    prediction: Tensor
    confidence: Tensor
    confidence_key: Tensor
    gap_key: Tensor
    idk_key: Tensor | None = None

    @property
    def gap(self) -> Tensor:
        """The largest probability of a real class minus the second largest."""
        return self.gap_key.sigmoid()

    @property
    def idk(self) -> Tensor | None:
        """1 − p_idk."""
        return None if self.idk_key is None else self.idk_key.sigmoid()

    def key(self, score: Score) -> Tensor:
        """The ranking key of a score, by name."""
        check_score(score, self.idk_key is not None)
        return getattr(self, KEY_FIELDS[score])


def scores(
    logits: Array, *, idk: bool, kind: Kind = "logits", temperature: float = 1.0, backend: Backend = "auto"
) -> Scores:
    """Score each row. The prediction is the first largest real class, and never idk."""
    keep: list[Field] = ["prediction", "confidence", *(KEY_FIELDS[name] for name in score_names(idk))]
    fields = Scanner(idk, kind, temperature, backend).scan_unlabelled(logits, keep)
    return Scores(*(fields[name] for name in keep))


def score_names(idk: bool) -> tuple[Score, ...]:
    """A model's scores, in the order of a tally's ranking bins."""
    return get_args(Score)[: 3 if idk else 2]


def check_score(score: str, idk: bool) -> None:
    if score not in KEY_FIELDS:
        raise ValueError(f"score is {score!r}; it must be one of {', '.join(KEY_FIELDS)}")
    if score == "idk" and not idk:
        raise ValueError("the idk score needs a model with an idk output; use confidence or gap")
