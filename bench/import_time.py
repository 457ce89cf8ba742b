"""What importing a loss adds to torch's import, and how long --help takes, each in fresh processes.

python bench/import_time.py
"""

import subprocess
import sys
from statistics import median
from time import perf_counter

RUNS = 9
PROGRAM = """
from time import perf_counter
start = perf_counter()
import torch
imported = perf_counter()
from socrates_fast import SocratesLoss
ready = perf_counter()
SocratesLoss(1)(torch.zeros(1, 3, requires_grad=True), *torch.zeros(2, 1, dtype=torch.long)).backward()
print(imported - start, ready - imported, perf_counter() - ready)
"""
STEPS = ("import torch", "then import a loss", "then its first forward and backward", "socrates-fast --help")


def measure():
    seconds = map(float, subprocess.check_output([sys.executable, "-c", PROGRAM]).split())
    start = perf_counter()
    subprocess.check_output([sys.executable, "-m", "socrates_fast", "--help"])
    return *seconds, perf_counter() - start


if __name__ == "__main__":
    measure()  # Fills the caches of files and bytecode.
    for step, times in zip(STEPS, zip(*(measure() for _ in range(RUNS)), strict=True), strict=True):
        print(f"{step:38}{1e3 * median(times):6.0f} ms  ({1e3 * min(times):.0f} to {1e3 * max(times):.0f})")
