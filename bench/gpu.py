"""Everything that needs a GPU, in one go: tests, compute-sanitizer, benchmarks and the sweep.

    make gpu [FLAGS="--only speed"]

What has never run on a GPU comes first, among the stages and within them. The test with NCCL skips with one
card. Every stage runs even if an earlier one fails. `--rehearse` goes through them all at tiny sizes in
Triton's interpreter, to show that the commands work; it measures nothing of use.
"""

import argparse
import json
import os
import shutil
import subprocess
import sys
import time
from importlib.util import find_spec
from pathlib import Path

import torch

PYTHON = sys.executable
# The others have no GPU tests, and import packages that a GPU machine may lack.
TESTED = ("heads", "kernels", "losses", "metrics", "verification", "selection", "training")
# The drawn gradient should be 1.5 times as fast as the exact head and as Liger-Kernel's in this case.
DRAWN_TARGET = "head-8192x2048x128257-bfloat16"


def stages(out: Path, rehearse: bool) -> dict[str, list]:
    tests = [PYTHON, "-m", "pytest", "-q", "--tb=short"]
    exercise = [PYTHON, "tests/kernels/exercise.py"]
    sweep = [PYTHON, "-m", "bench.sweep", "--out", out / "sweep.json"]
    speed = [PYTHON, "-m", "bench.speed", "--out", out / "gpu.json"]
    if rehearse:
        tiny = ["--backend", "triton", "--shapes", "tiny", "--rounds", "1", "--skip", "compiled"]
        return {
            "tests": [*tests, "tests/kernels/test_launches.py", "-k", "every_kernel"],
            "sanitizer": [*exercise, "interpreter"],
            "sweep": [*sweep, "--tiny"],
            "speed": [*speed, *tiny, "--only", f"128x11-bfloat16|ece.*x1001-bfloat16|{DRAWN_TARGET}$"],
        }
    workers = ["-n", str(min(os.cpu_count(), 12))] if find_spec("xdist") else []
    sanitizer = shutil.which("compute-sanitizer") or "/usr/local/cuda/bin/compute-sanitizer"
    # Without torch's cache of blocks, each tensor is an allocation whose end the sanitizer knows.
    memcheck = ["env", "PYTORCH_NO_CUDA_MEMORY_CACHING=1", sanitizer, "--error-exitcode", "1"]
    return {
        "tests": [*tests, *workers, *(f"tests/{folder}" for folder in TESTED), "--on-gpu"],
        "sanitizer": [*memcheck, *exercise, "cuda"],
        "speed": [*speed, "--device", "cuda", "--rounds", "9"],
        "sweep": sweep,
    }


def print_drawn_target(results: Path) -> None:
    seconds = json.loads(results.read_text())["cases"][DRAWN_TARGET]["seconds"]
    for name, rival in (("fused", "the exact head"), ("liger", "Liger-Kernel")):
        speed = f"{seconds[name] / seconds['drawn']:.2f}×" if name in seconds else "not measured"
        print(f"The drawn head against {rival}: {speed}; the target is 1.5×.")


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--out", type=Path, default=Path("bench/results"))
    parser.add_argument("--only", nargs="+", choices=list(stages(Path(), True)))
    parser.add_argument("--rehearse", action="store_true")
    options = parser.parse_args()
    if options.rehearse and options.out == parser.get_default("out"):
        parser.error("a rehearsal needs --out, so that it replaces no real result")
    if not options.rehearse and not torch.cuda.is_available():
        parser.error("torch sees no GPU")

    options.out.mkdir(parents=True, exist_ok=True)
    interpreter = {"TRITON_INTERPRET": "1", "CUDA_VISIBLE_DEVICES": ""} if options.rehearse else {}
    failed = []
    for name, command in stages(options.out, options.rehearse).items():
        if options.only and name not in options.only:
            continue
        start = time.perf_counter()
        if subprocess.call(command, env=os.environ | interpreter):
            failed.append(name)
        elif name == "speed":
            print_drawn_target(options.out / "gpu.json")
        print(
            f"== {name}: {'FAILED' if name in failed else 'done'} in {time.perf_counter() - start:.0f} s",
            flush=True,
        )
    return 1 if failed else 0


if __name__ == "__main__":
    sys.exit(main())
