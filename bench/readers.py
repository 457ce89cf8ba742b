"""What reading a table costs at a usual size and at ten times that: python -m bench.readers.

Each file is written and then read in a process of its own. Time is CPU time, and memory is the peak beyond
the imports. Exits with status 1 if either grew more than twice as fast as the size.
"""

import json
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

from bench.large_file import run_python

_READ = """
import sys, time, duckdb, openpyxl
from socrates_fast.predictions import read_predictions
start = time.process_time()
try:
    rows = read_predictions(sys.argv[1], kind="logits", idk=False).rows if sys.argv[1:] else 0
except ValueError:
    rows = -1
print([rows, time.process_time() - start])
"""


class Shape(NamedTuple):
    """`cell` is the length of the one long cell in a column of text."""

    rows: int
    columns: int
    cell: int


# What grows, from which size, and in which formats.
CASES = (
    ("rows", Shape(100_000, 10, 1), (".csv", ".parquet", ".jsonl")),
    ("rows", Shape(5_000, 10, 1), (".xlsx",)),
    ("columns", Shape(20, 3_200, 1), (".csv", ".parquet", ".jsonl")),
    ("cell", Shape(100_000, 2, 14_000), (".csv", ".parquet", ".jsonl")),
)


def write(path: str, rows: int, columns: int, cell: int) -> None:
    import numpy as np
    import pyarrow.csv
    import pyarrow.parquet

    random = np.random.default_rng(0)
    logits = random.normal(size=(rows, columns)).round(4)
    labels = random.integers(columns, size=rows)
    logits[np.arange(rows), labels] = 3
    notes = ["x" * cell, *["x"] * (rows - 1)]
    table = pyarrow.table({"label": labels, "note": notes} | {f"z{n}": logits[:, n] for n in range(columns)})
    if path.endswith(".csv"):
        pyarrow.csv.write_csv(table, path)
    elif path.endswith(".parquet"):
        pyarrow.parquet.write_table(table, path)
    elif path.endswith(".jsonl"):
        with open(path, "w") as file:
            for label, note, row in zip(labels.tolist(), notes, logits, strict=True):
                file.write(f'{{"label": {label}, "note": "{note}", "logits": {row.tolist()}}}\n')
    else:
        import openpyxl

        book = openpyxl.Workbook(write_only=True)
        sheet = book.create_sheet()
        for row in (table.column_names, *zip(*table.to_pydict().values(), strict=True)):
            sheet.append(row)
        book.save(path)


def read(*path: str) -> tuple[int, float, float]:
    """The rows read, or -1 for a refusal; the seconds; and the peak memory in MB."""
    output, peak = run_python("-W", "ignore", "-c", _READ, *path)
    rows, seconds = json.loads(output)
    return rows, seconds, 1000 * peak


def main() -> None:
    imports = read()[2]
    too_steep = False
    print("| What grows | Format | File, MB | Seconds | Memory, MB |\n|---|---|---|---|---|")
    with tempfile.TemporaryDirectory() as folder:
        for field, usual, suffixes in CASES:
            size = getattr(usual, field)
            for suffix in suffixes:
                path = f"{folder}/table{suffix}"
                costs = []
                for shape in (usual, usual._replace(**{field: 10 * size})):
                    run_python("-c", f"from bench.readers import write; write({path!r}, *{tuple(shape)})")
                    rows, seconds, peak = read(path)
                    if rows != shape.rows:
                        raise SystemExit(f"{shape} as {suffix} gave {rows} rows")
                    costs.append((Path(path).stat().st_size / 1e6, seconds, peak - imports))
                pairs = list(zip(*costs, strict=True))
                # The floors keep a cost that is near 0 from deciding.
                too_steep |= pairs[1][1] > 20 * max(pairs[1][0], 0.1) or pairs[2][1] > 20 * max(
                    pairs[2][0], 10
                )
                cells = [
                    f"{a:.{digits}f} → {b:.{digits}f}"
                    for (a, b), digits in zip(pairs, (1, 2, 0), strict=True)
                ]
                print(f"| {field}: {size:,} → {10 * size:,} | {suffix} | {' | '.join(cells)} |", flush=True)
        path = f"{folder}/past.parquet"
        run_python(
            "-c",
            f"import duckdb; duckdb.sql('SELECT 0 AS label FROM range(50000001)').write_parquet({path!r})",
        )
        rows, seconds, peak = read(path)
    print(f"\nA Parquet file of 50,000,001 rows is refused in {seconds:.2f} s and {peak - imports:.0f} MB.")
    sys.exit(too_steep or rows != -1)


if __name__ == "__main__":
    main()
