"""The checks on a loss's tensors. After them, no shape, dtype or device can lead a kernel out of bounds."""

import torch
from torch import Tensor

from socrates_kernels.interface import MAX_COLUMNS, LossSpec


def check_logits(logits: Tensor, narrowest: int = 2) -> None:
    if not isinstance(logits, Tensor) or not logits.is_floating_point():
        raise TypeError(f"logits must be a floating-point tensor, not {_kind_of(logits)}")
    shape = logits.shape
    if len(shape) != 2:
        raise ValueError(
            f"logits have shape {tuple(shape)}; they must be 2-D, (rows, columns). "
            "Flatten a sequence with logits.flatten(0, -2) and labels.flatten()"
        )
    if not narrowest <= shape[1] <= MAX_COLUMNS:
        raise ValueError(f"logits have {shape[1]} columns; expected {narrowest} to {MAX_COLUMNS}")


def as_integers(name: str, values: Tensor, rows: int, device: torch.device) -> Tensor:
    """Labels or an index, as contiguous int64."""
    if not isinstance(values, Tensor):
        raise TypeError(f"{name} must be a tensor of integers, not {_kind_of(values)}")
    if values.dtype != torch.int64:
        if values.is_floating_point() or values.is_complex() or values.dtype == torch.bool:
            soft = "; soft labels are not supported" if name == "labels" else ""
            raise ValueError(f"{name} must be integers, not {values.dtype}{soft}")
        values = values.long()
    if values.shape != (rows,):
        raise ValueError(f"{name} must have shape ({rows},), one for each row, not {tuple(values.shape)}")
    if values.device != device:
        raise _two_devices(name, values, device)
    return values.contiguous()


def check_targets(targets: Tensor, rows: int, indexed: bool, device: torch.device, oracle: bool) -> None:
    dtype = targets.dtype if isinstance(targets, Tensor) else None
    if dtype != torch.float32 and not (oracle and dtype == torch.float64):
        raise ValueError(f"targets must be a float32 tensor, not {_kind_of(targets)}")
    if targets.ndim != 1 or targets.requires_grad:
        raise ValueError(f"targets have shape {tuple(targets.shape)}; they must be 1-D and need no gradient")
    if indexed and rows and not targets.numel():
        raise ValueError("every index is outside the targets, which are empty")
    if not indexed and len(targets) != rows:
        raise ValueError(f"there are {len(targets)} targets for {rows} rows; pass an index (see WithIndex)")
    if targets.device != device:
        raise _two_devices("targets", targets, device)


def check_weight(weight: Tensor, classes: int, device: torch.device) -> None:
    if not isinstance(weight, Tensor):
        raise TypeError(f"weight must be a tensor, not {_kind_of(weight)}")
    if weight.shape != (classes,):
        raise ValueError(f"weight has shape {tuple(weight.shape)}; expected ({classes},), one per real class")
    if weight.requires_grad:
        raise ValueError("weight requires a gradient, which the losses do not give; detach it")
    if weight.device != device:
        raise _two_devices("weight", weight, device)


def check_ranges(
    logits: Tensor, labels: Tensor, targets: Tensor | None, index: Tensor | None, spec: LossSpec
) -> None:
    """Name the first label or index that is out of range. Where that would need a host sync, assert."""
    classes, counted = logits.shape[1] - spec.idk, labels != spec.ignore_index
    bad_label = counted & ((labels < 0) | (labels >= classes))
    bad_index = torch.zeros_like(counted)
    if targets is not None and index is not None:
        bad_index = counted & ((index < 0) | (index >= len(targets)))

    if torch.compiler.is_compiling() or not logits.is_cpu:
        torch._assert_async(~(bad_label | bad_index).any(), "a label or an index is out of range")
    elif bad_label.any():
        row = int(bad_label.nonzero()[0])
        what = "is the idk column" if spec.idk and labels[row] == classes else "is out of range"
        raise ValueError(f"label {int(labels[row])} in row {row} {what}; labels must be in [0, {classes})")
    elif targets is not None and index is not None and bad_index.any():
        row = int(bad_index.nonzero()[0])
        raise ValueError(
            f"index {int(index[row])} in row {row} is outside the targets; it must be in [0, {len(targets)})"
        )


def _two_devices(name: str, values: Tensor, device: torch.device) -> ValueError:
    return ValueError(f"the logits are on device {device}, but {name} on {values.device}; use .to(device)")


def _kind_of(value: object) -> str:
    return str(value.dtype) if isinstance(value, Tensor) else type(value).__name__
