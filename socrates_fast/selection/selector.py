"""A score, a temperature and a threshold: the part of a model that abstains."""

import math
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any, Literal, NamedTuple, Self, get_args

import torch
from torch import Tensor, nn

from socrates_fast import storage
from socrates_fast.backends import Backend
from socrates_fast.metrics import Array, Kind, Score, Scores, scores
from socrates_fast.metrics.inputs import as_labels, as_scored, as_tensor, check_count, check_options
from socrates_fast.metrics.scores import check_score
from socrates_fast.selection.certify import Fit, check_target, fit_threshold
from socrates_fast.selection.keys import portable_scores
from socrates_fast.selection.views import Views
from socrates_fast.selection.voting import MAX_VIEWS, VIEW_SCORES, ViewScore, Vote, tally, vote
from socrates_kernels.interface import MAX_COLUMNS, check_temperature

SelectionScore = Literal[Score, ViewScore]
FORMAT = storage.Format("socrates-fast selector")
_SETTINGS = ("idk", "score", "kind", "temperature", "columns", "views", "flip", "classes")


class Decision(NamedTuple):
    """For each input: the predicted class, its confidence, and whether to answer."""

    label: Tensor
    confidence: Tensor
    accept: Tensor


class Selector(nn.Module):
    """Accepts the inputs whose score is at or above a threshold.

    It is made of plain torch ops and holds no tensors, so it runs on any device, survives `.half()`, and goes
    through `torch.export` and ONNX with a dynamic batch size. `threshold_key` is the threshold's log-odds.
    `columns` and `views`, where known, are the shape that it was fitted on, and it refuses any other.
    `flip` records whether those views were mirrored, for `make_views`.
    """

    def __init__(
        self,
        threshold_key: float,
        *,
        idk: bool,
        score: SelectionScore = "confidence",
        kind: Kind = "logits",
        temperature: float = 1.0,
        columns: int | None = None,
        views: int | None = None,
        flip: bool = True,
        classes: Sequence[str] | None = None,
        fitted: Fit | None = None,
    ) -> None:
        super().__init__()
        check_options(idk, kind)
        check_selection_score(score, idk)
        check_temperature(temperature)
        if math.isnan(threshold_key):
            raise ValueError("the threshold is NaN")
        if columns is not None:
            check_count("columns", columns, 2, MAX_COLUMNS)
        if views is not None:
            check_count("views", views, 1, MAX_VIEWS)
            if score not in VIEW_SCORES:
                raise ValueError(f"views go with a score of {', '.join(VIEW_SCORES)}, not {score}")
        if classes is not None and columns is not None and len(classes) != columns - idk:
            raise ValueError(f"there are {len(classes)} class names for {columns - idk} classes")
        self.threshold_key, self.temperature = float(threshold_key), float(temperature)
        self.idk, self.score, self.kind = bool(idk), score, kind
        self.columns, self.views = columns and int(columns), views and int(views)
        self.flip, self.fitted = bool(flip), fitted
        self.classes = None if classes is None else [str(name) for name in classes]

    @property
    def threshold(self) -> float:
        """The threshold as a score in [0, 1]."""
        return torch.tensor(self.threshold_key, dtype=torch.float64).sigmoid().item()

    @classmethod
    def fit(
        cls,
        logits: Array,
        labels: Array,
        *,
        idk: bool,
        risk: float | None = None,
        coverage: float | None = None,
        delta: float = 0.05,
        score: SelectionScore = "confidence",
        temperature: float = 1.0,
        kind: Kind = "logits",
        classes: Sequence[str] | None = None,
        flip: bool = True,
        backend: Backend = "auto",
    ) -> Self:
        """Fit a threshold to held-out predictions; `.fitted` says what it reached.

        With `risk`, the true error rate among accepted inputs is at most `risk` with probability 1 − `delta`,
        or `UnreachableTarget` is raised. That assumes independent rows from the distribution met in use, none
        of which helped to choose the model, the score or the temperature. `coverage` is met on these rows.
        View scores take logits of shape (views, n, columns).
        """
        check_target(risk, coverage, delta)
        check_selection_score(score, idk)
        logits = as_tensor(logits, kind)
        settings: dict[str, Any] = {"idk": idk, "kind": kind, "temperature": temperature}
        scanned: Scores | Vote
        if score in VIEW_SCORES:
            scanned = vote(logits, **settings, backend=backend)
            prediction, settings["views"] = scanned.label, len(logits)
        else:
            scanned = scores(logits, **settings, backend=backend)
            prediction = scanned.prediction
        columns = logits.shape[-1]
        correct = prediction.cpu() == as_labels(labels, len(prediction), columns - idk).cpu()
        settings |= {"score": score, "columns": columns, "classes": classes, "flip": flip}
        key = scanned.key(score)  # type: ignore[arg-type]
        return cls.from_keys(key, correct, risk=risk, coverage=coverage, delta=delta, **settings)

    @classmethod
    def from_keys(
        cls,
        key: Array,
        correct: Array,
        *,
        risk: float | None = None,
        coverage: float | None = None,
        delta: float = 0.05,
        **settings: Any,
    ) -> Self:
        """`fit`, from each row's ranking key and whether it is right. `settings` are the constructor's."""
        keys, outcomes = as_scored(key, correct, "key")
        threshold_key, fitted = fit_threshold(
            keys.cpu().double().numpy(), outcomes.cpu().numpy(), risk=risk, coverage=coverage, delta=delta
        )
        return cls(threshold_key, fitted=fitted, **settings)

    def make_views(self, count: int | None = None) -> Views:
        """The default views as it was fitted on them. `count` serves where it does not know theirs."""
        return Views(self.views or count or 25, flip=self.flip)

    def forward(self, logits: Tensor) -> Decision:
        """Decide on (n, columns) logits, or (views, n, columns) for a view score.

        The confidence is max q, or for a view score its least value over the majority. An input with a NaN
        is never accepted.
        """
        logits = logits if isinstance(logits, Tensor) else as_tensor(logits, self.kind)
        self._check_shape(logits)
        scanned = portable_scores(logits, idk=self.idk, kind=self.kind, temperature=self.temperature)
        # Checked apart from the keys, because a NaN may be outvoted, sit in idk, or be dropped by ONNX's max.
        sound = (logits < torch.inf).all(-1)
        if self.score in VIEW_SCORES:
            voted = tally(scanned.prediction, scanned.confidence_key, scanned.gap_key)
            accept = (voted.key(self.score) >= self.threshold_key) & sound.all(0)
            return Decision(voted.label, voted.min_confidence, accept)
        accept = (scanned.key(self.score) >= self.threshold_key) & sound  # type: ignore[arg-type]
        return Decision(scanned.prediction, scanned.confidence, accept)

    def _check_shape(self, logits: Tensor) -> None:
        wanted: list[int | str] = [self.views or "views"] if self.score in VIEW_SCORES else []
        wanted += ["n", self.columns or "columns"]
        pairs = zip(wanted, logits.shape, strict=False)
        if logits.ndim != len(wanted) or any(isinstance(want, int) and want != size for want, size in pairs):
            raise ValueError(
                f"logits have shape {tuple(logits.shape)}; this {self.score} selector takes "
                f"({', '.join(map(str, wanted))})"
            )

    def to_dict(self) -> dict[str, Any]:
        """The content of the JSON file. JSON has no infinity, so such a key is "inf" or "-inf"."""
        key = self.threshold_key
        return {
            **FORMAT.stamp,
            "threshold": self.threshold,
            "threshold_key": key if math.isfinite(key) else str(key),
            **{name: getattr(self, name) for name in _SETTINGS},
            "fitted": None if self.fitted is None else asdict(self.fitted),
        }

    def save(self, path: str | Path) -> None:
        """Write the selector as JSON, atomically."""
        storage.write_json(path, self.to_dict())

    @classmethod
    def load(cls, path: str | Path) -> Self:
        """Read a selector that `save` wrote. It accepts exactly the same rows."""
        content = FORMAT.read_json(path)
        try:
            if not (isinstance(content["idk"], bool) and isinstance(content["flip"], bool)):
                raise ValueError("idk and flip must be true or false")
            names = [] if content["classes"] is None else content["classes"]
            if not (isinstance(names, list) and all(isinstance(name, str) for name in names)):
                raise ValueError("classes must be a list of names, or null")
            selector = cls(
                float(content["threshold_key"]),
                **{name: content[name] for name in _SETTINGS},
                fitted=None if content["fitted"] is None else Fit(**content["fitted"]),
            )
            if not math.isclose(content["threshold"], selector.threshold, abs_tol=1e-9):
                raise ValueError("threshold is not the sigmoid of threshold_key; change both or neither")
        except KeyError as error:
            raise ValueError(f"{path} is a damaged selector: it has no {error}") from error
        except (TypeError, ValueError, OverflowError) as error:
            raise ValueError(f"{path} is a damaged selector: {error}") from error
        return selector

    def extra_repr(self) -> str:
        return f"{self.score} >= {self.threshold:.9g}, temperature={self.temperature:g}, idk={self.idk}"


def check_selection_score(score: str, idk: bool) -> None:
    if score not in get_args(SelectionScore):
        raise ValueError(f"score is {score!r}; it must be one of {', '.join(get_args(SelectionScore))}")
    if score not in VIEW_SCORES:
        check_score(score, idk)
