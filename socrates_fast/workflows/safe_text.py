"""Users' text, written so that it stays text on a terminal and in a spreadsheet. This imports no torch."""

import csv
import re
from collections.abc import Iterable
from typing import TextIO

# Control characters, line separators, bidirectional overrides and the bytes of a name that is not UTF-8.
_UNSAFE = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")
_UNSAFE_IN_TEXT = re.compile(rf"(?![\t\n]|\r\n){_UNSAFE.pattern}")
_NEGATIVE_NUMBER = re.compile(r"-(0|[1-9][0-9]*)(\.[0-9]+)?")


def printable(text: str, unsafe: re.Pattern[str] = _UNSAFE) -> str:
    """Escape the control characters, which a terminal would obey."""
    return text if text.isprintable() else unsafe.sub(lambda found: ascii(found[0])[1:-1], text)


def joined(names: Iterable[str]) -> str:
    """Join a set's class names by `|`. A bar or a backslash within a name gets a backslash in front."""
    return "|".join(name.replace("\\", "\\\\").replace("|", "\\|") for name in names)


def write_csv(target: TextIO, rows: Iterable[Iterable[object]], *, copied: bool = False) -> None:
    """Write CSV in which no cell is a formula.

    Cells that are `copied` from a user's table keep their line breaks and tabs, and a negative number stays
    a number.
    """

    def as_text(cell: object) -> object:
        if not isinstance(cell, str) or (copied and _NEGATIVE_NUMBER.fullmatch(cell)):
            return cell
        cell = printable(cell, _UNSAFE_IN_TEXT if copied else _UNSAFE)
        return f"'{cell}" if cell.lstrip().startswith(("=", "+", "-", "@")) else cell

    csv.writer(target, lineterminator="\n").writerows(map(as_text, row) for row in rows)
