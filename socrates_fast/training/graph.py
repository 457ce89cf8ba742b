"""Replaying a training step as a CUDA graph. At batch 128, kernels take longer to launch than to run."""

import gc
from collections.abc import Callable, Hashable

import torch
from torch import Tensor

# cuDNN's search, compilation and lazily made state must all be over before a capture.
_EAGER_STEPS = 3


class Replayed:
    """Runs `step` once for each call: by replaying a CUDA graph, or eagerly at first and for short batches.

    `step` may change only tensors whose addresses stay the same. `full_batch` is the size that is captured.
    """

    def __init__(self, step: Callable[..., None], full_batch: int) -> None:
        self.step = step
        self.full_batch = full_batch
        self.stream = torch.cuda.Stream()
        self.graph: torch.cuda.CUDAGraph | None = None
        self.inputs: list[Tensor] = []
        self.constants: Hashable = None
        self.eager_steps = 0
        # An older graph that the collector freed in the middle of a capture would spoil it.
        gc.collect()

    def set_constants(self, constants: Hashable) -> None:
        """Give the Python values that the step depends on. When they change, it is captured again."""
        if constants != self.constants:
            self.constants = constants
            self.graph = None
            self.eager_steps = 0

    def __call__(self, *inputs: Tensor) -> None:
        if len(inputs[0]) != self.full_batch:
            self.step(*inputs)
        elif self.eager_steps < _EAGER_STEPS:
            self.eager_steps += 1
            self.stream.wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(self.stream):
                self.step(*inputs)
            torch.cuda.current_stream().wait_stream(self.stream)
        else:
            if self.graph is None:
                self.inputs = [tensor.clone() for tensor in inputs]
                self.graph = torch.cuda.CUDAGraph()
                # A capture records and runs nothing. Other threads, such as a loader's, may go on using CUDA.
                with torch.cuda.graph(self.graph, stream=self.stream, capture_error_mode="thread_local"):
                    self.step(*self.inputs)
            for static, tensor in zip(self.inputs, inputs, strict=True):
                static.copy_(tensor)
            self.graph.replay()
