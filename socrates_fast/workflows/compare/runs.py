"""The mean and standard deviation of each figure over a method's seeds, and the methods' curves overlaid."""

import statistics
import warnings
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch

from socrates_fast.metrics import COVERAGE_GRID, RiskCoverage, evaluate, scores
from socrates_fast.plots import history_plot, risk_coverage_plot
from socrates_fast.predictions import load_predictions
from socrates_fast.runs.run import Run, held_out
from socrates_fast.score_table import score_names
from socrates_fast.selection import fit_temperature
from socrates_fast.workflows.compare.groups import Group

_FIGURES = ("accuracy", "ece", "mce", "nll", "brier", "mean_idk")


def compare(groups: Sequence[Group], split: str = "test", bins: int | None = None) -> dict[str, Any]:
    """Every table of the comparison. Each figure is {"mean", "std"}, or None where it does not apply."""
    runs = [run for group in groups for run in group.runs]
    for run in runs:
        if split not in (predicted := run.predicted_splits):
            raise ValueError(f"{run.folder} has no {split} split to compare, only {', '.join(predicted)}")
        if run.splits[split] != runs[0].splits[split]:
            raise ValueError(
                f"{runs[0].folder} and {run.folder} have different {split} sets; compare them apart"
            )
    if bins is None:
        bins = runs[0].config.bins
    if {run.config.bins for run in runs} != {bins}:
        warnings.warn(f"the tables use {bins} bins, but ECE across epochs keeps each run's own", stacklevel=2)
    extra = [name for name in runs[0].splits if name.startswith("test-") and name != split]
    extra = [name for name in extra if all(run.splits.get(name) == runs[0].splits[name] for run in runs)]
    methods = {
        group.label: {
            "runs": [str(run.folder) for run in group.runs],
            "seeds": [run.config.seed for run in group.runs],
            **_spread([_measure(run, group.scaled, split, extra, bins) for run in group.runs]),
        }
        for group in groups
    }
    return {"split": split, "n": runs[0].splits[split]["rows"], "bins": bins, "methods": methods}


def _measure(run: Run, scaled: bool, split: str, extra: list[str], bins: int) -> dict[str, Any]:
    temperature = _temperature(run, scaled)
    logits, labels = _predictions(run, split)
    report = evaluate(logits, labels, idk=run.idk, bins=bins, temperature=temperature)
    # Where idk competes, it is one more class that is never right. Its own score keeps its meaning.
    rival = report
    rival_curves = dict(report.curves)
    if run.idk:
        rival = evaluate(logits, labels, idk=False, bins=bins)
        correct = scores(logits, idk=False).prediction == labels
        rival_curves = {
            **rival.curves,
            "idk": RiskCoverage.from_keys(scores(logits, idk=True).key("idk"), correct),
        }
    history = run.history()
    across = [held_out(line)["ece"] for line in history]
    last = {name: None if scaled else history[-1].get(name) for name in ("train", "val")}
    others = {
        name: evaluate(*_predictions(run, name), idk=run.idk, bins=bins, temperature=temperature)
        for name in extra
    }
    return {
        **{name: getattr(report, name) for name in _FIGURES},
        "temperature": temperature if scaled else None,
        "selective": {score: _selective(curve) for score, curve in report.curves.items()},
        "idk_competing": {
            "accuracy": rival.accuracy,
            "ece": rival.ece,
            "selective": {score: _selective(curve) for score, curve in rival_curves.items()},
        },
        "mean_ece_across_epochs": None if scaled else statistics.fmean(across),
        "worst_ece_across_epochs": None if scaled else max(across),
        "last_epoch": {
            name: {figure: figures and figures[figure] for figure in ("accuracy", "ece")}
            for name, figures in last.items()
        },
        "extra_test": {
            name: {"accuracy": other.accuracy, "ece": other.ece} for name, other in others.items()
        },
    }


def _selective(curve: RiskCoverage) -> dict[str, Any]:
    risks = {f"{coverage:g}": curve.risk_at(coverage) for coverage in COVERAGE_GRID}
    return {"aurc": curve.aurc, "augrc": curve.augrc, "risk_at": risks}


def _temperature(run: Run, scaled: bool) -> float:
    return fit_temperature(*_predictions(run, "val"), idk=run.idk) if scaled else 1.0


def _predictions(run: Run, split: str) -> tuple[torch.Tensor, torch.Tensor]:
    stored = load_predictions(run.predictions_path(split), idk=run.idk)
    return torch.tensor(stored.values), torch.tensor(stored.labels)


def _spread(seeds: list[Any]) -> Any:
    """Nested figures, one set for each seed, as their means and sample standard deviations."""
    if isinstance(seeds[0], dict):
        return {key: _spread([seed[key] for seed in seeds]) for key in seeds[0]}
    if any(value is None or not np.isfinite(value) for value in seeds):
        return None
    return {"mean": statistics.fmean(seeds), "std": statistics.stdev(seeds) if len(seeds) > 1 else None}


def draw(groups: Sequence[Group], folder: Path, split: str = "test") -> list[Path]:
    """Overlay the methods: their histories and risk-coverage curves, each averaged over seeds."""
    folder.mkdir(parents=True, exist_ok=True)
    histories = {g.label: _mean([run.history() for run in g.runs]) for g in groups if not g.scaled}
    paths = [folder / "history.png"]
    history_plot(histories, paths[0])
    curves: dict[str, dict[str, RiskCoverage]] = defaultdict(dict)
    for group in groups:
        scanned = []
        correct = []
        for run in group.runs:
            logits, labels = _predictions(run, split)
            scanned.append(scores(logits, idk=run.idk, temperature=_temperature(run, group.scaled)))
            correct.append(scanned[-1].prediction == labels)
        for score in score_names(group.runs[0].idk):
            keys = torch.cat([_ranks(seed.key(score)) for seed in scanned])
            curves[score][group.label] = RiskCoverage.from_keys(keys, torch.cat(correct))
    for score, overlaid in curves.items():
        paths.append(folder / f"risk-coverage-{score}.png")
        risk_coverage_plot(overlaid, paths[-1])
    return paths


def _ranks(keys: torch.Tensor) -> torch.Tensor:
    """Pooled by rank, every seed accepts as many rows, so the pooled risk is the mean of theirs."""
    return torch.searchsorted(keys.sort().values, keys.contiguous()).float()


def _mean(seeds: Sequence[Any]) -> Any:
    """Nested figures averaged over seeds. What some seed lacks is None."""
    if any(seed is None for seed in seeds):
        return None
    if isinstance(seeds[0], list):
        return [_mean(lines) for lines in zip(*seeds, strict=True)]
    if isinstance(seeds[0], dict):
        return {key: _mean([seed.get(key) for seed in seeds]) for key in seeds[0]}
    return statistics.fmean(seeds) if all(isinstance(seed, float) for seed in seeds) else seeds[0]
