"""`socrates-fast compare`: the tables of the Socrates paper, for any runs."""

import json
import sys
from pathlib import Path
from typing import Annotated

import typer

from socrates_fast.cli.display import print_table, printable
from socrates_fast.cli.source import Json


def compare(
    runs: Annotated[list[Path], typer.Argument(help="Run folders, or folders of them.")],
    split: Annotated[str, typer.Option(help="test, val, or an extra test set such as test-fog.")] = "test",
    bins: Annotated[int | None, typer.Option(help="Calibration bins; by default the first run's.")] = None,
    plots: Annotated[
        Path | None, typer.Option(metavar="DIR", help="Write overlaid curves to this folder.")
    ] = None,
    markdown: Annotated[bool, typer.Option("--markdown", help="Print the tables as Markdown.")] = False,
    as_json: Json = False,
) -> None:
    """Group runs by method, and give the mean and standard deviation of each figure over seeds."""
    if markdown and as_json:
        raise ValueError("give --markdown or --json, not both")
    from socrates_fast.runs import compare as comparing
    from socrates_fast.runs.groups import find_runs, group_runs
    from socrates_fast.runs.tables import tables

    groups = group_runs(find_runs(runs))
    comparison = comparing.compare(groups, split, bins)
    if plots is not None:
        paths = comparing.draw(groups, plots, split)
        print(f"plots in {plots}: {', '.join(path.name for path in paths)}", file=sys.stderr)
    if as_json:
        print(json.dumps(comparison, indent=2, allow_nan=False))
    elif markdown:
        print("\n\n".join(table.markdown() for table in tables(comparison)))
    else:
        for number, table in enumerate(tables(comparison)):
            print("\n" * (number > 0) + printable(table.title))
            print_table(table.header, table.rows)
