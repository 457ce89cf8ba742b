"""A linear head and its loss, a chunk at a time: `loss_rows` on each chunk, then one `commit`."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from socrates_fast.backends import kernels
from socrates_fast.backends.call import Call, range_error, with_peaks
from socrates_fast.heads import linear as chunks
from socrates_fast.heads.linear import Chunk, Head
from socrates_fast.locks import lock_of
from socrates_kernels import interface
from socrates_kernels.interface import NONE, Batch, OutOfRange, Pending, Tally


class Gradients(NamedTuple):
    """Each is empty where nobody needs it. All are in float32, so that scaling them rounds nothing."""

    hidden: Tensor
    weight: Tensor
    bias: Tensor


class Forward(NamedTuple):
    loss: Tensor
    factor: Tensor  # What turns the gradient of the summed loss into that of the reduced one.
    before: Tensor  # The target that each row read; empty with no targets.
    gradients: Gradients  # Of the summed loss.


def room_for_gradients(head: Head, wanted: Sequence[bool]) -> Gradients:
    dtype = torch.promote_types(head.dtype, torch.float32)
    for_hidden, for_weight, for_bias = wanted
    return Gradients(
        head.hidden.new_empty(head.hidden.shape if for_hidden else 0, dtype=dtype),
        head.weight.new_empty(head.weight.shape if for_weight else 0, dtype=dtype),
        head.weight.new_empty(head.weight.shape[0] if for_bias else 0, dtype=dtype),
    )


def forward(head: Head, call: Call, wanted: Sequence[bool]) -> Forward:
    """No target moves and the tally gains nothing, unless every chunk proves valid."""
    backend, batch, positions, tally, spec = call
    classes = len(head.weight) - spec.idk
    if spec.mixed:
        batch = with_peaks(kernels(backend), batch, classes)
    try:
        interface.refuse_on_cpu(batch, spec, classes)
    except OutOfRange:
        raise range_error(batch, spec, classes, positions) from None
    waiting = None if tally is None else Tally.zeros(tally.words.device, tally.bins, tally.resolution, True)
    one = head.hidden.new_ones((), dtype=torch.promote_types(head.dtype, torch.float32))
    gradients = room_for_gradients(head, wanted)
    own = _with_own_targets(batch, call, classes)
    losses, pending = _run(head, call._replace(batch=own, tally=waiting), one, gradients)

    loss = torch.zeros_like(one)
    factor = one
    if len(pending.sums):
        loss, factor = kernels(backend).commit(pending, batch, spec)
    if tally is not None and waiting is not None:
        waiting.words.mul_(~factor.isnan().to(waiting.words.device))
        with lock_of(tally):
            tally.add(waiting)
    before = one.new_empty(0, dtype=torch.float32) if own.targets is None else own.targets
    return Forward(losses if spec.reduction == NONE else loss, factor, before, gradients)


def backward(head: Head, call: Call, upstream: Tensor, wanted: Sequence[bool]) -> Gradients:
    """Compute each chunk again. The call's targets are those that `forward` gave as `before`."""
    if call.spec.mixed:
        peaks = with_peaks(kernels(call.backend), call.batch, len(head.weight) - call.spec.idk)
        call = call._replace(batch=peaks)
    gradients = room_for_gradients(head, wanted)
    _run(head, call, upstream, gradients)
    return gradients


def _with_own_targets(batch: Batch, call: Call, classes: int) -> Batch:
    """A copy of each row's target, and no index. A row whose index is out of range gets such a label."""
    if batch.targets is None or batch.index is None:
        return batch._replace(targets=None if batch.targets is None else batch.targets.clone())
    before = batch.targets[batch.index.clamp(0, len(batch.targets) - 1)].repeat_interleave(batch.span)
    _, bad_index = interface.out_of_range(batch, call.spec, classes)
    labels = batch.labels.masked_fill(bad_index, -2 if call.spec.ignore_index == -1 else -1)
    return batch._replace(labels=labels, targets=before, index=None, span=1)


def _run(head: Head, call: Call, upstream: Tensor, gradients: Gradients) -> tuple[Tensor, Pending]:
    """Fill the gradients. Returns the rows' losses, for the reduction NONE, and what awaits the commit."""
    backend, batch, _, tally, spec = call
    head = chunks.cast(head)
    rows = len(head.hidden)
    kept = chunks.counted_rows(batch.labels, spec.ignore_index)
    losses = upstream.new_zeros(rows if spec.reduction == NONE else 0)
    moved = upstream.new_full((0 if batch.targets is None else rows,), torch.nan)
    if kept is not None:
        gradients.hidden.zero_()
    sums: list[Tensor] = []
    for chunk in chunks.logits_in_chunks(head, kept):
        own_losses, saved, pending = kernels(backend).loss_rows(
            chunk.logits, _part(batch, chunk), spec, tally
        )
        if own_losses is not None:
            losses[chunk.rows] = own_losses
        if batch.targets is not None:
            moved[chunk.rows] = pending.moved.to(moved.dtype)
        if any(gradient.numel() for gradient in gradients):
            factor = upstream[chunk.rows] if upstream.ndim else upstream
            kernels(backend).loss_backward(chunk.logits, saved, factor, spec, chunk.logits)
            _add_products(gradients, head.weight, chunk, first=not sums)
        sums.append(pending.sums)
    if not sums:
        gradients.weight.zero_()
        gradients.bias.zero_()
    return losses, Pending(moved, torch.cat(sums) if sums else moved[:0])


def _part(batch: Batch, chunk: Chunk) -> Batch:
    each_row = {name: getattr(batch, name) for name in ("labels", "targets", "other", "shares")}
    return batch._replace(**{name: x[chunk.rows] for name, x in each_row.items() if x is not None})


def _add_products(gradients: Gradients, weight: Tensor, chunk: Chunk, *, first: bool) -> None:
    """The chunk's logits hold their gradient by now. With `out`, autocast leaves a product alone."""
    rows, hidden, gradient = chunk
    if gradients.hidden.numel():
        product = torch.mm(gradient, weight, out=hidden.new_empty(hidden.shape))
        gradients.hidden[rows] = product.to(gradients.hidden.dtype)
    if gradients.weight.numel() and gradients.weight.dtype == gradient.dtype:
        gradients.weight.addmm_(gradient.T, hidden, beta=0 if first else 1)
    elif gradients.weight.numel():
        _add(gradients.weight, torch.mm(gradient.T, hidden, out=weight.new_empty(weight.shape)), first)
    if gradients.bias.numel():
        _add(gradients.bias, torch.sum(gradient, 0, out=gradient.new_empty(len(weight))), first)


def _add(total: Tensor, part: Tensor, first: bool) -> None:
    if first:
        total.copy_(part)
    else:
        total.add_(part)
