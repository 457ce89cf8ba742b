"""The whole report, exact, from predictions that are all at hand."""

import numpy as np

from socrates_fast.backends import Backend
from socrates_fast.metrics.calibration import MAX_BINS, Calibration
from socrates_fast.metrics.curves import RiskCoverage
from socrates_fast.metrics.inputs import Array, Kind, check_count
from socrates_fast.metrics.report import MAX_BOOTSTRAP, Report
from socrates_fast.metrics.scan import Scanner
from socrates_fast.metrics.scores import KEY_FIELDS, score_names
from socrates_kernels.interface import Field


def evaluate(
    logits: Array,
    labels: Array,
    *,
    idk: bool,
    bins: int = 15,
    bootstrap: int = 0,
    seed: int = 0,
    kind: Kind = "logits",
    temperature: float = 1.0,
    backend: Backend = "auto",
) -> Report:
    """Accuracy, calibration and risk-coverage for each score, from one read of the logits.

    With `bootstrap` resamples of the rows, drawn from `seed`, the report has 95% intervals.
    """
    check_count("bins", bins, 1, MAX_BINS)
    check_count("bootstrap", bootstrap, 0, MAX_BOOTSTRAP)
    scanner, names = Scanner(idk, kind, temperature, backend), score_names(idk)
    keep: list[Field] = ["correct", *(KEY_FIELDS[name] for name in names)]
    if bootstrap:
        keep += ["confidence", "nll", "brier"]
    tally, fields = scanner.scan(logits, labels, bins=bins, full=True, keep=keep)
    curves: dict[str, RiskCoverage] = {
        name: RiskCoverage.from_keys(fields[KEY_FIELDS[name]], fields["correct"]) for name in names
    }

    def resampled(rows: np.ndarray) -> Report:
        drawn = {name: values[rows].cpu() for name, values in fields.items()}
        return Report(
            Calibration.from_rows(drawn["confidence"], drawn["correct"], bins, tally.slack),
            {"confidence": RiskCoverage.from_keys(drawn["confidence_key"], drawn["correct"])},
            nll=drawn["nll"].double().mean().item(),
            brier=drawn["brier"].double().mean().item(),
        )

    return Report.from_tally(tally, curves, scanner).with_intervals(resampled, bootstrap, seed)
