"""The backends that this machine can run, the C++ kernels once for each instruction set."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch

from socrates_fast.backends import Resolved, kernels, obstacle_to


@dataclass(frozen=True)
class Engine:
    """A backend, and where it runs.

    Attributes:
        backend: `"triton"`, `"cpu"` or `"reference"`.
        device: The device of the tensors that it is given.
        instruction_set: Which build of the C++ kernels. None is the best that the processor runs.
    """

    backend: Resolved
    device: str = "cpu"
    instruction_set: str | None = None

    @property
    def interpreted(self) -> bool:
        """Whether this is Triton's interpreter."""
        return self.backend == "triton" and self.device == "cpu"

    @property
    def name(self) -> str:
        """Its name in a finding, such as `cpu (avx2)`."""
        detail = "interpreter" if self.interpreted else self.instruction_set
        return f"{self.backend} ({detail})" if detail else self.backend

    @contextmanager
    def selected(self) -> Iterator[None]:
        """Within this block, every thread's calls of the C++ kernels use this instruction set."""
        if self.instruction_set is None:
            yield
            return
        from socrates_kernels.cpu import CpuKernels

        shared: Any = kernels("cpu")
        best = shared.native
        shared.native = CpuKernels(self.instruction_set).native
        try:
            yield
        finally:
            shared.native = best


def find_engines() -> tuple[list[Engine], dict[str, str]]:
    """Return what can run here, and the reason for each backend that cannot."""
    engines = []
    skipped = {}
    device = "cuda" if torch.cuda.is_available() else "cpu"
    if obstacle := obstacle_to("triton", torch.empty(0, device=device)):
        skipped["triton"] = obstacle
    else:
        engines.append(Engine("triton", device))
    if obstacle := obstacle_to("cpu", torch.empty(0)):
        skipped["cpu"] = obstacle
    else:
        from socrates_kernels.cpu import INSTRUCTION_SETS

        engines += [Engine("cpu", "cpu", name) for name in INSTRUCTION_SETS]
    return [*engines, Engine("reference")], skipped
