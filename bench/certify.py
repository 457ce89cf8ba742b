"""Simulate certified thresholds on models whose true risk is known: python -m bench.certify [FITS]."""

import sys
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy import special, stats

from socrates_fast.selection.certify import search_for
from socrates_fast.selection.outcomes import Outcomes

DELTA = 0.05
_CELLS = 200_000


@dataclass(frozen=True)
class Model:
    """An input is a quantile u in [0, 1]. `key` rises with u, and `error` is the chance of a wrong answer."""

    key: Callable[[np.ndarray], np.ndarray]
    error: Callable[[np.ndarray], np.ndarray]

    @cached_property
    def truth(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Keys in rising order, with the true coverage and risk of accepting each and all above it."""
        u = (np.arange(_CELLS) + 0.5) / _CELLS
        accepted = np.arange(_CELLS, 0, -1)
        return self.key(u), accepted / _CELLS, np.cumsum(self.error(u)[::-1])[::-1] / accepted

    def best_coverage(self, risk: float) -> float:
        keys, coverage, true_risk = self.truth
        starts = np.unique(keys, return_index=True)[1]
        return float(coverage[starts][true_risk[starts] <= risk].max(initial=0))


@dataclass(frozen=True)
class Outcome:
    """Shares of the fits that gave a threshold and that missed the target, and their mean true coverage."""

    reached: float
    missed: float
    coverage: float


def _binary(spread: float, overconfidence: float) -> Model:
    """Two classes with a normal log-odds, which the model reports multiplied by `overconfidence`."""

    def margin(u: np.ndarray) -> np.ndarray:
        return spread * special.ndtri((1 + u) / 2)

    return Model(lambda u: overconfidence * margin(u), lambda u: special.expit(-margin(u)))


def _many(classes: int, spread: float, overconfidence: float) -> Model:
    """Normal logits, which the model reports multiplied by `overconfidence`. A cell of u is one input."""
    logits = spread * np.random.default_rng(0).standard_normal((_CELLS, classes))
    reported = special.softmax(overconfidence * logits, 1).max(1)
    error = 1 - special.softmax(logits, 1).max(1)[np.argsort(reported)]
    return Model(lambda u: u, lambda u: error[(u * _CELLS).astype(int)])


def _wavering(u: np.ndarray) -> np.ndarray:
    """The error whose mean over [u, 1] is 0.1 + 0.003 sin(12 ln(1 − u)), so it often crosses 10%."""
    phase = 12 * np.log1p(-u)
    return 0.1 + 0.003 * (np.sin(phase) + 12 * np.cos(phase))


_TWO, _TEN = _binary(1.7, 2.5), _many(10, 4.1, 2.5)
MODELS = {
    "overconfident, 10 classes": _TEN,
    "overconfident, 2 classes": _TWO,
    "8 distinct scores": Model(lambda u: np.floor(8 * u), _TEN.error),
    "most confident 3% often wrong": Model(_TEN.key, lambda u: np.where(u > 0.97, 0.4, _TEN.error(u))),
    "accurate": _binary(14, 1.5),
    "risk wavers about the target": Model(lambda u: u, _wavering),
    "risk just over the target": Model(lambda u: u, lambda u: np.full_like(u, 0.1001)),
}
CASES = [
    ("overconfident, 10 classes", 5000, 0.10),
    ("overconfident, 10 classes", 500, 0.10),
    ("overconfident, 2 classes", 5000, 0.10),
    ("8 distinct scores", 5000, 0.10),
    ("most confident 3% often wrong", 5000, 0.10),
    ("accurate", 300, 0.05),
    ("risk wavers about the target", 5000, 0.10),
    ("risk just over the target", 300, 0.10),
    ("risk just over the target", 5000, 0.10),
]


def simulate(model: Model, rows: int, risk: float, fits: int, seed: int = 0) -> Outcome:
    """Fit thresholds to fresh samples. An unreachable target counts as no miss and no coverage."""
    generator = np.random.default_rng(seed)
    keys, coverage, true_risk = model.truth
    cuts = []
    for _ in range(fits):
        u = generator.random(rows)
        correct = generator.random(rows) >= model.error(u)
        if (cut := search_for(Outcomes(model.key(u), correct)).certify(risk, DELTA)) is not None:
            cuts.append(np.searchsorted(keys, cut.threshold))
    return Outcome(len(cuts) / fits, (true_risk[cuts] > risk).sum() / fits, coverage[cuts].sum() / fits)


def main(fits: int) -> None:
    print(f"{fits} fits each, delta {DELTA}\n")
    print("| Model | Error | Rows | Target | Reached | Missed | Coverage | Best possible | Ratio |")
    print("|---|---|---|---|---|---|---|---|---|")
    for name, rows, risk in CASES:
        model = MODELS[name]
        outcome, best = simulate(model, rows, risk, fits), model.best_coverage(risk)
        ratio = f"{outcome.coverage / best:.1%}" if best else ""
        print(
            f"| {name} | {model.truth[2][0]:.1%} | {rows:,} | {risk:.0%} | {outcome.reached:.1%} "
            f"| {outcome.missed:.2%} | {outcome.coverage:.1%} | {best:.1%} | {ratio} |"
        )
    print(f"\nThe standard error of a miss rate of {DELTA:.0%} is {stats.binom.std(fits, DELTA) / fits:.2%}.")


if __name__ == "__main__":
    main(int(sys.argv[1]) if len(sys.argv) > 1 else 4000)
