"""`socrates-fast predict`: a run's answer, or its abstention, for each image."""

from pathlib import Path
from typing import Annotated

import typer

from socrates_fast.cli.display import note, print_csv, print_json, print_table
from socrates_fast.cli.flags import Csv, RunFolder, RunSelector, flag
from socrates_fast.cli.source import Json
from socrates_fast.workflows.safe_text import joined


def predict(
    run: RunFolder,
    images: Annotated[list[Path], typer.Argument(help="Image files, or folders of them.")],
    views: Annotated[int | None, flag("Vote over N views of each image.", "N", min=1)] = None,
    selector: RunSelector = None,
    as_csv: Csv = False,
    as_json: Json = False,
) -> None:
    """Give each image's class and confidence, and whether to answer.

    Example: socrates-fast predict run new-photos/ --csv
    """
    if as_csv and as_json:
        raise ValueError("give --csv or --json, not both")
    from socrates_fast.runs.deploy import Abstainer
    from socrates_fast.runs.predict import image_files, predict_files
    from socrates_fast.runs.run import Run

    abstainer = Abstainer(Run.open(run), selector, views)
    records, unreadable = predict_files(abstainer, image_files(images))
    for error in unreadable:
        note(f"error: {error}")
    if not records:
        raise typer.Exit(2)
    if as_json:
        rule = {"score": abstainer.selector.score, "threshold": abstainer.selector.threshold}
        if abstainer.selector.per_class:
            rule["per_class"] = abstainer.selector.to_dict()["per_class"]
        found = {"predictions": records, "unreadable": [str(error.path) for error in unreadable]}
        print_json({**rule, "views": abstainer.views.count, **found})
    else:
        rows = [[joined(v) if isinstance(v, list) else v for v in record.values()] for record in records]
        if as_csv:
            print_csv(list(records[0]), rows)
        else:
            cells = ([f"{v:.4f}" if isinstance(v, float) else str(v) for v in row] for row in rows)
            print_table(list(records[0]), cells, left=2)
    if unreadable:
        raise typer.Exit(1)
