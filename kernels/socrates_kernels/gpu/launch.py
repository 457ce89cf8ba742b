"""Launching a kernel with as little host time as Triton allows."""

import inspect
import threading
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor

INTERPRETED = bool(triton.knobs.runtime.interpret)
_interpreter = threading.Lock()  # It patches Triton's own modules while it runs.


class Kernel:
    """A Triton kernel that specialises on its constants and the first tensor's dtype, and on nothing else.

    So no batch size, stride or address compiles anything new, and the compiled code can be found by a short
    key, without Triton examining every argument.
    """

    def __init__(self, function: Callable[..., None]) -> None:
        parameters = inspect.signature(function).parameters
        variables = [name for name, each in parameters.items() if each.annotation is not tl.constexpr]
        self.jit = triton.jit(function, do_not_specialize=variables)
        self._compiled: dict[tuple, Any] = {}

    def launch(
        self, programs: int, warps: int, tensors: tuple[Tensor, ...], numbers: tuple, constants: tuple
    ) -> None:
        if INTERPRETED:
            with _interpreter, np.errstate(all="ignore"):
                self.jit[(programs,)](*tensors, *numbers, *constants)
            return
        device = tensors[0].get_device()
        if device != torch.cuda.current_device():
            with torch.cuda.device(device):
                return self.launch(programs, warps, tensors, numbers, constants)
        key = (device, tensors[0].dtype, warps, constants)
        if (compiled := self._compiled.get(key)) is None:
            self._compiled[key] = self.jit[(programs,)](*tensors, *numbers, *constants, num_warps=warps)
        else:
            stream = triton.runtime.driver.active.get_current_stream(device)
            compiled[programs, 1, 1](*tensors, *numbers, *constants, stream=stream)
