"""`socrates-fast apply`: a saved selector's decision for each row of new predictions."""

import json
import sys
from collections.abc import Iterable
from itertools import chain
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, TextIO

import typer

from socrates_fast.cli import source as inputs
from socrates_fast.cli.display import printable, write_csv

if TYPE_CHECKING:
    from socrates_fast.predictions import Reading, Summary
    from socrates_fast.workflows.decisions import Decisions


@inputs.with_input_flags
def apply(
    selector: Annotated[Path, typer.Argument(help="A selector that `threshold` saved.")],
    file: Annotated[Path, typer.Argument(help="Predictions, which need no labels.")],
    reading: "Reading",
    out: Annotated[
        Path | None, typer.Option(metavar="FILE.csv", help="Write here. By default, to stdout.")
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="With --out, print the counts as JSON.")] = False,
) -> None:
    """Write each row's class, confidence and decision as CSV, beside the file's own ids and text."""
    if out is None and as_json:
        raise ValueError("--json needs --out FILE.csv, since the decisions would go to stdout too")
    if out is not None and out.resolve() in (selector.resolve(), file.resolve()):
        raise ValueError(f"--out {out} would overwrite the input")
    if out is not None and out.suffix.lower() != ".csv":
        raise ValueError(f"--out is {out}; the decisions are CSV, so its name must end in .csv")
    from socrates_fast import storage
    from socrates_fast.workflows.decisions import apply_selector

    rest = apply_selector(selector, file, reading=reading)
    # Most bad input shows in the first part, before anything is written.
    parts = chain([next(rest)], rest)
    if out is None:
        summary, decided, accepted = _write(parts, sys.stdout)
    else:
        out.parent.mkdir(parents=True, exist_ok=True)
        with storage.atomic(out) as partial, partial.open("w", encoding="utf-8", newline="") as target:
            summary, decided, accepted = _write(parts, target)
    entry = inputs.announce(summary)
    saved = "" if out is None else f"; saved to {printable(str(out))}"
    print(f"accepted {accepted:,} of {decided:,} ({accepted / decided:.2%}){saved}", file=sys.stderr)
    if as_json:
        counts = {"n": decided, "accepted": accepted, "coverage": accepted / decided}
        print(json.dumps({**counts, "out": str(out), **entry}, indent=2))


def _write(parts: "Iterable[Decisions]", target: TextIO) -> "tuple[Summary, int, int]":
    """Gives what was read, and how many rows were decided and accepted."""
    decided = 0
    accepted = 0
    for part in parts:
        columns = part.columns()
        rows = zip(*(values.tolist() for values in columns.values()), strict=True)
        write_csv(target, rows if decided else chain([list(columns)], rows), copied=True)
        decided += len(part.accept)
        accepted += int(part.accept.sum())
    return part.summary, decided, accepted
