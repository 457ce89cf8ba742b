"""The prediction and the scores of each row."""

from typing import NamedTuple

import numpy as np
from torch import Tensor

from socrates_fast.backends import Backend
from socrates_fast.metrics.inputs import Array, Kind
from socrates_fast.metrics.scan import Scanner
from socrates_fast.rows import positions_of
from socrates_fast.score_table import check_score, score_names


class _AlwaysScanned(NamedTuple):
    prediction: Tensor
    confidence: Tensor
    confidence_key: Tensor
    gap_key: Tensor
    idk_key: Tensor | None = None


class Scores(_AlwaysScanned):
    """One entry for each row. A key is its score's log-odds, and still ranks where the score rounds to 1.

    It unpacks into the five fields that every scan gives. A key that was asked for is an attribute only.
    """

    pnorm_key: Tensor | None = None

    @property
    def gap(self) -> Tensor:
        """The largest probability of a real class minus the second largest."""
        return self.gap_key.sigmoid()

    @property
    def idk(self) -> Tensor | None:
        """1 − p_idk."""
        return None if self.idk_key is None else self.idk_key.sigmoid()

    @property
    def pnorm(self) -> Tensor | None:
        """The largest of the real classes' centred logits, over their 5-norm."""
        return None if self.pnorm_key is None else self.pnorm_key.sigmoid()

    def key(self, score: str) -> Tensor:
        """The ranking key of a score, by name."""
        check_score(score, self.idk_key is not None)
        if (key := getattr(self, f"{score}_key")) is None:
            raise ValueError(f"{score} is computed only on request: pass {score}=True to scores")
        return key


def scores(
    logits: Array,
    *,
    idk: bool,
    kind: Kind = "logits",
    temperature: float = 1.0,
    backend: Backend = "auto",
    class_dim: int = 1,
    pnorm: bool = False,
) -> Scores:
    """Score each row. The prediction is the first largest real class, and never idk.

    >>> import torch
    >>> scores(torch.tensor([[0.2, 0.6, 0.2]]), idk=True, kind="probs").confidence
    tensor([0.7500])
    """
    scanner = Scanner(idk, kind, temperature, backend, class_dim)
    always = ["prediction", "confidence", *(f"{name}_key" for name in score_names(idk))]
    if pnorm:
        check_score_of(logits, "pnorm", idk, class_dim)
    fields = scanner.fields(logits, None, always + ["pnorm_key"] * pnorm)
    result = Scores(*(fields[name] for name in always))
    if pnorm:
        result.pnorm_key = fields["pnorm_key"]
    return result


def check_score_of(logits: Array, score: str, idk: bool, class_dim: int) -> None:
    """Refuse a score that these logits cannot give."""
    shape = np.shape(logits)
    positions_of(shape, class_dim)
    check_score(score, idk, classes=shape[class_dim] - idk)
