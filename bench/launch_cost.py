"""Time the host's work for one step on the Triton backend. It needs no GPU: the launches are stubbed out.

python bench/launch_cost.py
"""

import os
import time
from collections.abc import Callable
from statistics import median
from unittest.mock import patch

import torch

os.environ["TRITON_INTERPRET"] = "1"  # So that the Triton backend takes CPU tensors.

import socrates_fast as sf
from socrates_kernels import gpu
from socrates_kernels.gpu import launch


def microseconds(step: Callable[[], None], calls: int = 200) -> float:
    def turn() -> float:
        start = time.perf_counter()
        for _ in range(calls):
            step()
        return (time.perf_counter() - start) / calls

    return 1e6 * median(turn() for _ in range(21))


def measure(rows: int, columns: int) -> None:
    logits = torch.randn(rows, columns, requires_grad=True)
    labels = torch.randint(columns - 1, (rows,))
    index = torch.arange(rows)
    criterion = sf.SocratesLoss(rows, backend="triton")

    def step() -> None:
        criterion(logits, labels, index).backward()
        logits.grad = None

    step()
    print(f"{rows}×{columns}: {microseconds(step):.0f} µs, torch's own work included")


if __name__ == "__main__":
    with (
        patch.object(launch.Kernel, "launch", lambda *arguments, **named: None),
        patch.object(gpu, "INTERPRETED", False, create=True),
    ):
        measure(128, 11)
        measure(1024, 1001)
