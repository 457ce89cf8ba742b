"""Two models on the same samples. A resample draws the same samples for both, so their luck cancels."""

from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import numpy as np
from torch import Tensor

from socrates_fast.backends import Backend
from socrates_fast.metrics.calibration import MAX_BINS, Calibration
from socrates_fast.metrics.curves import RiskCoverage
from socrates_fast.metrics.inputs import Array, Kind, as_scored, as_tensor, check_count
from socrates_fast.metrics.report import LEVEL, MAX_BOOTSTRAP
from socrates_fast.metrics.resampling import resampled_rows, sample_sizes
from socrates_fast.metrics.scan import Scanner

FIGURES = ("accuracy", "ece", "nll", "aurc")


class Difference(NamedTuple):
    """A figure of each model, `a` minus `b`, and the 95% interval of that."""

    a: float
    b: float
    difference: float
    interval: tuple[float, float] | None


@dataclass(frozen=True)
class Comparison:
    """Paired differences. A figure that either model's outputs cannot give is None."""

    n: int
    resamples: int
    accuracy: Difference
    ece: Difference | None = None
    nll: Difference | None = None
    aurc: Difference | None = None

    @property
    def differences(self) -> dict[str, Difference]:
        return {name: getattr(self, name) for name in FIGURES if getattr(self, name) is not None}

    def to_dict(self) -> dict[str, Any]:
        """What is undefined or infinite is None."""
        content: dict[str, Any] = {
            "n": self.n,
            "resamples": self.resamples,
            "level": LEVEL,
            **dict.fromkeys(FIGURES),
        }
        for name, each in self.differences.items():
            content[name] = {key: _finite(value) for key, value in each._asdict().items()}
        return content


@dataclass(frozen=True)
class ScoredRows:
    """What the figures need of each row. `sizes` counts each sample's rows, where it has several."""

    correct: Tensor
    confidence: Tensor | None = None
    key: Tensor | None = None
    nll: Tensor | None = None
    slack: float = 0.0
    sizes: np.ndarray | None = None

    @classmethod
    def from_outputs(cls, outputs: Array, labels: Array, scanner: Scanner) -> Self:
        keep = ["correct", "confidence", "confidence_key", "nll"]
        tally, fields = scanner.scan(outputs, labels, bins=1, full=True, keep=keep)
        sizes = sample_sizes(as_tensor(labels, "labels").cpu().long().numpy(), scanner.ignore_index)
        correct, confidence, key, nll = (fields[name].cpu() for name in keep)
        return cls(correct, confidence, key, nll.double(), tally.slack, sizes)

    @classmethod
    def from_scores(cls, confidence: Array | None, correct: Array) -> Self:
        if confidence is None:
            return cls(as_tensor(correct, "correct").bool())
        values, outcomes = as_scored(confidence, correct, "confidence")
        return cls(outcomes, values, values)

    def figures(self, rows: slice | np.ndarray, bins: int) -> dict[str, float]:
        correct = self.correct[rows]
        figures = {"accuracy": correct.double().mean().item()}
        if self.confidence is not None and self.key is not None:
            figures["ece"] = Calibration.from_rows(self.confidence[rows], correct, bins, self.slack).ece
            figures["aurc"] = RiskCoverage.from_keys(self.key[rows], correct).aurc
        if self.nll is not None:
            figures["nll"] = self.nll[rows].mean().item()
        return figures


def compare_predictions(
    a: Array,
    b: Array,
    labels: Array,
    *,
    idk: bool | tuple[bool, bool],
    bootstrap: int = 1000,
    bins: int = 15,
    seed: int = 0,
    kind: Kind | tuple[Kind, Kind] = "logits",
    class_dim: int = 1,
    ignore_index: int | None = None,
    backend: Backend = "auto",
) -> Comparison:
    """`a` minus `b` in accuracy, ECE, NLL and AURC, with 95% intervals from `bootstrap` resamples.

    `idk` and `kind` may be pairs, one for each model. Tokens and pixels are resampled by their sample.

    >>> a, b = np.array([[2.0, 0], [0, 2]]), np.array([[2.0, 0], [2, 0]])
    >>> compare_predictions(a, b, np.array([0, 1]), idk=False, bootstrap=100).accuracy
    Difference(a=1.0, b=0.5, difference=0.5, interval=(0.0, 1.0))
    """
    check_settings(bins, bootstrap)
    idks = idk if isinstance(idk, tuple | list) else (idk, idk)
    kinds = kind if isinstance(kind, tuple | list) else (kind, kind)
    first, second = (
        ScoredRows.from_outputs(
            outputs, labels, Scanner(has_idk, own_kind, 1.0, backend, class_dim, ignore_index)
        )
        for outputs, has_idk, own_kind in zip((a, b), idks, kinds, strict=True)
    )
    classes = [np.shape(outputs)[class_dim] - has_idk for outputs, has_idk in zip((a, b), idks, strict=True)]
    if classes[0] != classes[1]:
        raise ValueError(
            f"a has {classes[0]} classes and b has {classes[1]}; if only one has an idk output, pass a pair "
            "such as idk=(True, False)"
        )
    return compare_rows(first, second, bins=bins, bootstrap=bootstrap, seed=seed)


def check_settings(bins: int, bootstrap: int) -> None:
    check_count("bins", bins, 1, MAX_BINS)
    check_count("bootstrap", bootstrap, 0, MAX_BOOTSTRAP)


def compare_rows(a: ScoredRows, b: ScoredRows, *, bins: int, bootstrap: int, seed: int) -> Comparison:
    """The comparison of two models' rows, which are in the same order."""
    n = len(a.correct)
    whole = [each.figures(slice(None), bins) for each in (a, b)]
    drawn: dict[str, list[float]] = {name: [] for name in whole[0] if name in whole[1]}
    for rows in resampled_rows(n if a.sizes is None else a.sizes, bootstrap, seed):
        first, second = (each.figures(rows, bins) for each in (a, b))
        for name, differences in drawn.items():
            differences.append(first[name] - second[name])
    found = {
        name: Difference(
            whole[0][name], whole[1][name], whole[0][name] - whole[1][name], _interval(differences)
        )
        for name, differences in drawn.items()
    }
    return Comparison(n, bootstrap, **found)


def _interval(differences: list[float]) -> tuple[float, float] | None:
    """None where two infinite NLLs leave no difference. Interpolation would make NaN of a single one."""
    if not differences or np.isnan(differences).any():
        return None
    low, high = np.quantile(differences, [(1 - LEVEL) / 2, (1 + LEVEL) / 2], method="nearest").tolist()
    return low, high


def _finite(value: Any) -> Any:
    if isinstance(value, tuple):
        return list(map(_finite, value))
    return value if value is not None and np.isfinite(value) else None
