"""Printing tables and JSON."""

import json
import sys
import textwrap
from collections.abc import Iterable, Sequence
from pathlib import Path

from socrates_fast.workflows.safe_text import printable as printable
from socrates_fast.workflows.safe_text import write_csv

_HEADING_WIDTH = 14


def print_table(header: Sequence[str], rows: Iterable[Sequence[str]], left: int = 1) -> None:
    """Align the first `left` columns to the left, and the others to the right. Long headings wrap."""
    from rich.cells import cell_len

    headings = [textwrap.wrap(printable(text), _HEADING_WIDTH, break_long_words=False) for text in header]
    depth = max(map(len, headings))
    lines = [*zip(*([""] * (depth - len(parts)) + parts for parts in headings), strict=True)]
    lines += [tuple(map(printable, row)) for row in rows]
    widths = [max(map(cell_len, column)) for column in zip(*lines, strict=True)]
    for line in lines:
        gaps = [" " * (width - cell_len(cell)) for cell, width in zip(line, widths, strict=True)]
        cells = [
            cell + gap if n < left else gap + cell
            for n, (cell, gap) in enumerate(zip(line, gaps, strict=True))
        ]
        print("  ".join(cells).rstrip())


def print_csv(header: Sequence[str], rows: Iterable[Iterable[object]]) -> None:
    """Print CSV in which no cell is a formula."""
    write_csv(sys.stdout, [header, *rows])


def print_json(content: object) -> None:
    """Print strict JSON."""
    print(json.dumps(content, indent=2, allow_nan=False))


def note(text: object) -> None:
    """Print a line that is not part of the result, on stderr."""
    print(printable(str(text)), file=sys.stderr)


def note_plots(paths: Sequence[Path]) -> None:
    """Say which plots were drawn, if any."""
    if paths:
        note(f"plots in {paths[0].parent}: {', '.join(path.name for path in paths)}")
