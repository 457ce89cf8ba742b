"""What depends on the values of a prepared batch, which `torch.compile` must not trace."""

from collections.abc import Sequence

import torch

from socrates_fast.rows import name_row
from socrates_kernels.interface import SUM_TOLERANCE, Batch, Kernels, LossSpec, out_of_range


def with_peaks(kernels: Kernels, batch: Batch, classes: int) -> Batch:
    """A batch of mixed labels, as the kernels take it."""
    labels, other, shares = kernels.read_mixed(batch.labels, classes)
    weight = None if batch.weight is None else torch.cat([batch.weight, batch.weight.mean()[None]])
    return batch._replace(labels=labels, weight=weight, other=other, shares=shares)


def range_error(batch: Batch, spec: LossSpec, classes: int, positions: Sequence[int]) -> ValueError:
    """Name the first label or index that is out of range."""
    bad_label, bad_index = out_of_range(batch, spec, classes)
    row = int((bad_label if bad_label.any() else bad_index).nonzero()[0])
    where = name_row(row, positions)
    if not bad_label[row] and batch.index is not None and batch.targets is not None:
        return ValueError(
            f"index {int(batch.index[row // batch.span])} in {where} is outside the targets; it must be in "
            f"[0, {len(batch.targets)})"
        )
    if spec.mixed:
        return ValueError(
            f"the label in {where} is not one that mixup or cutmix gives: flat but for one or two peaks "
            f"among the real classes, and summing to 1 within {SUM_TOLERANCE}. Other soft labels are not "
            "supported"
        )
    label = int(batch.labels[row])
    what = "is the idk column" if spec.idk and label == classes else "is out of range"
    return ValueError(
        f"label {label} in {where} {what}; labels must be in [0, {classes}), or be the "
        f"ignore_index, {spec.ignore_index}"
    )
