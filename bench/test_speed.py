"""Every contender under pytest-benchmark, for its statistics and saved comparisons: `pytest bench`.

The published ratios come from bench/speed.py, which runs the same contenders in turns.
"""

import pytest

from bench import cases
from socrates_fast.benchmarking import JOBS, find_device, synchronised
from socrates_fast.benchmarking.job import Unavailable
from socrates_fast.benchmarking.timing import Prepared

DEVICE = find_device(None)
CASES = cases.GPU if DEVICE.type == "cuda" else cases.CPU


@pytest.mark.parametrize(
    ("case", "name"), [(case, name) for case in CASES for name in case.contenders], ids=str
)
def test_speed(benchmark, case, name):
    try:
        call = getattr(JOBS[case.job](case, DEVICE), name)()
    except Unavailable as reason:
        pytest.skip(str(reason))
    call()
    benchmark.group = str(case)
    if isinstance(call, Prepared):
        benchmark.pedantic(synchronised(call.run), setup=synchronised(call.prepare), rounds=20)
    else:
        benchmark(synchronised(call) if DEVICE.type == "cuda" else call)
