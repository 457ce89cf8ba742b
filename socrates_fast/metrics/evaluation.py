"""The whole report, exact, from predictions that are all at hand."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from socrates_fast.backends import Backend
from socrates_fast.class_names import in_class_order, label_numbers
from socrates_fast.metrics.calibration import MAX_BINS, Calibration
from socrates_fast.metrics.confusion import Confusion
from socrates_fast.metrics.curves import RiskCoverage
from socrates_fast.metrics.inputs import Array, Kind, as_tensor, check_count
from socrates_fast.metrics.report import MAX_BOOTSTRAP, Report
from socrates_fast.metrics.resampling import sample_sizes
from socrates_fast.metrics.scan import Scanner
from socrates_fast.score_table import score_names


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
    classes: Sequence[str] | None = None,
    class_dim: int = 1,
    ignore_index: int | None = None,
) -> Report:
    """Accuracy, calibration and risk-coverage for each score, from one read of the logits.

    With `bootstrap` resamples of the rows, drawn from `seed`, the report has 95% intervals. Tokens and
    pixels are drawn by their sample, along the labels' first dimension. `classes` names the real classes.
    """
    check_count("bins", bins, 1, MAX_BINS)
    check_count("bootstrap", bootstrap, 0, MAX_BOOTSTRAP)
    scanner = Scanner(idk, kind, temperature, backend, class_dim, ignore_index)
    if classes is not None:
        logits = in_class_order(logits, classes, idk)
        labels = label_numbers(labels, classes, ignore_index=ignore_index)
    names = score_names(idk)
    keep = ["prediction", "correct", *(f"{name}_key" for name in names)]
    if bootstrap:
        keep += ["confidence", "nll", "brier"]
    tally, fields = scanner.scan(logits, labels, bins=bins, full=True, keep=keep)
    curves: dict[str, RiskCoverage] = {
        name: RiskCoverage.from_keys(fields[f"{name}_key"], fields["correct"]) for name in names
    }

    def resampled(rows: np.ndarray) -> Report:
        drawn = {name: values[rows].cpu() for name, values in fields.items()}
        return Report(
            Calibration.from_rows(drawn["confidence"], drawn["correct"], bins, tally.slack),
            {"confidence": RiskCoverage.from_keys(drawn["confidence_key"], drawn["correct"])},
            nll=drawn["nll"].double().mean().item(),
            brier=drawn["brier"].double().mean().item(),
        )

    truth = as_tensor(labels, "labels").cpu().long().numpy()
    sizes = sample_sizes(truth, ignore_index)
    truth = truth.ravel() if ignore_index is None else truth[truth != ignore_index]
    confusion = Confusion.of(
        fields.pop("prediction").cpu().numpy(), truth, np.shape(logits)[class_dim] - idk, classes
    )
    samples = None if sizes is None else int(np.count_nonzero(sizes))
    report = replace(Report.from_tally(tally, curves, scanner), confusion=confusion, samples=samples)
    return report.with_intervals(resampled, bootstrap, seed, sizes)
