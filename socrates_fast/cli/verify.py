"""`socrates-fast verify`: every backend that runs here, against the float64 oracle."""

import json
import math
import warnings
from itertools import chain, repeat
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from socrates_fast.cli import source as inputs
from socrates_fast.cli.display import print_table, printable

if TYPE_CHECKING:
    from socrates_fast.verification import Finding

# How much of a file is checked by default. Triton's interpreter is slow.
LOGITS, INTERPRETED_LOGITS = 1 << 20, 1 << 10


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
        cases, brief = verification.built_in_cases(), verification.brief_cases()
        source = "the built-in hard cases"
    else:
        # The last column is checked both as idk and as a class, so --idk only helps to read the file.
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".*looks like an idk output")
            data = load_predictions(file, labels=labels, idk=idk, kind=kind)
        total, width = data.originals.shape
        many, few = (min(rows or -(-logits // width), total) for logits in (LOGITS, INTERPRETED_LOGITS))
        cases, brief = (
            verification.cases_from(data.originals, data.known_labels, data.kind, count)
            for count in (many, few)
        )
        source = f"{many:,} of the {total:,} rows of {file}"
        if few < many and any(engine.interpreted for engine in engines):
            source += f" ({few:,} in Triton's interpreter)"

    compiled, interpreted = ([x for x in engines if x.interpreted == flag] for flag in (False, True))
    work = chain(zip(cases, repeat(compiled)), zip(brief if interpreted else (), repeat(interpreted)))
    console = Console(stderr=True)
    shown = track(work, "verifying", console=console, transient=True, disable=not console.is_terminal)
    findings = verification.worst(x for case, group in shown for x in verification.check_all(case, group))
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
