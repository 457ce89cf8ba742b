"""Compiling a kernel for the types that its parameters declare, and launching it with little host time.

Triton's own launch specialises the members of a tuple on their values, whatever `do_not_specialize` says. So
a kernel is compiled from an explicit signature, and no size, stride or address compiles anything new.
"""

import inspect
import threading
from collections.abc import Callable
from typing import Annotated, Any, NamedTuple

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.compiler import ASTSource

INTERPRETED = bool(triton.knobs.runtime.interpret)
_interpreter = threading.Lock()  # It patches Triton's own modules while it runs.

# The members of a named tuple that crosses into a kernel. None crosses as a null pointer.
Int32 = Annotated[Any, "i32"]
Int64 = Annotated[Any, "i64"]
Float32 = Annotated[Any, "fp32"]
Int32s = Annotated[Any, "*i32"]
Int64s = Annotated[Any, "*i64"]
Float32s = Annotated[Any, "*fp32"]
Float64s = Annotated[Any, "*fp64"]

_POINTERS = {
    torch.int32: "*i32",
    torch.int64: "*i64",
    torch.float16: "*fp16",
    torch.bfloat16: "*bf16",
    torch.float32: "*fp32",
    torch.float64: "*fp64",
}
_POINTEES = {pointer: dtype for dtype, pointer in _POINTERS.items()}
_SCALARS = {tl.int32: "i32", tl.int64: "i64", tl.float32: "fp32"}


class _Loaded(NamedTuple):
    """Compiled code on one device, with all that its launcher takes."""

    launcher: Callable[..., None]
    current_stream: Callable[[int], int]
    function: int
    metadata: tuple
    owner: Any  # Triton unloads the code when this is collected.


class Kernel:
    """A Triton kernel that specialises on its constants and its first tensor's dtype, and on nothing else.

    The constants are its last parameters, and the first of them is a `Tile`.
    """

    def __init__(self, function: Callable[..., None]) -> None:
        annotations = inspect.get_annotations(function)
        del annotations["return"]
        self.name = function.__name__
        self._jit = triton.jit(function)
        self._variables = {name: kind for name, kind in annotations.items() if kind is not tl.constexpr}
        self._constants = [name for name in annotations if name not in self._variables]
        self._loaded: dict[tuple, _Loaded] = {}

    def launch(self, programs: int, constants: tuple, *arguments: Any) -> None:
        if INTERPRETED:
            return self._interpret(programs, constants, arguments)
        device = arguments[0].get_device()
        if device != torch.cuda.current_device():
            with torch.cuda.device(device):
                return self.launch(programs, constants, *arguments)
        key = (device, arguments[0].dtype, constants)
        launcher, current_stream, function, metadata, _ = self._loaded.get(key) or self._load(key, arguments)
        # The three Nones stand for Triton's launch hooks and what it would tell them.
        launcher(
            programs,
            1,
            1,
            current_stream(device),
            function,
            metadata,
            None,
            None,
            None,
            *arguments,
            *constants,
        )

    def compile(self, constants: tuple, arguments: tuple, target: Any = None) -> Any:
        """For the current device, unless there is a target."""
        named = dict(zip(self._constants, constants, strict=True))
        signature = self._signature(arguments) | dict.fromkeys(named, "constexpr")
        return triton.compile(
            ASTSource(self._jit, signature, named), target, {"num_warps": constants[0].warps}
        )

    def _load(self, key: tuple, arguments: tuple) -> _Loaded:
        code = self.compile(key[-1], arguments)
        launcher = code.run  # Reading this loads the code, and sets `function`.
        current_stream = triton.runtime.driver.active.get_current_stream
        loaded = _Loaded(launcher, current_stream, code.function, code.packed_metadata, code)
        return self._loaded.setdefault(key, loaded)

    def _signature(self, arguments: tuple) -> dict[str, Any]:
        if len(arguments) != len(self._variables):
            raise TypeError(f"{self.name} takes {', '.join(self._variables)}; it got {len(arguments)} values")
        pairs = zip(self._variables.items(), arguments, strict=True)
        return {name: _type_of(name, kind, value) for (name, kind), value in pairs}

    def _interpret(self, programs: int, constants: tuple, arguments: tuple) -> None:
        values = map(_with_null_tensors, self._signature(arguments).values(), arguments)
        with _interpreter, np.errstate(all="ignore"):
            self._jit[(programs,)](*values, *constants)


def _type_of(name: str, annotation: Any, value: Any) -> Any:
    """The entry in a signature, once the value is seen to fit."""
    if annotation is tl.tensor:
        return _POINTERS[value.dtype]
    if isinstance(annotation, tl.dtype):
        return _SCALARS[annotation]
    if hasattr(annotation, "_fields"):
        if getattr(value, "_fields", None) != annotation._fields:
            raise TypeError(f"{name} must be a named tuple of {', '.join(annotation._fields)}")
        return annotation(*map(_type_of, annotation._fields, annotation.__annotations__.values(), value))
    (declared,) = annotation.__metadata__
    if isinstance(value, Tensor) and _POINTERS.get(value.dtype) != declared:
        raise TypeError(f"{name} is {value.dtype}; the kernel takes {declared}")
    return declared


def _with_null_tensors(kind: Any, value: Any) -> Any:
    """The interpreter takes no None for a pointer, but an empty tensor's address is null too."""
    if isinstance(kind, tuple):
        return type(kind)(*map(_with_null_tensors, kind, value))
    return torch.empty(0, dtype=_POINTEES[kind], device="cpu") if value is None else value
