"""`socrates-fast verify`: every backend that runs here, against the float64 oracle."""

import json
import math
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from socrates_fast.cli import source as inputs
from socrates_fast.cli.display import print_table, printable

if TYPE_CHECKING:
    from socrates_fast.verification import Finding

DEFAULT_LOGITS = 1 << 20
INTERPRETED_ROWS = 64  # Triton's interpreter takes tens of milliseconds for each wide row.


def verify(
    file: Annotated[
        Path | None, typer.Argument(metavar="[FILE]", help="Your own predictions. By default, hard cases.")
    ] = None,
    idk: inputs.Idk = None,
    kind: inputs.Kind = None,
    labels: inputs.Labels = None,
    rows: Annotated[
        int | None,
        typer.Option(metavar="N", help="Check N evenly spaced rows of FILE. By default, a million logits."),
    ] = None,
    as_json: inputs.Json = False,
) -> None:
    """Check every kernel against the float64 oracle. Exit with status 1 if one misses its tolerance."""
    if file is None and any(flag is not None for flag in (idk, kind, labels, rows)):
        raise ValueError("--idk, --kind, --labels and --rows describe a FILE, and none was given")
    if rows is not None and rows < 1:
        raise ValueError(f"--rows is {rows}; it must be at least 1")
    from rich.console import Console
    from rich.progress import track

    from socrates_fast import verification
    from socrates_fast.predictions import load_predictions

    engines, skipped = verification.find_engines()
    if file is None:
        cases, source = verification.built_in_cases(), "the built-in hard cases"
    else:
        # The last column is checked both as idk and as a class, so there is no need to ask which it is.
        data = load_predictions(file, labels=labels, idk=idk, kind=None if kind is None else kind.value)
        (total, width), slow = data.originals.shape, any(engine.interpreted for engine in engines)
        default = min(max(DEFAULT_LOGITS // width, 1), INTERPRETED_ROWS if slow else total)
        rows = min(rows or default, total)
        cases = verification.cases_from(data.originals, data.known_labels, data.kind, rows)
        source = f"{rows:,} of the {total:,} rows of {file}"

    console = Console(stderr=True)
    shown = track(cases, "verifying", console=console, transient=True, disable=not console.is_terminal)
    findings = verification.worst(x for case in shown for x in verification.check_all(case, engines))
    misses = sum(not finding.passed for finding in findings)
    if as_json:
        checks = [_as_dict(finding) for finding in findings]
        content = {"passed": not misses, "input": source, "skipped": skipped, "checks": checks}
        print(json.dumps(content, indent=2, allow_nan=False))
    else:
        _print(findings)
        print()
        for backend, obstacle in skipped.items():
            print(f"Skipped {backend}: {obstacle}.")
        verdict = (
            f"{misses} of {len(findings)} checks FAILED" if misses else f"All {len(findings)} checks passed"
        )
        print(f"{verdict}, on {printable(source)}.")
    if misses:
        raise typer.Exit(1)


def _as_dict(finding: "Finding") -> dict[str, Any]:
    error = finding.error if math.isfinite(finding.error) else None
    return finding._asdict() | {"error": error, "passed": finding.passed}


def _print(findings: "list[Finding]") -> None:
    """A line for each backend and check, with the error nearest to its tolerance; or one for each miss."""
    groups: dict[tuple[str, str], list[Finding]] = {}
    for finding in findings:
        groups.setdefault((finding.backend, finding.check), []).append(finding)
    lines = []
    for group in groups.values():
        nearest = max(group, key=lambda each: each.error / each.tolerance if each.tolerance else 0)
        for each in [finding for finding in group if not finding.passed] or [nearest]:
            figures = f"{each.error:.1e}", f"{each.tolerance:.0e}", "ok" if each.passed else "FAILED"
            lines.append([each.backend, each.check, each.quantity, each.dtype, each.rows, *figures])
    header = ["backend", "check", "quantity", "dtype", "rows", "worst error", "tolerance", "result"]
    print_table(header, lines, left=5)
