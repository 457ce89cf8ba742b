"""Count the Python that a step runs before its launches on a GPU. It needs none: the launch is stubbed out.

    python bench/launch_cost.py

Any installed version runs this file. It counts the bytecode instructions of a forward and backward pass,
and times them.
"""

import os
import sys
import time
from collections.abc import Callable
from statistics import median
from unittest.mock import patch

import torch

os.environ["TRITON_INTERPRET"] = "1"  # So that the Triton backend takes CPU tensors.

import socrates_fast as sf
from socrates_kernels import gpu
from socrates_kernels.gpu import launch


def instructions(step: Callable[[], None], within: str) -> int:
    count = 0

    def trace(frame, event, _):
        nonlocal count
        frame.f_trace_opcodes = True
        count += event == "opcode" and within in frame.f_code.co_filename
        return trace

    sys.settrace(trace)
    step()
    sys.settrace(None)
    return count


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
    counts = [instructions(step, package) for package in ("socrates_", "socrates_kernels")]
    print(
        f"{rows}×{columns}: {counts[0]} instructions, {counts[1]} of them in the launchers; "
        f"{microseconds(step):.0f} µs with torch's own work"
    )


if __name__ == "__main__":
    with (
        patch.object(launch.Kernel, "launch", lambda *arguments, **named: None),
        patch.object(gpu, "INTERPRETED", False, create=True),
    ):
        measure(128, 11)
        measure(1024, 1001)
