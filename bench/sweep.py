"""Time the launch shapes around those of socrates_kernels/gpu/shapes.py, on the kernels alone.

python -m bench.sweep [--out sweep.json]
"""

import argparse
import json
import multiprocessing
import os
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from itertools import product
from pathlib import Path
from unittest.mock import patch

import torch

from socrates_fast.benchmarking import batch, interleave, machine, replayed
from socrates_kernels.gpu import GpuKernels, shapes
from socrates_kernels.gpu.shapes import Shape
from socrates_kernels.interface import MAX_COLUMNS, MEAN, SOCRATES_PAPER, LossSpec, Tally

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
DTYPES = (torch.bfloat16, torch.float32)
ELEMENTS = 1 << 28
# Rows, groups and warps, by width.
_SCAN = {
    301: [(32, 4, 4), (16, 8, 4), (32, 8, 4)],
    1001: [
        (32, 4, 4),
        (16, 8, 4),
        (32, 8, 4),
        (8, 8, 2),
        (8, 16, 4),
        (8, 16, 2),
        (4, 32, 2),
        (4, 32, 1),
        (2, 32, 1),
        (8, 16, 1),
        (8, 32, 1),
    ],
    8001: [(8, 32, 4), (4, 32, 4), (4, 64, 4), (1, 64, 1), (1, 128, 1), (1, 256, 4)],
    32001: [(1, 128, 2), (1, 128, 4), (1, 256, 4), (1, 512, 4), (1, 256, 8), (1, 512, 8), (1, 1024, 8)],
    128257: [(1, 256, 4), (1, 512, 4), (1, 512, 8), (1, 1024, 8), (1, 1024, 16)],
}
_SWEEP = {
    301: [(16, 16, 4), (8, 16, 4), (4, 64, 4)],
    1001: [(4, 64, 4), (2, 128, 4), (1, 128, 1), (1, 128, 2), (4, 128, 4), (8, 32, 4)],
    32001: [(1, 128, 2), (1, 256, 4), (1, 512, 4), (1, 256, 8), (1, 512, 8), (1, 1024, 8)],
}
CANDIDATES = {"LOSS": _SCAN, "SCORES": {1001: _SCAN[1001], 32001: _SCAN[32001]}, "GRADIENT": _SWEEP}


def job(table: str, shape: Shape, logits: torch.Tensor, labels: torch.Tensor) -> Callable[[], object]:
    kernels, spec = GpuKernels(), LossSpec(SOCRATES_PAPER, True, MEAN, -100, 2.0, 0.9)
    targets, tally = torch.ones(len(logits), device=DEVICE), Tally.zeros(logits.device, 15, 0, False)
    if table == "GRADIENT":
        loss, saved = kernels.loss_forward(logits, labels, targets, None, None, spec, None)

    def run() -> None:
        with patch.object(shapes, table, [shape]):
            if table == "LOSS":
                kernels.loss_forward(logits, labels, targets, None, None, spec, None)
            elif table == "SCORES":
                kernels.score_rows(logits, labels, True, 1.0, tally, 0, ())
            else:
                kernels.loss_backward(logits, saved, loss, True)

    return run


def compile_one(table: str, width: int, dtype: torch.dtype, shape: Shape) -> None:
    job(table, shape, *batch(2, width, dtype, DEVICE))()


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--out", type=Path)
    parser.add_argument("--tiny", action="store_true", help="two rows and one candidate, for the interpreter")
    options = parser.parse_args()

    plan = {}
    for table, widths in CANDIDATES.items():
        for width, dtype in [(1001, DTYPES[0])] if options.tiny else product(widths, DTYPES):
            current = shapes.shape_for(getattr(shapes, table), width)[1:]
            listed = dict.fromkeys([current, *widths[width][: 1 if options.tiny else None]])
            plan[table, width, dtype] = [Shape(MAX_COLUMNS, *each) for each in listed]
    if DEVICE == "cuda":
        # Compiling takes longer than timing, so other processes fill Triton's cache first.
        with ProcessPoolExecutor(min(os.cpu_count(), 12), multiprocessing.get_context("spawn")) as pool:
            list(
                pool.map(
                    compile_one, *zip(*((*key, shape) for key in plan for shape in plan[key]), strict=True)
                )
            )

    results = []
    for (table, width, dtype), listed in plan.items():
        logits, labels = batch(2 if options.tiny else ELEMENTS // width, width, dtype, DEVICE)
        calls = {"{}×{}/{}".format(*shape[1:]): job(table, shape, logits, labels) for shape in listed}
        if DEVICE == "cuda":
            calls = {name: replayed(call) for name, call in calls.items()}
        moved = logits.nbytes * (2 if table == "GRADIENT" else 1)
        rates = {
            name: round(moved / time / 1e9)
            for name, time in interleave(calls, 1 if options.tiny else 3).items()
        }
        results.append({"table": table, "width": width, "dtype": str(dtype), "GB/s": rates})
        print(table, width, dtype, *(f"{name}: {rate}" for name, rate in rates.items()), sep="  ", flush=True)
    if options.out is not None:
        options.out.write_text(json.dumps({"machine": machine(DEVICE), "sweep": results}, indent=1) + "\n")


if __name__ == "__main__":
    main()
