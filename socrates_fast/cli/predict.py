"""`socrates-fast predict`: a run's answer, or its abstention, for each image."""

import json
import sys
from pathlib import Path
from typing import Annotated

import typer

from socrates_fast.cli.display import print_csv, print_table, printable
from socrates_fast.cli.source import Json


def predict(
    run: Annotated[Path, typer.Argument(help="A run folder.")],
    images: Annotated[list[Path], typer.Argument(help="Image files, or folders of them.")],
    views: Annotated[
        int | None, typer.Option(metavar="N", min=1, help="Vote over N views of each image.")
    ] = None,
    selector: Annotated[Path | None, typer.Option(help="By default the run's selector.json.")] = None,
    as_csv: Annotated[bool, typer.Option("--csv", help="Print CSV.")] = False,
    as_json: Json = False,
) -> None:
    """Give each image's class and confidence, and whether to accept it or abstain."""
    if as_csv and as_json:
        raise ValueError("give --csv or --json, not both")
    from socrates_fast.runs.deploy import Abstainer
    from socrates_fast.runs.predict import image_files, predict_files
    from socrates_fast.runs.run import Run

    abstainer = Abstainer(Run.open(run), selector, views)
    records, unreadable = predict_files(abstainer, image_files(images))
    for error in unreadable:
        print(f"error: {printable(str(error))}", file=sys.stderr)
    if not records:
        raise typer.Exit(2)
    if as_json:
        rule = {"score": abstainer.selector.score, "threshold": abstainer.selector.threshold}
        if abstainer.selector.per_class:
            rule["per_class"] = abstainer.selector.to_dict()["per_class"]
        found = {"predictions": records, "unreadable": [str(error.path) for error in unreadable]}
        print(json.dumps({**rule, "views": abstainer.views.count, **found}, indent=2))
    elif as_csv:
        print_csv(list(records[0]), (record.values() for record in records))
    else:
        rows = (
            [f"{v:.4f}" if isinstance(v, float) else str(v) for v in record.values()] for record in records
        )
        print_table(list(records[0]), rows, left=2)
    if unreadable:
        raise typer.Exit(1)
