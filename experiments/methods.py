"""Train every method with several seeds on one data set, then compare them.

    python -m experiments.methods --data cifar10 --out runs/cifar10 --jobs 2 --views 25

Flags that it does not know go to `socrates-fast train`. Run it again to go on where it stopped.
Beside the runs it writes comparison.md, comparison.json and plots/, and with --views the scores of each
method's first seed, as views.json and views/ in that run.
"""

import argparse
import os
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from socrates_fast.training import method_table

METHODS = {
    **{f"socrates-{name}": ["--loss", "socrates", "--variant", name] for name in ("paper", "authors")},
    **{loss: ["--loss", loss] for loss in method_table.METHODS if loss != "socrates"},
}


def run(result: Path, arguments: list, threads: int) -> bool:
    """Run one command. What it prints goes to `result`, and its progress to a log beside that."""
    started = time.perf_counter()
    log = result.with_name(f"{result.name}.log")
    with result.open("w") as printed, log.open("a") as progress:
        status = subprocess.call(
            [sys.executable, "-m", "socrates_fast", *map(str, arguments)],
            stdout=printed,
            stderr=progress,
            env=os.environ | {"OMP_NUM_THREADS": str(threads)},
        )
    outcome = "failed\n" + "\n".join(log.read_text().splitlines()[-5:]) if status else "done"
    print(f"{result} after {time.perf_counter() - started:.0f} s: {outcome}", file=sys.stderr)
    return status == 0


def run_all(commands: dict[Path, list], jobs: int) -> bool:
    threads = max(1, (os.cpu_count() or 1) // max(1, min(jobs, len(commands))))
    with ThreadPoolExecutor(jobs) as pool:
        outcomes = [pool.submit(run, result, arguments, threads) for result, arguments in commands.items()]
    return all(outcome.result() for outcome in outcomes)


def is_finished(folder: Path) -> bool:
    return (folder / "report.json").exists()


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter, allow_abbrev=False
    )
    parser.add_argument("--data", required=True)
    parser.add_argument("--out", type=Path, default=Path("runs/experiments"))
    parser.add_argument("--methods", nargs="+", choices=METHODS, default=list(METHODS))
    parser.add_argument("--seeds", type=int, default=3, help="how many")
    parser.add_argument("--epochs", type=int, default=20)
    parser.add_argument("--jobs", type=int, default=1, help="commands at once")
    parser.add_argument("--views", type=int, help="also score each method's first seed over this many views")
    options, passed_on = parser.parse_known_args()

    out = options.out
    out.mkdir(parents=True, exist_ok=True)
    train = ["train", "--resume", "--data", options.data, "--epochs", options.epochs, *passed_on]
    runs = {
        out / f"{method}-{seed}": [*METHODS[method], "--seed", seed]
        for seed in range(options.seeds)
        for method in options.methods
    }
    trainings = {
        folder.with_suffix(".txt"): [*train, "--out", folder, *flags]
        for folder, flags in runs.items()
        if not is_finished(folder)
    }
    trained = run_all(trainings, options.jobs)

    finished = list(filter(is_finished, runs))
    if not finished:
        return 1
    reports = {
        out / "comparison.json": ["compare", *finished, "--json", "--plots", out / "plots"],
        out / "comparison.md": ["compare", *finished, "--markdown"],
    }
    for folder in finished:
        if options.views and folder.name.endswith("-0"):
            views = ["--views", options.views, "--json", "--plots", folder / "views"]
            reports[folder / "views.json"] = ["evaluate", folder, *views]
    reported = run_all(reports, options.jobs)
    print((out / "comparison.md").read_text())
    return 0 if trained and reported else 1


if __name__ == "__main__":
    sys.exit(main())
