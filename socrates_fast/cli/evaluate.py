"""`socrates-fast evaluate`: calibration and risk-coverage of any model's predictions."""

import json
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

import typer

from socrates_fast.cli import source as inputs

if TYPE_CHECKING:
    from socrates_fast.metrics import Report
    from socrates_fast.runs.run import Run
    from socrates_fast.selection import Ranking

EXACT_BYTES = 512 << 20
_PROFILE_BINS = 10


def evaluate(
    source: inputs.Source,
    idk: inputs.Idk = None,
    kind: inputs.Kind = None,
    labels: inputs.Labels = None,
    temperature: inputs.Temperature = 1.0,
    split: Annotated[
        str | None, typer.Option(help="A run's split: test by default.", rich_help_panel="Input")
    ] = None,
    chunked: Annotated[
        bool | None,
        typer.Option(
            "--chunked/--exact",
            help="Read a .npy file in chunks, into a binned report. By default, above 512 MiB.",
            rich_help_panel="Input",
        ),
    ] = None,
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
    if zoom is not None and not 0 < zoom <= 1:
        raise ValueError(f"--zoom is {zoom}; it must be a confidence in (0, 1]")
    if plots is not None and plots.is_file():
        raise ValueError(f"--plots needs a folder, and {plots} is a file")
    from socrates_fast import metrics
    from socrates_fast.metrics.inputs import check_count
    from socrates_fast.metrics.report import MAX_BOOTSTRAP
    from socrates_fast.predictions import Confidences
    from socrates_fast.selection.voting import MAX_VIEWS

    # Refused here, before a large file is read.
    for flag, value, lowest, highest in (
        ("--bins", bins, 1, metrics.MAX_BINS),
        ("--bootstrap", bootstrap, 0, MAX_BOOTSTRAP),
        ("--views", views, 1, MAX_VIEWS),
    ):
        if value is not None:
            check_count(flag, value, lowest, highest)
    run = inputs.open_run(source, split, views)
    split, ece_bins = split or "test", bins or (15 if run is None else run.config.bins)
    profile = profile or views is not None or zoom is not None
    rankings: dict[str, Ranking] = {}

    if _in_chunks(source, chunked):
        if bootstrap or profile:
            raise ValueError("--bootstrap, --profile and --zoom need every row at once; add --exact")
        report = _stream(source, labels, idk, kind, ece_bins, temperature)
    elif isinstance(data := inputs.read(source, run, split, labels, idk, kind), Confidences):
        if temperature != 1 or profile:
            raise ValueError(f"--temperature and profiles need every class's output, which {source} lacks")
        report = metrics.Report.from_scores(data.confidence, data.correct, bins=ece_bins, bootstrap=bootstrap)
    else:
        settings: dict[str, Any] = {"idk": data.idk, "kind": data.kind, "temperature": temperature}
        report = metrics.evaluate(data.originals, data.labels, bins=ece_bins, bootstrap=bootstrap, **settings)
        if profile or data.values.ndim == 3:
            from socrates_fast.selection import Vote, compare_scores, vote

            voted: Vote | None
            if run is not None and views is not None:
                scores, voted = inputs.run_views(run, split, views, idk=data.idk, temperature=temperature)
            else:
                scores = metrics.scores(data.originals, **settings)
                voted = vote(data.values, **settings) if data.values.ndim == 3 else None
            classes = data.values.shape[-1] - data.idk
            rankings = compare_scores(
                scores, data.labels, classes=classes, vote=voted, bins=bins or _PROFILE_BINS, zoom_at=zoom
            )

    if plots is not None:
        _draw(report, rankings, run, plots, plot_format)
    if as_json:
        compared = {"rankings": {name: each.to_dict() for name, each in rankings.items()}} if rankings else {}
        print(json.dumps(report.to_dict() | compared, indent=2, allow_nan=False))
    else:
        print(f"{report}\n\n{_table(rankings)}" if rankings else report)
    if max_ece is not None and report.ece > max_ece:
        print(f"ECE {report.ece:.6g} is above --max-ece {max_ece:g}", file=sys.stderr)
        raise typer.Exit(1)


def _in_chunks(source: Path, chunked: bool | None) -> bool:
    is_npy = source.suffix.lower() == ".npy" and not source.is_dir()
    if chunked and not is_npy:
        raise ValueError(f"only a .npy file can be read in chunks, not {source}")
    return is_npy and source.stat().st_size > EXACT_BYTES if chunked is None else chunked


def _stream(
    source: Path,
    labels: Path | None,
    idk: bool | None,
    kind: inputs.KindName | None,
    bins: int,
    temperature: float,
) -> "Report":
    from socrates_fast.metrics import Meter
    from socrates_fast.predictions import stream_predictions

    meter = Meter(idk=bool(idk), bins=bins, kind=kind or "logits", temperature=temperature)
    for chunk in stream_predictions(source, labels=labels, idk=idk, kind=kind):
        meter.update(chunk.values, chunk.labels)
    return meter.compute()


def _draw(
    report: "Report", rankings: "dict[str, Ranking]", run: "Run | None", folder: Path, format: str
) -> None:
    from socrates_fast import plots

    paths = plots.report_plots(report, folder, format)
    if rankings:
        paths += plots.profile_plots(rankings, folder, format)
    if run is not None:
        paths.append(plots.history_plot({"run": run.history()}, folder / f"history.{format}"))
    print(f"plots in {folder}: {', '.join(path.name for path in paths)}", file=sys.stderr)


def _table(rankings: "dict[str, Ranking]") -> str:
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
            filled, (low, high) = each.zoom.right + each.zoom.wrong > 0, each.zoom_range
            lines += ["", f"Zoom into {name} in ({low:.3g}, {high:.3g}]"]
            lines += [heading("gap up to", each.zoom.edges[1:][filled])]
            lines += [f"{'accuracy (%)':<22}{percent(each.zoom.accuracy[filled])}"]
    return "\n".join(lines)
