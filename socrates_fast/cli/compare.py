"""`socrates-fast compare`: runs in the tables of the Socrates paper, or two files row by row."""

import json
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from socrates_fast.cli import source as inputs
from socrates_fast.cli.display import print_table, printable

if TYPE_CHECKING:
    from socrates_fast.predictions import Reading
    from socrates_fast.workflows.compare.tables import Table


@inputs.with_input_flags
def compare(
    runs: Annotated[
        list[Path],
        typer.Argument(
            metavar="RUN...|FILE FILE", help="Run folders, or folders of them; or two predictions files."
        ),
    ],
    reading: "Reading",
    split: Annotated[str, typer.Option(help="test, val, or an extra test set such as test-fog.")] = "test",
    bins: Annotated[int | None, typer.Option(help="Calibration bins: the first run's, or 15.")] = None,
    plots: Annotated[
        Path | None, typer.Option(metavar="DIR", help="Write the runs' overlaid curves to this folder.")
    ] = None,
    bootstrap: Annotated[
        int | None, typer.Option(metavar="N", help="Resamples for two files' intervals: 1,000.")
    ] = None,
    markdown: Annotated[bool, typer.Option("--markdown", help="Print the tables as Markdown.")] = False,
    as_json: inputs.Json = False,
) -> None:
    """Give each method's mean and deviation over its runs, or two files' paired differences."""
    if markdown and as_json:
        raise ValueError("give --markdown or --json, not both")
    from socrates_fast.predictions import Reading

    if any(path.is_file() for path in runs):
        if len(runs) != 2 or any(path.is_dir() for path in runs):
            raise ValueError("give run folders, or exactly two predictions files; a run's is RUN/test.npz")
        if plots is not None or split != "test":
            raise ValueError("--plots and --split are for runs, and these are files")
        content, tables = _of_files(
            runs, reading, 15 if bins is None else bins, 1000 if bootstrap is None else bootstrap
        )
    else:
        if (reading != Reading() or bootstrap is not None) and all(path.exists() for path in runs):
            raise ValueError("--bootstrap and the input flags are for two files, and these are folders")
        content, tables = _of_runs(runs, split, bins, plots)
    if as_json:
        print(json.dumps(content, indent=2, allow_nan=False))
    elif markdown:
        print("\n\n".join(table.markdown() for table in tables))
    else:
        for number, table in enumerate(tables):
            print("\n" * (number > 0) + printable(table.title))
            print_table(table.header, table.rows)


def _of_runs(
    runs: list[Path], split: str, bins: int | None, plots: Path | None
) -> "tuple[dict, Iterable[Table]]":
    from socrates_fast.workflows.compare import runs as comparing
    from socrates_fast.workflows.compare.groups import find_runs, group_runs
    from socrates_fast.workflows.compare.tables import tables

    groups = group_runs(find_runs(runs))
    comparison = comparing.compare(groups, split, bins)
    if plots is not None:
        paths = comparing.draw(groups, plots, split)
        print(f"plots in {plots}: {', '.join(path.name for path in paths)}", file=sys.stderr)
    return comparison, tables(comparison)


def _of_files(
    files: list[Path], reading: "Reading", bins: int, bootstrap: int
) -> "tuple[dict, Iterable[Table]]":
    from socrates_fast.workflows.compare.files import compare_files
    from socrates_fast.workflows.compare.tables import Table

    comparison, summaries, joined = compare_files(*files, reading=reading, bins=bins, bootstrap=bootstrap)
    readings = {
        name: inputs.announce(summary)["reading"] for name, summary in zip("ab", summaries, strict=True)
    }
    rows = []
    for name, (a, b, difference, interval) in comparison.differences.items():
        ends = "-" if interval is None else f"{interval[0]:+.4f} to {interval[1]:+.4f}"
        rows.append(
            [name if name == "accuracy" else name.upper(), f"{a:.4f}", f"{b:.4f}", f"{difference:+.4f}", ends]
        )
    paired = "by id" if joined else "in order"
    title = f"A is {files[0]} and B is {files[1]}: {comparison.n:,} rows, paired {paired}"
    table = Table(title, ["", "A", "B", "A - B", "95% interval"], rows)
    return comparison.to_dict() | {"joined": joined, "reading": readings}, [table]
