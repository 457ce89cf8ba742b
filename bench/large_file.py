"""Evaluate a large .npy file, and report the peak resident memory: python -m bench.large_file [GB] [COLUMNS].

The file goes to the temporary folder. Exits with status 1 if it took 1 GB or more beyond a tiny file's run.
"""

import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

_BLOCK_BYTES = 16 << 20


def write(folder: Path, gigabytes: float, columns: int) -> tuple[int, float]:
    """Write logits.npy and labels.npy as copies of one block. Return the rows and their accuracy."""
    generator = np.random.default_rng(0)
    size = gigabytes * 1e9
    rows = int(min(size, _BLOCK_BYTES) // (4 * columns))
    copies = int(np.ceil(size / (4 * columns * rows)))
    logits = generator.standard_normal((rows, columns), dtype=np.float32)
    labels = generator.integers(columns, size=rows)
    logits[np.arange(rows), labels] += 3
    for name, block in (("logits", logits), ("labels", labels)):
        with (folder / f"{name}.npy").open("wb") as file:
            header = np.lib.format.header_data_from_array_1_0(block)
            np.lib.format.write_array_header_1_0(file, header | {"shape": (rows * copies, *block.shape[1:])})
            for _ in range(copies):
                block.tofile(file)
    return rows * copies, float((logits.argmax(1) == labels).mean())


def measure(gigabytes: float, columns: int) -> tuple[int, float, float]:
    """Run the command on a new file, and return its rows, its peak memory in GB and its seconds."""
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        rows, accuracy = write(folder, gigabytes, columns)
        command = ["evaluate", "logits.npy", "--labels", "labels.npy", "--no-idk", "--json"]
        start = time.perf_counter()
        with subprocess.Popen(
            [sys.executable, "-m", "socrates_fast", *command], cwd=folder, stdout=subprocess.PIPE
        ) as process:
            assert process.stdout is not None
            report = json.load(process.stdout)
            peak = os.wait4(process.pid, 0)[2].ru_maxrss * (1 if sys.platform == "darwin" else 1024)
        seconds = time.perf_counter() - start
    if report["n"] != rows or abs(report["accuracy"] - accuracy) > 1e-12:
        raise SystemExit(f"expected {rows} rows at accuracy {accuracy}: {report['n']}, {report['accuracy']}")
    return rows, peak / 1e9, seconds


def main(gigabytes: float = 4, columns: int = 11) -> None:
    _, imports, _ = measure(1e-4, columns)
    rows, peak, seconds = measure(gigabytes, columns)
    print(f"{gigabytes:g} GB of float32 logits, {rows:,} × {columns}, in {seconds:.0f} s")
    print(
        f"peak resident memory {peak:.2f} GB: {peak - imports:.2f} GB beyond a tiny file's {imports:.2f} GB"
    )
    sys.exit(peak - imports >= 1)


if __name__ == "__main__":
    main(*(kind(value) for kind, value in zip((float, int), sys.argv[1:], strict=False)))
