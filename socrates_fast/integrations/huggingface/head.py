"""Running a language model up to its head, so that the loss can do the head's work a chunk at a time."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn


@contextmanager
def tapped(head: nn.Linear) -> Iterator[list[Tensor]]:
    """Collect what `head` is given, and let it see only one position of that.

    The model's whole forward still runs, and still ends in the head's weight, which DDP looks for there.
    """
    hidden_states: list[Tensor] = []

    def take(module: nn.Module, arguments: tuple[Tensor]) -> Tensor:
        hidden_states.append(arguments[0])
        return arguments[0][..., :1, :]

    with head.register_forward_pre_hook(take):
        yield hidden_states


def plain_head(model: Any, compute_logits: Callable[[], Tensor]) -> nn.Linear | None:
    """The model's head, if its logits are that linear layer's output and nothing more.

    No list of configuration names could know every cap, scale, mask and hook. So the head's output is
    swapped for a marked tensor, and the model must return that very tensor, untouched.
    """
    head = model.get_output_embeddings() if hasattr(model, "get_output_embeddings") else None
    # A subclass, an adapter or a sharded weight computes something else than F.linear would.
    if type(head) is not nn.Linear or type(head.weight) is not nn.Parameter or "forward" in vars(head):
        return None
    marks: list[tuple[Tensor, Any, Tensor]] = []

    def mark(module: nn.Module, arguments: Any, output: Tensor) -> Tensor:
        # From here on autograd records any change in place, even by a parameter that does nothing yet.
        torch.set_grad_enabled(True)
        # float32, which a model's `.float()` returns as it is.
        values = torch.linspace(-1e4, 1e4, output.numel(), dtype=torch.float32, device=output.device)
        marked = values.view(output.shape).requires_grad_().clone()
        marks.append((marked, marked.grad_fn, values))
        return marked

    # Dropout must not move the random numbers on, or a resumed run would part from an unbroken one.
    same_random_numbers = torch.random.fork_rng(devices=[head.weight.device] if head.weight.is_cuda else [])
    with same_random_numbers, torch.no_grad(), tapped(head), head.register_forward_hook(mark, prepend=True):
        try:
            logits = compute_logits()
        except (RuntimeError, IndexError, ValueError):
            return None  # It needs every position's logits. Any other fault shows again on the ordinary path.
    if len(marks) != 1:
        return None
    marked, grad_fn, values = marks[0]
    untouched = logits is marked and logits.grad_fn is grad_fn and torch.equal(logits.flatten(), values)
    return head if untouched else None
