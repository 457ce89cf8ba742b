"""Evaluate a large .npy file, and report the peak resident memory: python -m bench.large_file [GB] [COLUMNS].

The file goes to the temporary folder. Exits with status 1 if it took 1 GB or more beyond the imports.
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


def run_python(*arguments: str) -> tuple[bytes, float]:
    """What a new Python process prints, and its peak resident memory in GB."""
    with subprocess.Popen([sys.executable, *arguments], stdout=subprocess.PIPE) as process:
        assert process.stdout is not None
        output = process.stdout.read()
        peak = os.wait4(process.pid, 0)[2].ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    return output, peak / 1e9


def main(gigabytes: float = 4, columns: int = 11) -> None:
    _, imports = run_python("-c", "import socrates_fast.cli, socrates_fast.metrics")
    with tempfile.TemporaryDirectory() as folder:
        rows, accuracy = write(Path(folder), gigabytes, columns)
        command = [
            "evaluate",
            f"{folder}/logits.npy",
            "--labels",
            f"{folder}/labels.npy",
            "--no-idk",
            "--json",
        ]
        start = time.perf_counter()
        output, peak = run_python("-m", "socrates_fast", *command)
        seconds = time.perf_counter() - start
    report = json.loads(output)
    if report["n"] != rows or abs(report["accuracy"] - accuracy) > 1e-12:
        raise SystemExit(f"expected {rows} rows at accuracy {accuracy}: {report['n']}, {report['accuracy']}")
    print(f"{gigabytes:g} GB of float32 logits, {rows:,} × {columns}, in {seconds:.0f} s")
    print(f"peak resident memory {peak:.2f} GB: {peak - imports:.2f} GB beyond the imports' {imports:.2f} GB")
    sys.exit(peak - imports >= 1)


if __name__ == "__main__":
    main(*(kind(value) for kind, value in zip((float, int), sys.argv[1:], strict=False)))
