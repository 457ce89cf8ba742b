"""Every contender under pytest-benchmark, for its statistics and saved comparisons: `pytest bench`.

The published ratios come from bench/speed.py, which runs the same contenders in turns.
"""

import pytest
import torch

from bench import cases, contenders
from bench.timing import synchronised

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
TIMED = {
    "loss": ("fused", "eager", "compiled", "cross_entropy"),
    "ece": ("fused", "torchmetrics", "eager"),
    "curve": ("fused", "eager"),
}


@pytest.mark.parametrize(
    ("case", "name"),
    [(case, name) for case in (cases.GPU if DEVICE == "cuda" else cases.CPU) for name in TIMED[case.job]],
    ids=str,
)
def test_speed(benchmark, case, name):
    call = contenders.JOBS[case.job](*contenders.batch(case.rows, case.columns, case.dtype, DEVICE))[name]
    call()
    benchmark.group = str(case)
    benchmark(synchronised(call) if DEVICE == "cuda" else call)
