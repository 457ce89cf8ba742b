"""Check and time the launch shapes around those of socrates_kernels/gpu/shapes.py, on the kernels alone.

python -m bench.sweep [--out sweep.json]
"""

import argparse
import json
import multiprocessing
import os
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from itertools import product
from pathlib import Path
from statistics import median
from unittest.mock import patch

import torch

import socrates_fast as sf
from socrates_fast.benchmarking import batch, machine, take_turns
from socrates_fast.benchmarking.timing import replayed
from socrates_fast.verification.findings import TOLERANCES, relative_error
from socrates_kernels.gpu import GpuKernels, plans, shapes
from socrates_kernels.gpu.shapes import Shape
from socrates_kernels.interface import MAX_COLUMNS, MEAN, Batch, LossSpec, ScoreSpec, Tally, fresh_like

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
DTYPES = (torch.bfloat16, torch.float32)
ELEMENTS = 1 << 28
CHECKED_ROWS = 300  # Too many to be split among programs.
SPEC = LossSpec("socrates", True, MEAN, -100, 2.0, 0.9)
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


@contextmanager
def only(table: str, shape: Shape) -> Iterator[None]:
    """Within this block, use one launch shape for every width."""
    try:
        with patch.object(shapes, table, [shape]), patch.object(shapes, "ONE_PROGRAM", [Shape(0, 0, 0, 0)]):
            plans.clear_cache()
            yield
    finally:
        plans.clear_cache()


def job(table: str, shape: Shape, logits: torch.Tensor, labels: torch.Tensor) -> Callable[[], object]:
    kernels = GpuKernels()
    rows = Batch(labels, None, torch.ones(len(logits), device=DEVICE))
    tally = Tally.zeros(logits.device, 15, 0, False)
    loss, saved = kernels.loss_forward(logits, rows, SPEC, None)
    calls = {
        "LOSS": lambda: kernels.loss_forward(logits, rows, SPEC, None),
        "SCORES": lambda: kernels.score_rows(logits, labels, ScoreSpec(True), tally, ()),
        "GRADIENT": lambda: kernels.loss_backward(logits, saved, loss, SPEC, fresh_like(logits)),
    }
    return only(table, shape)(calls[table]) if DEVICE == "cpu" else replayed(only(table, shape)(calls[table]))


def check(table: str, width: int, dtype: torch.dtype, shape: Shape) -> None:
    """A shape is timed only if its loss, gradient and keys are the oracle's."""
    logits, labels = batch(CHECKED_ROWS if DEVICE == "cuda" else 2, width, dtype, DEVICE)
    results = []
    with only(table, shape):
        for z, backend in ((logits.requires_grad_(), "triton"), (logits.double(), "reference")):
            loss = sf.socrates_loss(z, labels, None, backend=backend)
            keys = sf.scores(z, idk=True, backend=backend).confidence_key
            results.append((loss, *torch.autograd.grad(loss, z), keys))
    if not all(
        relative_error(got, right) < TOLERANCES[got.dtype] for got, right in zip(*results, strict=True)
    ):
        raise SystemExit(f"{table} is wrong at {width} columns of {dtype} with {shape}")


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
    candidates = [(*key, shape) for key in plan for shape in plan[key]]
    if DEVICE == "cuda":
        # Compiling takes longer than timing, so other processes fill Triton's cache as they check.
        with ProcessPoolExecutor(min(os.cpu_count(), 12), multiprocessing.get_context("spawn")) as pool:
            list(pool.map(check, *zip(*candidates, strict=True)))
    else:
        for candidate in candidates:
            check(*candidate)

    results = []
    for (table, width, dtype), listed in plan.items():
        logits, labels = batch(2 if options.tiny else ELEMENTS // width, width, dtype, DEVICE)
        calls = {"{}×{}/{}".format(*shape[1:]): job(table, shape, logits, labels) for shape in listed}
        moved = logits.nbytes * (2 if table == "GRADIENT" else 1)
        turns = take_turns(calls, 1 if options.tiny else 3)
        rates = {name: round(moved / median(times) / 1e9) for name, times in turns.items()}
        results.append({"table": table, "width": width, "dtype": str(dtype), "GB/s": rates})
        print(table, width, dtype, *(f"{name}: {rate}" for name, rate in rates.items()), sep="  ", flush=True)
    if options.out is not None:
        options.out.write_text(json.dumps({"machine": machine(DEVICE), "sweep": results}, indent=1) + "\n")


if __name__ == "__main__":
    main()
