"""`socrates-fast suspects`: the training samples whose labels may be wrong."""

from pathlib import Path
from typing import Annotated

from socrates_fast.cli.display import note, print_csv, print_json, print_table
from socrates_fast.cli.flags import Csv, RunFolder, flag
from socrates_fast.cli.source import Json


def suspects(
    run: RunFolder,
    top: Annotated[int, flag("How many to list.", "N", min=1)] = 50,
    sheet: Annotated[Path | None, flag("Draw them here; by default RUN/suspects.png.", "FILE")] = None,
    as_csv: Csv = False,
    as_json: Json = False,
) -> None:
    """List and draw the training samples whose labels may be wrong.

    Example: socrates-fast suspects run --top 20
    """
    if as_csv and as_json:
        raise ValueError("give --csv or --json, not both")
    from socrates_fast.runs import suspects as suspecting
    from socrates_fast.runs.run import Run

    opened = Run.open(run)
    sheet = sheet or run / "suspects.png"
    found = suspecting.suspects(opened, top, sheet=sheet)
    header = suspecting.Suspect._fields
    if as_json:
        print_json({"suspects": [each._asdict() for each in found], "sheet": str(sheet)})
    elif as_csv:
        print_csv(header, found)
    else:
        print_table(header, ([sample, label, f"{target:.4f}"] for sample, label, target in found), left=2)
    if opened.config.label_noise:
        names = opened.split("train").names
        flipped = {names[each["row"]] for each in opened.flipped()}
        hits = sum(each.sample in flipped for each in found)
        note(f"{hits} of these {len(found)} are among the {len(flipped)} flipped labels")
    note(f"the first {min(len(found), suspecting.MAX_DRAWN)} are drawn in {sheet}")
