"""A score, a temperature and a threshold: the part of a model that abstains."""

import copy
import math
import warnings
from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal, NamedTuple, Self

import numpy as np
import torch
from torch import Tensor, nn

from socrates_fast import storage
from socrates_fast.backends import Backend
from socrates_fast.metrics import Array, Kind
from socrates_fast.metrics.inputs import as_labels, as_tensor, check_count, check_options
from socrates_fast.metrics.table import class_title
from socrates_fast.score_table import VIEW_SCORES, Score, ViewScore, check_score
from socrates_fast.selection import stored
from socrates_fast.selection.audit import Audit
from socrates_fast.selection.columns import column_order, in_class_order
from socrates_fast.selection.fits import Fit, Target
from socrates_fast.selection.heldout import HeldOut
from socrates_fast.selection.keys import is_sound, portable_scores
from socrates_fast.selection.outcomes import ROUNDED_ONE, Outcomes, confidence_key
from socrates_fast.selection.scanning import OutcomeCollector, scan_outcomes
from socrates_fast.selection.tuning import AUTO, tune
from socrates_fast.selection.views import Views
from socrates_fast.selection.voting import MAX_VIEWS, as_views, majority
from socrates_kernels.interface import MAX_COLUMNS, check_temperature

SelectionScore = Literal[Score, ViewScore]
_LISTED = 10


class Decision(NamedTuple):
    """For each input: the predicted class, its confidence, and whether to answer."""

    label: Tensor
    confidence: Tensor
    accept: Tensor


class Selector(nn.Module):
    """Accepts the inputs whose score is at or above a threshold.

    It is made of plain torch ops and holds no tensors, so it runs on any device, survives `.half()`, and goes
    through `torch.export` and ONNX with a dynamic batch size. `threshold_key` is the threshold's log-odds.
    With `class_keys`, an input must also reach its predicted class's, and None there is never reached.

    `columns` and `views`, where known, are the shape that it was fitted on, and it refuses any other. `flip`
    records whether those views were mirrored, and `weights` the checksum of the run that it was fitted on.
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
        class_dim: int = 1,
        ignore_index: int | None = None,
        class_keys: Sequence[float | None] | None = None,
        class_fits: Sequence[Fit | None] | None = None,
        weights: str | None = None,
    ) -> None:
        super().__init__()
        if columns is None and class_keys is not None:
            columns = len(class_keys) + idk
        check_options(idk, kind)
        check_temperature(temperature)
        check_count("class_dim", class_dim, -64, 64)
        if ignore_index is not None:
            check_count("ignore_index", ignore_index, -(2**63), 2**63 - 1)
        if any(key is not None and math.isnan(key) for key in (threshold_key, *(class_keys or ()))):
            raise ValueError("the threshold is NaN")
        if columns is not None:
            check_count("columns", columns, 2, MAX_COLUMNS)
            for name, entries in {
                "class names": classes,
                "thresholds": class_keys,
                "fits": class_fits,
            }.items():
                if entries is not None and len(entries) != columns - idk:
                    raise ValueError(f"there are {len(entries)} {name} for {columns - idk} classes")
        check_score(score, idk, views=True, classes=columns and columns - idk)
        if views is not None:
            check_count("views", views, 1, MAX_VIEWS)
            if score not in VIEW_SCORES:
                raise ValueError(f"views go with a score of {', '.join(VIEW_SCORES)}, not {score}")
        self.threshold_key = float(threshold_key)
        self.idk = bool(idk)
        self.score = score
        self.kind = kind
        self.temperature = float(temperature)
        self.columns = columns and int(columns)
        self.views = views and int(views)
        self.flip = bool(flip)
        self.classes = None if classes is None else [str(name) for name in classes]
        self.fitted = fitted
        self.class_dim = int(class_dim)
        self.ignore_index = None if ignore_index is None else int(ignore_index)
        self.class_keys = None if class_keys is None else [key and float(key) for key in class_keys]
        self.class_fits = None if class_keys is None else list(class_fits or [None] * len(class_keys))
        self.weights = None if weights is None else str(weights)

    def __setstate__(self, state: dict[str, Any]) -> None:
        """A module that an earlier release pickled lacks the later settings."""
        later = dict.fromkeys(("ignore_index", "class_keys", "class_fits", "weights"))
        super().__setstate__({"class_dim": 1, **later, **state})

    @property
    def threshold(self) -> float:
        """The threshold as a score in [0, 1]. Of thresholds by class, the lowest."""
        return stored.as_score(self.threshold_key)

    @property
    def per_class(self) -> bool:
        return self.class_keys is not None

    @property
    def uncertified(self) -> list[int]:
        """The classes that have no threshold, and so are never accepted."""
        return [label for label, key in enumerate(self.class_keys or ()) if key is None]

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
        score: SelectionScore | Literal["auto"] = "confidence",
        temperature: float = 1.0,
        kind: Kind = "logits",
        classes: Sequence[str] | None = None,
        flip: bool = True,
        backend: Backend = "auto",
        per_class: bool = False,
        fit_temperature: bool = False,
        class_dim: int = 1,
        ignore_index: int | None = None,
    ) -> Self:
        """Fit a threshold to held-out predictions; `.fitted` says what it reached.

        With `risk`, the true error rate among accepted inputs is at most `risk` with probability 1 − `delta`,
        or `UnreachableTarget` is raised. With `per_class`, that holds for every predicted class at once. It
        assumes independent samples from the distribution met in use, none of which helped to choose the
        model, the score or the temperature. `score="auto"` and `fit_temperature` set a quarter of them aside
        for that. `coverage` is met on these rows.

        View scores take logits of shape (views, n, columns). For any other score, logits of more than two
        dimensions are the tokens or pixels of the samples along the first.

        >>> labels = torch.arange(60) % 3
        >>> selector = Selector.fit(5 * torch.eye(3)[labels], labels, idk=False, risk=0.05)
        >>> selector.fitted.coverage, round(selector.fitted.bound, 4)
        (1.0, 0.0487)
        """
        target = Target.checked(risk, coverage, delta)
        if fit_temperature and temperature != 1:
            raise ValueError("give a temperature or fit_temperature, not both")
        logits = in_class_order(logits, classes, idk)
        views = as_views(logits) if score in VIEW_SCORES else None
        held_out = HeldOut(logits if views is None else views[0], labels, idk, kind, class_dim, ignore_index)
        if score != AUTO:
            check_score(score, idk, views=True, classes=held_out.classes)
        tuning = tune(held_out, score, None if fit_temperature else temperature, backend)
        outcomes = scan_outcomes(held_out, views, tuning.score, tuning.temperature, backend, tuning.untouched)
        return cls.from_outcomes(
            outcomes,
            target,
            per_class=per_class,
            idk=idk,
            score=tuning.score,
            kind=kind,
            temperature=tuning.temperature,
            columns=held_out.columns,
            views=None if views is None else len(views),
            flip=flip,
            classes=classes,
            class_dim=class_dim,
            ignore_index=ignore_index,
        )

    @classmethod
    def fit_batches(
        cls,
        batches: Iterable[tuple[Array, Array]],
        *,
        risk: float | None = None,
        coverage: float | None = None,
        delta: float = 0.05,
        per_class: bool = False,
        backend: Backend = "auto",
        **settings: Any,
    ) -> Self:
        """`fit`, on (logits, labels) that come a batch at a time, and of which it keeps no logits.

        `settings` are the constructor's, with a score that needs no views. Batches may differ in shape.
        """
        target = Target.checked(risk, coverage, delta)
        collector = cls(0.0, **settings)._collect(batches, backend)
        settings["columns"] = collector.columns
        return cls.from_outcomes(collector.outcomes(), target, per_class=per_class, **settings)

    @classmethod
    def from_scores(
        cls,
        confidence: Array,
        correct: Array,
        *,
        risk: float | None = None,
        coverage: float | None = None,
        delta: float = 0.05,
        **settings: Any,
    ) -> Self:
        """`fit`, from each row's confidence in [0, 1] and whether it is right. `accepts` then decides.

        >>> selector = Selector.from_scores([0.9, 0.8, 0.8, 0.1], [True, True, False, False], coverage=0.5)
        >>> selector.accepts([0.8, 0.2]).tolist()
        [True, False]
        """
        target = Target.checked(risk, coverage, delta)
        return cls.from_outcomes(
            Outcomes.from_scores(confidence, correct), target, **{"idk": False} | settings
        )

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
        target = Target.checked(risk, coverage, delta)
        outcomes = Outcomes.from_keys(key, correct)
        if outcomes.key.min() >= 0 and outcomes.key.max() <= ROUNDED_ONE:
            warnings.warn(
                "every key is in [0, 1], but a key is a score's log-odds; "
                "for confidences use Selector.from_scores",
                stacklevel=2,
            )
        return cls.from_outcomes(outcomes, target, **settings)

    @classmethod
    def from_outcomes(
        cls, outcomes: Outcomes, target: Target, *, per_class: bool = False, **settings: Any
    ) -> Self:
        """What every way of fitting ends in. `per_class` needs the outcomes' predictions, and `columns`."""
        # SciPy's statistics take a second to import, which a selector in production should not pay.
        from socrates_fast.selection.certify import fit_classes, fit_pooled

        unfitted = cls(0.0, **settings)
        if not per_class:
            threshold_key, fitted = fit_pooled(outcomes, target)
            return cls(threshold_key, fitted=fitted, **settings)
        if outcomes.prediction is None or unfitted.columns is None:
            raise ValueError("thresholds by class need each row's predicted class")
        keys, fits, fitted = fit_classes(outcomes, target, unfitted.columns - unfitted.idk)
        lowest = min(key for key in keys if key is not None)
        selector = cls(lowest, fitted=fitted, class_keys=keys, class_fits=fits, **settings)
        if left_out := selector.uncertified:
            names = [class_title(label, selector.class_name(label)) for label in left_out[:_LISTED]]
            warnings.warn(
                f"{len(left_out)} of {len(keys)} classes have too few or too poor rows for a threshold, "
                f"and are never accepted: {', '.join(names)}{', …' if len(left_out) > _LISTED else ''}",
                stacklevel=3,
            )
        return selector

    def class_name(self, label: int) -> str | None:
        return None if self.classes is None else self.classes[label]

    def make_views(self, count: int | None = None) -> Views:
        """The default views as it was fitted on them. `count` serves where it does not know theirs."""
        return Views(self.views or count or 25, flip=self.flip)

    def with_kind(self, kind: Kind) -> Self:
        """A copy that makes the same decisions from the other kind of output."""
        check_options(self.idk, kind)
        other = copy.deepcopy(self)
        other.kind = kind
        return other

    def column_order(self, names: Sequence[str]) -> list[int]:
        """The place among `names` of each of its classes, and then of idk, whose name may be left out."""
        if self.classes is None:
            return list(range(self.columns or len(names)))
        return column_order(names, self.classes, self.idk)

    def forward(self, logits: Tensor) -> Decision:
        """Decide on logits of the shape that it was fitted on. A DataFrame's columns are matched by name.

        The confidence is max q, or for a view score its least value over the majority. An input with a NaN,
        or with probabilities that are no distribution, is never accepted.
        """
        if not isinstance(logits, Tensor):
            logits = as_tensor(in_class_order(logits, self.classes, self.idk), self.kind)
        self._check_shape(tuple(logits.shape))
        over_views = self.score in VIEW_SCORES
        rows = logits if over_views or logits.ndim == 2 else logits.movedim(self.class_dim, -1)
        scanned = portable_scores(
            rows, idk=self.idk, kind=self.kind, temperature=self.temperature, score=self.score
        )
        sound = is_sound(rows, self.kind)
        if over_views:
            voted = majority(scanned.prediction, scanned.confidence_key, scanned.gap_key)
            accept = self._reaches(voted.key(self.score), voted.label) & sound.all(0)
            return Decision(voted.label, voted.min_confidence, accept)
        accept = self._reaches(getattr(scanned, f"{self.score}_key"), scanned.prediction) & sound
        return Decision(scanned.prediction, scanned.confidence, accept)

    def accepts(self, confidence: Array, label: Array | None = None) -> Tensor:
        """Decide from the confidence at its temperature. Thresholds by class need the predicted `label`."""
        self._check_decides_by_confidence(label)
        confidence = as_tensor(confidence, "confidence")
        key = confidence_key(confidence)
        if self.class_keys is None or label is None:
            return (key >= self.threshold_key).to(confidence.device)
        predicted = as_labels(as_tensor(label, "label").flatten(), key.numel(), len(self.class_keys))
        return self._reaches(key, predicted.cpu().reshape(key.shape)).to(confidence.device)

    def audit(
        self,
        logits: Array,
        labels: Array | None = None,
        *,
        mask: Array | None = None,
        backend: Backend = "auto",
    ) -> Audit:
        """Check the certificate on new samples. Without labels, only their coverage.

        Labels equal to its `ignore_index` are left out. Without labels, `mask` marks the rows that count.
        """
        if mask is not None and labels is not None:
            raise ValueError(
                "give labels or a mask, not both: ignored labels already mark what does not count"
            )
        logits = in_class_order(logits, self.classes, self.idk)
        self._check_shape(tuple(np.shape(logits)))
        views = as_views(logits) if self.score in VIEW_SCORES else None
        held_out = self._held_out(logits if views is None else views[0], labels)
        if mask is not None:
            held_out = replace(
                held_out, labels=(as_tensor(mask, "mask") == 0).to(torch.uint8), ignore_index=1
            )
        outcomes = scan_outcomes(held_out, views, self.score, self.temperature, backend, None)
        return self.audit_outcomes(outcomes, held_out.classes, labelled=labels is not None)

    def audit_batches(
        self, batches: Iterable[tuple[Array, Array | None]], *, backend: Backend = "auto"
    ) -> Audit:
        """`audit`, on (logits, labels or None) that come a batch at a time. It keeps no logits."""
        collector = self._collect(batches, backend)
        classes = (collector.columns or 0) - self.idk
        return self.audit_outcomes(collector.outcomes(), classes, labelled=collector.labelled)

    def audit_scores(
        self, confidence: Array, correct: Array | None = None, label: Array | None = None
    ) -> Audit:
        """`audit`, from what `accepts` takes and whether each row is right."""
        self._check_decides_by_confidence(label)
        outcomes = Outcomes.from_scores(
            confidence, np.ones(np.shape(confidence), bool) if correct is None else correct
        )
        classes = 0
        if label is not None:
            predicted = as_tensor(label, "label").flatten()
            classes = (
                self.columns - self.idk
                if self.columns
                else len(self.classes or ()) or int(predicted.max()) + 1
            )
            outcomes = replace(
                outcomes, prediction=as_labels(predicted, len(outcomes), classes).cpu().numpy()
            )
        return self.audit_outcomes(outcomes, classes, labelled=correct is not None)

    def audit_outcomes(self, outcomes: Outcomes, classes: int, *, labelled: bool = True) -> Audit:
        """What every audit ends in."""
        from socrates_fast.selection.auditing import audit_decisions

        names: Sequence[str | None] = self.classes or [None] * classes
        return audit_decisions(
            self.decide(outcomes), self.fitted, names, labelled=labelled, per_class=self.per_class
        )

    def decide(self, outcomes: Outcomes) -> Outcomes:
        """Rows that are already scored, with its decision in place of each key."""
        return outcomes.decided_by(self._class_thresholds() if self.per_class else self.threshold_key)

    def to_dict(self) -> dict[str, Any]:
        """The content of the JSON file."""
        by_class = map(stored.threshold_entry, self.class_keys or (), self.class_fits or ())
        return {
            **stored.FORMAT.stamp,
            **{name: getattr(self, name) for name in stored.SETTINGS},
            **stored.threshold_entry(self.threshold_key, self.fitted),
            "per_class": list(by_class) or None,
        }

    def save(self, path: str | Path) -> None:
        """Write the selector as JSON, atomically."""
        storage.write_json(path, self.to_dict())

    @classmethod
    def load(cls, path: str | Path) -> Self:
        """Read a selector that `save` wrote. It accepts exactly the same rows."""
        content = stored.FORMAT.read_json(path)
        try:
            return cls(**stored.arguments_from(content))
        except KeyError as error:
            raise ValueError(f"{path} is a damaged selector: it has no {error}") from error
        except (TypeError, ValueError, OverflowError) as error:
            raise ValueError(f"{path} is a damaged selector: {error}") from error

    def extra_repr(self) -> str:
        threshold = "a threshold for each class" if self.per_class else f"{self.threshold:.9g}"
        return f"{self.score} >= {threshold}, temperature={self.temperature:g}, idk={self.idk}"

    def _reaches(self, key: Tensor, prediction: Tensor) -> Tensor:
        if not self.per_class:
            return key >= self.threshold_key
        return key >= torch.tensor(self._class_thresholds(), dtype=key.dtype, device=key.device)[prediction]

    def _class_thresholds(self) -> list[float]:
        """NaN for a class that is never accepted, since even an infinite key does not reach that."""
        return [math.nan if key is None else max(key, self.threshold_key) for key in self.class_keys or ()]

    def _collect(self, batches: Iterable[tuple[Array, Array | None]], backend: Backend) -> OutcomeCollector:
        check_score(self.score, self.idk)
        collector = OutcomeCollector(self.score, self.temperature, backend)
        for number, (logits, labels) in enumerate(batches):
            try:
                self._check_shape(tuple(np.shape(logits)))
                collector.add(self._held_out(in_class_order(logits, self.classes, self.idk), labels))
            except ValueError as error:
                raise ValueError(f"batch {number}: {error}") from error
        return collector

    def _held_out(self, logits: Array, labels: Array | None) -> HeldOut:
        return HeldOut(logits, labels, self.idk, self.kind, self.class_dim, self.ignore_index)

    def _check_decides_by_confidence(self, label: Array | None) -> None:
        if self.score != "confidence":
            raise ValueError(f"this selector is on {self.score}, so it needs every class's output")
        if self.per_class and label is None:
            raise ValueError(
                "this selector has a threshold for each class, so it needs each row's predicted class"
            )

    def _check_shape(self, shape: tuple[int, ...]) -> None:
        columns = self.columns or "columns"
        wanted: list[int | str] = ["n", columns]
        on_rows = self.class_dim == 1 and self.fitted is not None and self.fitted.samples is None
        if self.score in VIEW_SCORES:
            wanted.insert(0, self.views or "views")
        elif len(shape) > max(2, abs(self.class_dim)) and not on_rows:
            wanted = ["n", *["positions"] * (len(shape) - 1)]
            wanted[self.class_dim] = columns
        pairs = zip(wanted, shape, strict=False)
        if len(shape) != len(wanted) or any(isinstance(want, int) and want != size for want, size in pairs):
            raise ValueError(
                f"logits have shape {shape}; this {self.score} selector takes ({', '.join(map(str, wanted))})"
            )
        if self.columns is None:
            check_score(self.score, self.idk, views=True, classes=shape[wanted.index(columns)] - self.idk)
