"""The kernels timed beside their rivals: what `socrates-fast bench`, bench/ and pytest-benchmark all run."""

from socrates_fast.benchmarking.cases import Case, cases_for
from socrates_fast.benchmarking.checks import WrongResult
from socrates_fast.benchmarking.hardware import describe, machine
from socrates_fast.benchmarking.inputs import batch
from socrates_fast.benchmarking.memory import peak_memory
from socrates_fast.benchmarking.results import Result
from socrates_fast.benchmarking.runner import JOBS, benchmark, find_device, measure, require_memory
from socrates_fast.benchmarking.timing import interleave, replayed, synchronised, take_turns

__all__ = [
    "JOBS",
    "Case",
    "Result",
    "WrongResult",
    "batch",
    "benchmark",
    "cases_for",
    "describe",
    "find_device",
    "interleave",
    "machine",
    "measure",
    "peak_memory",
    "replayed",
    "require_memory",
    "synchronised",
    "take_turns",
]
