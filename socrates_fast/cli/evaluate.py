"""`socrates-fast evaluate`: calibration and risk-coverage of any model's predictions."""

import json
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

import typer

from socrates_fast.cli import source as inputs
from socrates_fast.cli.display import print_table

if TYPE_CHECKING:
    from socrates_fast.predictions import Reading
    from socrates_fast.selection import Ranking
    from socrates_fast.workflows.evaluation import Evaluation, Group

_GROUP_FIGURES = {
    "n": ("Rows", ","),
    "accuracy": ("Accuracy", ".2%"),
    "ece": ("ECE", ".2%"),
    "aurc": ("AURC", ".5f"),
    "coverage": ("Coverage", ".2%"),
    "risk": ("Risk", ".2%"),
}


@inputs.with_input_flags
def evaluate(
    source: inputs.Source,
    reading: "Reading",
    temperature: inputs.Temperature = 1.0,
    split: Annotated[
        str | None, typer.Option(help="A run's split: test by default.", rich_help_panel="Input")
    ] = None,
    data: Annotated[
        Path | None,
        typer.Option(
            metavar="FOLDER|FILE.npz", help="Run a run's model on these images.", rich_help_panel="Input"
        ),
    ] = None,
    chunked: Annotated[
        bool | None,
        typer.Option(
            "--chunked/--exact",
            help="Read a .npy file in chunks, into a binned report. By default, above 512 MiB.",
            rich_help_panel="Input",
        ),
    ] = None,
    selector: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="Audit this selector. A violation exits with status 1."),
    ] = None,
    by: Annotated[
        str | None, typer.Option(metavar="COLUMN", help="Add a row for each value of a column.")
    ] = None,
    fit_temperature: Annotated[
        bool,
        typer.Option(
            "--fit-temperature", help="Fit it on a run's val split, or on a quarter of a file's rows."
        ),
    ] = False,
    bins: Annotated[int | None, typer.Option(help="Bins: 15 or the run's, and 10 for profiles.")] = None,
    bootstrap: Annotated[int, typer.Option(metavar="N", help="Give intervals from N resamples.")] = 0,
    profile: Annotated[
        bool, typer.Option("--profile", help="Compare the scores by accuracy profile.")
    ] = False,
    views: Annotated[
        int | None, typer.Option(metavar="N", help="Also score N views of a run's images.")
    ] = None,
    zoom: Annotated[float | None, typer.Option(help="Zoom into the bin that holds this confidence.")] = None,
    plots: Annotated[Path | None, typer.Option(metavar="DIR", help="Write plots to this folder.")] = None,
    plot_format: Annotated[Literal["png", "pdf", "svg"], typer.Option(help="The plots' format.")] = "png",
    max_ece: Annotated[float | None, typer.Option(help="Exit with status 1 if ECE is above this.")] = None,
    as_json: inputs.Json = False,
) -> None:
    """Report accuracy, calibration and risk-coverage of a predictions file or a run."""
    if max_ece is not None and not 0 <= max_ece <= 1:
        raise ValueError(f"--max-ece is {max_ece}; it must be a fraction in [0, 1], such as 0.05 for 5%")
    if plots is not None and plots.is_file():
        raise ValueError(f"--plots needs a folder, and {plots} is a file")
    from socrates_fast.workflows import evaluation

    found = evaluation.evaluate(
        source,
        reading=reading,
        split=split,
        data=data,
        selector=selector,
        by=by,
        temperature=temperature,
        fit_temperature=fit_temperature,
        bins=bins,
        bootstrap=bootstrap,
        profile=profile,
        views=views,
        zoom=zoom,
        chunked=chunked,
    )
    ece = getattr(found.report, "ece", None)
    if max_ece is not None and ece is None:
        raise ValueError(f"--max-ece needs labels and a confidence, which {source} lacks")
    paths = [] if plots is None else found.plot(plots, plot_format)

    inputs.announce(found.summary)
    if paths:
        print(f"plots in {plots}: {', '.join(path.name for path in paths)}", file=sys.stderr)
    if as_json:
        print(json.dumps(found.to_dict(), indent=2, allow_nan=False))
    else:
        _show(found, by)
    failures = [found.audit.verdict] if found.audit is not None and found.audit.violated else []
    if max_ece is not None and ece is not None and ece > max_ece:
        failures.append(f"ECE {ece:.6g} is above --max-ece {max_ece:g}")
    if failures:
        print(*failures, sep="\n", file=sys.stderr)
        raise typer.Exit(1)


def _show(found: "Evaluation", by: str | None) -> None:
    print(found.report or "There are no labels, so only the coverage is checked.")
    if found.temperature_fitted_on is not None:
        print(f"The temperature was fitted on {found.temperature_fitted_on}.")
    if found.rankings:
        print(f"\n{_rankings_table(found.rankings)}")
    if by is not None and found.groups is not None:
        print()
        _print_groups(by, found.groups)
    if found.audit is not None:
        print(f"\n{found.audit}")


def _print_groups(by: str, groups: "list[Group]") -> None:
    shown = {
        name: look
        for name, look in _GROUP_FIGURES.items()
        if any(getattr(each, name) is not None for each in groups)
    }

    def cells(group: "Group") -> list[str]:
        figures = ((getattr(group, name), style) for name, (_, style) in shown.items())
        return [
            group.group or "(empty)",
            *("-" if value is None else format(value, style) for value, style in figures),
        ]

    print_table([by, *(title for title, _ in shown.values())], map(cells, groups))


def _rankings_table(rankings: "dict[str, Ranking]") -> str:
    def percent(values: Any) -> str:
        return "".join(f"{'-' if value != value else f'{100 * value:.1f}':>7}" for value in values)

    def heading(title: str, edges: Any) -> str:
        return f"{title:<22}" + "".join(f"{edge:>7.3g}" for edge in edges)

    lines = [f"{'score':<22}{'accuracy':>9}{'AURC':>10}{'AUGRC':>10}{'entropy':>9}"]
    for name, each in rankings.items():
        figures = f"{each.accuracy:>9.2%}{each.curve.aurc:>10.5f}{each.curve.augrc:>10.5f}"
        lines.append(f"{name:<22}{figures}{each.profile.entropy:>9.4f}")
    lines += ["", "Accuracy profile (%)", heading("score up to", rankings["confidence"].profile.edges[1:])]
    lines += [f"{name:<22}{percent(each.profile.accuracy)}" for name, each in rankings.items()]
    for name, each in rankings.items():
        if each.zoom is not None and each.zoom_range is not None:
            filled = each.zoom.right + each.zoom.wrong > 0
            low, high = each.zoom_range
            lines += ["", f"Zoom into {name} in ({low:.3g}, {high:.3g}]"]
            lines += [heading("gap up to", each.zoom.edges[1:][filled])]
            lines += [f"{'accuracy (%)':<22}{percent(each.zoom.accuracy[filled])}"]
    return "\n".join(lines)
