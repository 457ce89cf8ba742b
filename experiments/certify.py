"""Simulate certificates and audits against known true risks: python -m experiments.certify [PART]...

The parts are rows, positions, classes, tuned and audit, which run by default; `scale`, which fits on 100
million pixels; and `scores FILE...`, which compares the scores on predictions files.
"""

import argparse
import resource
import time
import warnings
from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import torch
from scipy import stats

import socrates_fast as sf
from experiments.certify_models import CLASS_MODELS, MODELS, Classes, Images, Model, Population, flat
from socrates_fast.predictions import load_predictions
from socrates_fast.score_table import ROW_SCORES, SCORES
from socrates_fast.selection.certify.risk import find_cut
from socrates_fast.selection.fits import Target
from socrates_fast.selection.heldout import HeldOut
from socrates_fast.selection.tuning import tune

DELTA = 0.05
ROW_CASES = [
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
POSITION_CASES = [
    ("correlated pixels", 1000, 0.05),
    ("correlated pixels", 300, 0.05),
    ("strongly correlated pixels", 1000, 0.05),
    ("padded tokens", 1000, 0.05),
    ("images right or wrong throughout", 40, 0.10),
]
CLASS_CASES = [
    ("a rare class is worse", 5000, 0.10),
    ("4 classes just over the target", 1200, 0.10),
    ("pixels of 2 classes", 600, 0.10),
]


@dataclass(frozen=True)
class Outcome:
    """Shares of the fits that gave a threshold and that missed the target, and their mean true coverage."""

    reached: float
    missed: float
    coverage: float

    @classmethod
    def of(cls, truths: list[tuple[float, float]], risk: float, fits: int) -> "Outcome":
        """From each threshold's true coverage and risk. An unreachable target is no miss and no coverage."""
        coverages, risks = np.reshape(truths, (-1, 2)).T
        return cls(len(truths) / fits, (risks > risk).sum() / fits, coverages.sum() / fits)

    def cells(self, best: float) -> list[str]:
        against_best = [f"{best:.1%}", f"{self.coverage / best:.1%}"] if best else ["", ""]
        return [f"{self.reached:.1%}", f"{self.missed:.2%}", f"{self.coverage:.1%}", *against_best]


def simulate(model: Model, rows: int, risk: float, fits: int, *, as_independent: bool = False) -> Outcome:
    """Fit thresholds to fresh samples. `as_independent` makes the mistake of taking pixels for rows."""
    random = np.random.default_rng(0)
    truths = []
    for _ in range(fits):
        outcomes = model.draw(random, rows)
        outcomes = replace(outcomes, samples=None) if as_independent else outcomes
        if (cut := find_cut(outcomes, Target(risk, None, DELTA))) is not None:
            truths.append(model.at(cut.threshold))
    return Outcome.of(truths, risk, fits)


def simulate_classes(classes: Classes, rows: int, risk: float, fits: int) -> Outcome:
    """A fit misses if any of its classes does."""
    random = np.random.default_rng(0)
    truths = []
    for _ in range(fits):
        outcomes = classes.draw(random, rows)
        targets = Target(risk, None, DELTA).for_classes(len(classes.models), None)
        found = map(find_cut, outcomes.split(outcomes.prediction, len(targets)), targets)
        if cuts := {label: cut for label, cut in enumerate(found) if cut}:
            coverages, risks = np.transpose(
                [
                    model.at(cuts[label].threshold) if label in cuts else (0, 0)
                    for label, model in enumerate(classes.models)
                ]
            )
            truths.append((coverages @ classes.shares, risks.max()))
    return Outcome.of(truths, risk, fits)


def simulate_tuned(
    population: Population, rows: int, risk: float, fits: int, **options
) -> tuple[Outcome, Counter]:
    """`Selector.fit` on logits, and how often it chose each score."""
    random = np.random.default_rng(0)
    truths = []
    chosen = Counter()
    for _ in range(fits):
        try:
            selector = sf.Selector.fit(
                *population.draw(random, rows), idk=True, risk=risk, delta=DELTA, **options
            )
        except sf.UnreachableTarget:
            continue
        truths.append(population.at(selector))
        chosen[selector.score] += 1
    return Outcome.of(truths, risk, fits), chosen


def simulate_alarms(model: Model | Classes, rows: int, target: Target, trials: int) -> tuple[float, float]:
    """Fit, then audit as many rows of the same model: the shares that are called violated, and shifted."""
    random = np.random.default_rng(0)
    selectors = filter(None, (_fitted(model, random, rows, target) for _ in range(trials)))
    audits = [each.audit_outcomes(model.draw(random, rows), each.columns or 0) for each in selectors]
    return np.mean([bool(audit.violated) for audit in audits]), np.mean([audit.shifted for audit in audits])


def simulate_violations(model: Model | Classes, rows: int, risk: float, trials: int) -> float:
    """The share of audits that find a violation, by a selector that accepts all and promises `risk`."""
    random = np.random.default_rng(0)
    classes = len(model.models) if isinstance(model, Classes) else 0
    perfect = np.ones(1000, bool)
    selector = sf.Selector.from_scores(perfect, perfect, risk=risk)
    if classes:
        selector = sf.Selector(-np.inf, idk=False, fitted=selector.fitted, class_keys=[-np.inf] * classes)
    return np.mean(
        [selector.audit_outcomes(model.draw(random, rows), classes).violated for _ in range(trials)]
    )


def at_flat_risk(risk: float) -> dict[str, Model | Classes]:
    """Models whose risk is `risk` at every threshold."""
    rows = flat(risk)
    return {
        "rows": rows,
        "rows, 4 classes": Classes((rows,) * 4, (0.25,) * 4),
        "images": Images(rows.key, rows.error, pixels=16),
    }


def _fitted(
    model: Model | Classes, random: np.random.Generator, rows: int, target: Target
) -> sf.Selector | None:
    settings = {"per_class": True, "columns": len(model.models)} if isinstance(model, Classes) else {}
    try:
        with warnings.catch_warnings(action="ignore", category=UserWarning):
            return sf.Selector.from_outcomes(model.draw(random, rows), target, idk=False, **settings)
    except sf.UnreachableTarget:
        return None


def print_table(header: str, rows: Iterable[list[str]]) -> None:
    print(f"\n| {header} |\n{'|---' * (header.count('|') + 1)}|")
    for cells in rows:
        print(f"| {' | '.join(cells)} |", flush=True)


def _certificates(unit: str, rows: Iterable[tuple[str, int, float, Outcome, float]]) -> None:
    print_table(
        f"Model | {unit} | Target | Reached | Missed | Coverage | Best | Ratio",
        (
            [name, f"{size:,}", f"{risk:.0%}", *outcome.cells(best)]
            for name, size, risk, outcome, best in rows
        ),
    )


def _pooled(
    cases: list[tuple[str, int, float]], fits: int
) -> Iterable[tuple[str, int, float, Outcome, float]]:
    for name, rows, risk in cases:
        yield name, rows, risk, simulate(MODELS[name], rows, risk, fits), MODELS[name].best_coverage(risk)


def rows_part(fits: int) -> None:
    _certificates("Rows", _pooled(ROW_CASES, fits))


def positions_part(fits: int) -> None:
    _certificates("Samples", _pooled(POSITION_CASES, fits))
    name, images, risk = POSITION_CASES[0]
    naive = simulate(MODELS[name], images, risk, fits // 10, as_independent=True)
    print(f"\nTaken for independent rows, {name} miss in {naive.missed:.1%} of {fits // 10} fits.")


def classes_part(fits: int) -> None:
    def row(name: str, rows: int, risk: float) -> tuple[str, int, float, Outcome, float]:
        classes = CLASS_MODELS[name]
        best = np.dot([model.best_coverage(risk) for model in classes.models], classes.shares)
        return name, rows, risk, simulate_classes(classes, rows, risk, fits), best

    _certificates("Samples", (row(*case) for case in CLASS_CASES))


def tuned_part(fits: int) -> None:
    def row(distortion: float, options: dict) -> list[str]:
        outcome, chosen = simulate_tuned(Population(distortion), 4000, 0.15, fits, **options)
        scores = ", ".join(f"{name} {count / fits:.0%}" for name, count in chosen.most_common())
        return [f"{distortion:g}×", str(options), *outcome.cells(0)[:3], scores]

    cases = [
        (4, {"score": "auto"}),
        (1, {"fit_temperature": True}),
        (1, {"score": "auto", "fit_temperature": True}),
    ]
    print_table(
        "Scales off by | 4,000 rows at 15% | Reached | Missed | Coverage | Scores",
        (row(*case) for case in cases),
    )


def audit_part(trials: int) -> None:
    def alarms(name: str, model: Model | Classes, rows: int, target: Target) -> list[str]:
        return [
            name,
            f"{rows:,}",
            *(f"{share:.2%}" for share in simulate_alarms(model, rows, target, trials)),
        ]

    at_risk = Target(0.1, None, DELTA)
    cases = [
        ("rows", MODELS["overconfident, 10 classes"], 5000, at_risk),
        ("rows, for a coverage", MODELS["overconfident, 10 classes"], 1000, Target(None, 0.8, DELTA)),
        ("rows, by class", CLASS_MODELS["a rare class is worse"], 5000, at_risk),
        ("rows, by 50 classes", CLASS_MODELS["50 classes"], 5000, Target(0.08, None, DELTA)),
        ("images", replace(MODELS["overconfident pixels"], pixels=16), 300, at_risk),
    ]
    print_table("Unchanged data | Samples | Violated | Shifted", (alarms(*case) for case in cases))

    def found(name: str) -> list[str]:
        shares = (simulate_violations(at_flat_risk(risk)[name], 1000, 0.05, trials) for risk in (0.05, 0.1))
        return [name, *(f"{share:.2%}" for share in shares)]

    print_table(
        "1,000 accepted, target 5% | Violated at a risk of 5% | At 10%", map(found, at_flat_risk(0.05))
    )


def scale_part(images: int = 1526, side: int = 256, classes: int = 20, batch: int = 2) -> None:
    """One batch of logits stands for all, so that making them takes no time; their labels differ."""
    random = torch.Generator().manual_seed(0)
    logits = 8 * torch.randn(batch, classes, side, side, generator=random)
    labels = [(logits + torch.randn(logits.shape, generator=random)).argmax(1) for _ in range(8)]
    before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    start = time.perf_counter()
    batches = ((logits, labels[number % len(labels)]) for number in range(images // batch))
    fitted = sf.Selector.fit_batches(batches, idk=False, risk=0.05).fitted
    seconds = time.perf_counter() - start
    extra = (resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before) * 1024
    print(
        f"{fitted.n:,} pixels of {classes} classes, {4 * classes * fitted.n / 1e9:.1f} GB of logits: "
        f"{seconds:.1f} s on {torch.get_num_threads()} threads, and {extra / 1e9:.2f} GB more at the peak; "
        f"coverage {fitted.coverage:.1%}"
    )


def scores_part(files: list[Path]) -> None:
    """AURC on the three quarters that `auto` does not choose on."""

    def row(path: Path) -> list[str]:
        given = load_predictions(path)
        settings = {"idk": given.idk, "kind": given.kind}
        held_out = HeldOut(given.values, given.labels, **settings)
        chosen, _, rest = tune(held_out, "auto", 1.0)
        judged = (given.values[rest], given.labels[rest])
        areas = {
            name: f"{sf.risk_coverage(*judged, score=name, **settings).aurc:.5f}"
            for name in ROW_SCORES
            if held_out.classes >= SCORES[name].fewest_classes and (given.idk or not SCORES[name].needs_idk)
        }
        return [path.name, *(areas.get(name, "") for name in ROW_SCORES), f"{areas[chosen]} ({chosen})"]

    print_table(" | ".join(["Predictions", *ROW_SCORES, "auto"]), map(row, files))


SIMULATIONS: dict[str, Callable[[int], None]] = {
    "rows": rows_part,
    "positions": positions_part,
    "classes": classes_part,
    "tuned": tuned_part,
    "audit": audit_part,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=list(SIMULATIONS))
    parser.add_argument("--fits", type=int, default=2000)
    arguments = parser.parse_args()
    parts = arguments.parts
    if parts[0] == "scores":
        return scores_part([*map(Path, parts[1:])])
    if parts == ["scale"]:
        return scale_part()
    if unknown := set(parts) - SIMULATIONS.keys():
        parser.error(f"{', '.join(unknown)} is no simulation; give some of {', '.join(SIMULATIONS)}")
    error = stats.binom.std(arguments.fits, DELTA) / arguments.fits
    print(f"{arguments.fits} fits each, delta {DELTA}. That miss rate has a standard error of {error:.2%}.")
    for part in parts:
        SIMULATIONS[part](arguments.fits)


if __name__ == "__main__":
    main()
