"""Train every method with several seeds on one data set, then compare them.

    python bench/experiments.py --data cifar10 --out runs/cifar10 --jobs 2

Flags that it does not know go to `socrates-fast train`. Run it again to go on where it stopped.
"""

import argparse
import os
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

COMMAND = [sys.executable, "-m", "socrates_fast"]
METHODS = {
    "socrates-paper": ["--loss", "socrates", "--variant", "paper"],
    "socrates-authors": ["--loss", "socrates", "--variant", "authors"],
    **{loss: ["--loss", loss] for loss in ("sat", "focal", "ccl-sc", "gamblers", "ce")},
}


def train(folder: Path, flags: list[str], threads: int) -> bool:
    """Run or resume one training, with its output in a log beside its folder."""
    if (folder / "report.json").exists():
        return True
    started, log = time.perf_counter(), folder.with_suffix(".log")
    with log.open("a") as output:
        status = subprocess.call(
            [*COMMAND, "train", "--out", str(folder), "--resume", *flags],
            stdout=output,
            stderr=output,
            env=os.environ | {"OMP_NUM_THREADS": str(threads)},
        )
    outcome = f"failed, see {log}" if status else "done"
    print(f"{folder.name}: {outcome} ({time.perf_counter() - started:.0f} s)", file=sys.stderr)
    return status == 0


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter, allow_abbrev=False
    )
    parser.add_argument("--data", required=True)
    parser.add_argument("--out", type=Path, default=Path("runs/experiments"))
    parser.add_argument("--methods", nargs="+", choices=METHODS, default=list(METHODS))
    parser.add_argument("--seeds", type=int, default=3, help="how many")
    parser.add_argument("--epochs", type=int, default=20)
    parser.add_argument("--jobs", type=int, default=1, help="trainings at once")
    parser.add_argument("--device", default="auto")
    options, passed_on = parser.parse_known_args()

    common = ["--data", options.data, "--device", options.device, "--epochs", str(options.epochs), *passed_on]
    runs = {
        options.out / f"{method}-{seed}": [*METHODS[method], "--seed", str(seed), *common]
        for seed in range(options.seeds)
        for method in options.methods
    }
    threads = max(1, (os.cpu_count() or 1) // options.jobs)
    options.out.mkdir(parents=True, exist_ok=True)
    with ThreadPoolExecutor(options.jobs) as pool:
        succeeded = list(pool.map(lambda folder: train(folder, runs[folder], threads), runs))

    finished = [str(folder) for folder, done in zip(runs, succeeded, strict=True) if done]
    if not finished:
        return 1
    compare = [*COMMAND, "compare", *finished]
    with (options.out / "comparison.json").open("w") as file:
        subprocess.run([*compare, "--json", "--plots", str(options.out)], stdout=file, check=True)
    with (options.out / "comparison.md").open("w") as file:
        subprocess.run([*compare, "--markdown"], stdout=file, check=True)
    print((options.out / "comparison.md").read_text())
    return 0 if all(succeeded) else 1


if __name__ == "__main__":
    sys.exit(main())
