"""The training samples whose labels a run believed least."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from socrates_fast.plots import Section, sheet_plot
from socrates_fast.runs.run import Run
from socrates_fast.training.method_table import METHODS

MAX_DRAWN = 64


class Suspect(NamedTuple):
    """A training sample whose label may be wrong.

    Attributes:
        sample: Its file, or its row in the arrays that it came from.
        label: The class that it was trained as.
        target: The lowest that its running target fell to in the run.
    """

    sample: str
    label: str
    target: float


def suspects(run: Run, top: int = 50, *, sheet: str | Path | None = None) -> list[Suspect]:
    """List the training samples with the lowest running targets, lowest first.

    Args:
        run: A finished run of a loss that keeps running targets.
        top: How many to list.
        sheet: A picture file, on which the first 64 are drawn.

    Raises:
        ValueError: If the loss keeps no targets, or the training images have changed.
    """
    if top < 1:
        raise ValueError(f"top is {top}; it must be at least 1")
    if not run.config.method.running_targets:
        able = " or ".join(name for name, method in METHODS.items() if method.running_targets)
        raise ValueError(f"{run.config.loss} keeps no running targets; train with --loss {able}")
    run.require_finished()
    train = run.split("train")
    targets = run.checkpoint().tensors["method.lowest_targets"]
    rows = targets.argsort(stable=True)[:top]
    lowest = train.take(rows)
    labels = [run.classes[label] for label in lowest.labels.tolist()]
    found = list(map(Suspect, lowest.names, labels, targets[rows].tolist()))
    if sheet is not None:
        drawn = found[:MAX_DRAWN]
        captions: list[Sequence[str]] = [
            [each.sample, f"labelled {each.label}", f"target {each.target:.3f}"] for each in drawn
        ]
        images = lowest.images_at(range(len(drawn)))
        sheet_plot([Section("The lowest running targets", images, captions)], sheet)
    return found
