"""Tables in which users' names stay text, on a terminal and in a spreadsheet."""

import csv
import re
import sys
import textwrap
from collections.abc import Iterable, Sequence
from itertools import chain
from typing import TextIO

# Control characters, line separators, bidirectional overrides and the bytes of a name that is not UTF-8.
_UNSAFE = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")
_UNSAFE_IN_TEXT = re.compile(rf"(?![\t\n]|\r\n){_UNSAFE.pattern}")
_NEGATIVE_NUMBER = re.compile(r"-(0|[1-9][0-9]*)(\.[0-9]+)?")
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
    write_csv(sys.stdout, chain([header], rows))


def write_csv(target: TextIO, rows: Iterable[Iterable[object]], *, copied: bool = False) -> None:
    """Cells `copied` from a user's table keep their line breaks and tabs, and a negative number stays one."""
    inert = _inert_copy if copied else _inert
    writer = csv.writer(target, lineterminator="\n")
    writer.writerows([inert(cell) if isinstance(cell, str) else cell for cell in row] for row in rows)


def printable(text: str, unsafe: re.Pattern[str] = _UNSAFE) -> str:
    """Control characters, which a terminal would obey, as their escapes."""
    return text if text.isprintable() else unsafe.sub(lambda found: ascii(found[0])[1:-1], text)


def _inert_copy(text: str) -> str:
    return text if _NEGATIVE_NUMBER.fullmatch(text) else _inert(text, _UNSAFE_IN_TEXT)


def _inert(text: str, unsafe: re.Pattern[str] = _UNSAFE) -> str:
    """A spreadsheet would take a cell that starts with one of these signs for a formula."""
    text = printable(text, unsafe)
    return f"'{text}" if text.lstrip().startswith(("=", "+", "-", "@")) else text
