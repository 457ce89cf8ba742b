"""Writing the gradient over the logits, such that nothing in autograd reads it in their place."""

import weakref
from functools import cache

import torch
from torch import Tensor
from torch.autograd.graph import increment_version

from socrates_fast import torch_private


def give_up(logits: Tensor, rows: Tensor) -> weakref.ref[Tensor] | None:
    """What `take_over` needs, if the `rows` are dense, belong to no leaf and are saved as they are."""
    if (
        rows.is_contiguous()
        and (rows.is_cpu or rows.is_cuda)
        and not torch_private.view_base(rows).is_leaf
        and not torch_private.saved_tensors_are_hooked()
    ):
        return weakref.ref(logits)
    return None


def take_over(rows: Tensor, given_up: weakref.ref[Tensor]) -> Tensor | None:
    """In a backward pass: the rows' memory, or None if a tensor that we do not know shares it.

    A compiled graph may have saved such a tensor, and would not notice the change.
    """
    base = torch_private.view_base(rows)
    logits = given_up()
    known = {rows, base}
    if logits is not None and torch_private.view_base(logits) is base:
        known.add(logits)
    if torch.is_grad_enabled() or torch_private.tensors_sharing_memory(rows) > len(known):
        return None
    memory = rows.data
    increment_version(rows)
    _hide_during_this_pass(known)
    _refuse_later_passes(base)
    return memory


def _hide_during_this_pass(tensors: set[Tensor]) -> None:
    """A checkpoint or a saved-tensor hook checks no version, so it must find nothing that it can use."""
    contents = {tensor: tensor.data for tensor in tensors}
    for tensor, content in contents.items():
        tensor.data = _unusable(content.device).expand(content.shape)

    def restore() -> None:
        for tensor, content in contents.items():
            tensor.data = content

    torch_private.after_backward_pass(restore)


@cache
def _unusable(device: torch.device) -> Tensor:
    """Arithmetic on float8 is an error, and a cast gives NaN."""
    return torch.tensor(torch.nan, dtype=torch.float8_e5m2, device=device)


def _refuse_later_passes(base: Tensor) -> None:
    output = base.output_nr
    this_pass = torch_private.current_backward_pass()

    def refuse(upstreams: tuple[Tensor | None, ...]) -> None:
        if upstreams[output] is not None and torch_private.current_backward_pass() != this_pass:
            raise RuntimeError(
                "these logits were modified by an inplace operation: a loss with overwrite=True wrote its "
                "gradient over them. To use them again, leave that option out"
            )

    assert base.grad_fn is not None
    base.grad_fn.register_prehook(refuse)
