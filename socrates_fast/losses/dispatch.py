"""The path that every loss takes: check the tensors, then run a kernel or the oracle."""

from collections.abc import Callable
from typing import Any, Protocol

import torch
from torch import Tensor
from torch.autograd.graph import increment_version
from torch.compiler import is_compiling

from socrates_fast import reference
from socrates_fast.backends import Backend, kernels, resolve
from socrates_fast.losses import checks, ops
from socrates_fast.losses.autograd import OnceDifferentiable, attach
from socrates_fast.losses.specs import REDUCTIONS
from socrates_kernels.interface import FOCAL, GAMBLERS, SAT, SOCRATES_AUTHORS, LossSpec, Tally


class Fillable(Protocol):
    """What a loss needs of a `Meter`."""

    def tally_for_loss(self, device: torch.device, idk: bool) -> Tally: ...

    def update_by_oracle(self, logits: Tensor, labels: Tensor, ignore_index: int) -> None: ...


def row_loss(
    logits: Tensor,
    labels: Tensor,
    targets: Tensor | None,
    index: Tensor | None,
    weight: Tensor | None,
    spec: LossSpec,
    backend: Backend,
    meter: Fillable | None = None,
) -> Tensor:
    """The loss of logits that have passed `check_logits`, with contiguous targets."""
    name, (rows, columns), device = resolve(backend, logits), logits.shape, logits.device
    labels = checks.as_integers("labels", labels, rows, device)
    if targets is None:
        index = None
    else:
        checks.check_targets(targets, rows, index is not None, device, name == "reference")
        index = None if index is None else checks.as_integers("index", index, rows, device)
    if weight is not None:
        checks.check_weight(weight, columns - spec.idk, device)
    tally = None if meter is None else meter.tally_for_loss(device, spec.idk)

    if name == "reference" or rows == 0:
        checks.check_ranges(logits, labels, targets, index, spec)
        if meter is not None:
            meter.update_by_oracle(logits, labels, spec.ignore_index)
        return _oracle(logits, labels, targets, index, weight, spec)

    weight = None if weight is None else weight.float().resolve_neg().contiguous()
    if is_compiling() or torch._C._is_tracing():
        words, bins, resolution = (None, 0, 0) if tally is None else tally[:3]
        inputs = (logits.detach(), labels, targets, index, weight, words)
        loss, saved = ops.loss_forward(*inputs, name, *spec, bins, resolution)
        loss = ops.attach_loss(logits, loss, saved, spec.idk, name)
    else:
        if logits.is_neg():  # A kernel reads memory, and would miss a view's lazy sign.
            logits = logits.resolve_neg()
        loss, saved = ops.run_forward(name, logits, labels, targets, index, weight, spec, tally)
        loss = attach(logits, (loss, (kernels(name), saved, spec.idk)))
    return loss


def loss_moving(targets: Tensor | None, loss: Callable[[Tensor | None], Tensor]) -> Tensor:
    """`loss(targets)` for a caller's own targets, which may be strided, or saved in another graph."""
    if not isinstance(targets, Tensor):
        return loss(targets)
    packed = targets.contiguous()
    result = loss(packed)
    if not targets.is_contiguous():
        targets.copy_(packed)
    elif not is_compiling():
        increment_version(targets)
    return result


def _oracle(
    logits: Tensor,
    labels: Tensor,
    targets: Tensor | None,
    index: Tensor | None,
    weight: Tensor | None,
    spec: LossSpec,
) -> Tensor:
    if not is_compiling():
        logits = OnceDifferentiable.apply(logits)
    options: dict[str, Any] = {
        "weight": weight,
        "ignore_index": spec.ignore_index,
        "reduction": REDUCTIONS[spec.reduction],
    }
    if spec.rule == FOCAL:
        real = logits[:, :-1] if spec.idk else logits
        return reference.focal_loss(real, labels, gamma=spec.gamma, **options)
    if spec.rule == GAMBLERS:
        return reference.gamblers_loss(logits, labels, reward=spec.reward, **options)
    if spec.rule == SAT:
        return reference.sat_loss(logits, labels, targets, index, momentum=spec.momentum, **options)
    options["variant"] = "authors" if spec.rule == SOCRATES_AUTHORS else "paper"
    return reference.socrates_loss(
        logits, labels, targets, index, gamma=spec.gamma, momentum=spec.momentum, **options
    )
