"""Every private name of torch that the package uses, each with its reason."""

import sys
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd import Function, Variable

# The public `torch.jit.is_tracing` is a Python function around it, and a step at batch 128 is all host time.
is_tracing: Callable[[], bool] = torch._C._is_tracing

# Nothing public says whether `retain_graph` was given. Without it, a saved gradient can be scaled in place.
graph_is_retained: Callable[[], bool] = torch._C._autograd._get_current_graph_task_keep_graph

# Nothing public tells one backward pass from a later one, which must not use overwritten logits.
current_backward_pass: Callable[[], int] = torch._C._current_graph_task_id

# Nothing public runs a function when the present backward pass ends.
after_backward_pass: Callable[[Callable[[], None]], None] = Variable._execution_engine.queue_callback


def tensors_sharing_memory(tensor: Tensor) -> int:
    """Nothing public counts them. The storage's own Python object is one more holder while it is alive."""
    storage = tensor.untyped_storage()
    return torch._C._storage_Use_Count(storage._cdata) - 1


def view_base(tensor: Tensor) -> Tensor:
    """The tensor that owns a view's memory. Nothing public says whether that is a leaf."""
    return tensor if tensor._base is None else tensor._base


def saved_tensors_are_hooked() -> bool:
    """Under such hooks, autograd does not notice that a saved tensor has been overwritten."""
    return torch._C._autograd._top_saved_tensors_default_hooks(True) is not None


def has_own_memory(tensor: Tensor) -> bool:
    """A subclass that handles its own operators, such as DTensor, has no memory for a kernel to read."""
    return type(tensor).__torch_dispatch__ is Tensor.__torch_dispatch__


def compiler_is_loaded() -> bool:
    """Asking `torch.compiler` would import it, which takes as long as importing torch."""
    return "torch._dynamo" in sys.modules


def direct_apply(function: type[Function]) -> Callable[..., Tensor]:
    """`Function.apply` spends 2 µs in Python on functorch, whose tensors never get as far as a kernel.

    The backward node spends as long on finding `backward` again at every call.
    """
    node: Any = function._backward_cls
    node.apply = function.backward
    return super(Function, function).apply  # type: ignore[misc]


class ModuleWithOwnState(nn.Module):
    """For state that is no buffer. No public hook sees `.to()`, and extra state would change the keys."""

    def _follow(self, device_of: Callable[[Tensor], torch.device]) -> None:
        """Move each tensor to `device_of` it. Casts are not passed on."""
        raise NotImplementedError

    def _own_state(self) -> dict[str, Tensor]:
        raise NotImplementedError

    def _before_saving(self) -> None:
        raise NotImplementedError

    def _load_own_state(self, state: dict[str, Tensor]) -> None:
        """Take any of the names of `_own_state`, or raise ValueError."""
        raise NotImplementedError

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        self._follow(lambda tensor: fn(tensor[:0]).device)
        return super()._apply(fn, recurse)

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        self._before_saving()
        destination.update({prefix + name: value for name, value in self._own_state().items()})

    def _load_from_state_dict(
        self,
        state: dict[str, Any],
        prefix: str,
        metadata: Any,
        strict: bool,
        missing: list[str],
        unexpected: list[str],
        errors: list[str],
    ) -> None:
        own = self._own_state()
        stored = {key.removeprefix(prefix): value for key, value in state.items() if key.startswith(prefix)}
        missing += [prefix + name for name in own if name not in stored]
        unexpected += [prefix + name for name in stored if name not in own]
        try:
            self._load_own_state({name: value for name, value in stored.items() if name in own})
        except ValueError as error:
            errors.append(str(error))
