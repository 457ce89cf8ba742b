"""`socrates-fast evaluate` in Python: the report of a predictions file or a run, and what goes with it."""

import warnings
from collections.abc import Iterator
from dataclasses import asdict, dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from socrates_fast import selection
from socrates_fast.metrics import MAX_BINS, Array, Meter, Report
from socrates_fast.metrics.inputs import check_count
from socrates_fast.metrics.report import MAX_BOOTSTRAP, AccuracyReport
from socrates_fast.predictions import (
    Confidences,
    Predictions,
    Reading,
    Summary,
    stream_predictions,
    stream_unlabelled,
)
from socrates_fast.selection import Audit, BaseSelector, Ranking, Vote
from socrates_fast.selection.tuning import tune
from socrates_fast.selection.voting import MAX_VIEWS
from socrates_fast.workflows import figures, matching
from socrates_fast.workflows.auditing import DecidedRows, audit_of, decided_rows, vote_for
from socrates_fast.workflows.figures import Group
from socrates_fast.workflows.source import Chunks, Source, held_out, layout_of
from socrates_fast.workflows.unseen import ignoring_unseen, unseen_in_table, without_unseen

if TYPE_CHECKING:
    from socrates_fast.plots import Section

_PROFILE_BINS = 10


@dataclass(frozen=True, eq=False)
class Evaluation:
    """What `evaluate` found. What was not asked for is None or empty.

    Attributes:
        source: The file's or the run's `path`, and for a run also `run`, `split` and `data`.
        summary: What was read.
        report: The model's figures, with no threshold, on the classes that it knows. None without labels.
        audit: The selector's figures on these rows.
        rankings: Each score's curve and accuracy profile.
        groups: The figures for each value of the column `by`.
        temperature_fitted_on: The rows that a fitted temperature came from, in words.
        selector: The selector, with its classes in the order of the predictions.
        by: The column that made the groups.
        unseen_classes: The labels that are no class of the model.
    """

    source: Source
    summary: Summary
    report: Report | AccuracyReport | None
    audit: Audit | None = None
    rankings: dict[str, Ranking] = field(default_factory=dict)
    groups: list[Group] | None = None
    temperature_fitted_on: str | None = None
    selector: BaseSelector | None = None
    by: str | None = None
    unseen_classes: list[str] = field(default_factory=list)
    _data: Predictions | Confidences | None = field(default=None, repr=False)
    _vote: Vote | None = field(default=None, repr=False)

    @property
    def classes(self) -> list[str] | None:
        """The names of the model's classes, where the selector or the predictions have them."""
        return getattr(self.selector, "classes", None) or getattr(self._data, "classes", None)

    @cached_property
    def decided(self) -> DecidedRows | None:
        """The selector's decision on each row. None without one, and for a file that was read in chunks."""
        if self.selector is None or self._data is None:
            return None
        return decided_rows(self.selector, self._data, self._vote)

    def to_dict(self) -> dict[str, Any]:
        """Return what `evaluate --json` prints."""
        content = {} if self.report is None else self.report.to_dict()
        if self.audit is not None and self.selector is not None:
            content |= {"n": content.get("n", self.audit.n), "audit": self.audit.to_dict()}
            content |= {"promise": self.selector.promise, "verdict": self.audit.verdict}
            content["unseen_classes"] = self.unseen_classes
            shown = ("coverage", "risk", "miss") if self.audit.by_true_class else ("coverage", "risk")
            for entry, audited in zip(content.get("classes") or (), self.audit.classes or (), strict=False):
                entry |= {name: getattr(audited, name) for name in shown}
        if self.rankings:
            content["rankings"] = {name: ranking.to_dict() for name, ranking in self.rankings.items()}
        if self.groups is not None:
            content["groups"] = [*map(asdict, self.groups)]
        if self.temperature_fitted_on is not None:
            content["temperature_fitted_on"] = self.temperature_fitted_on
        return content | {"reading": self.summary.to_dict()}

    def plot(self, folder: str | Path, format: str = "png") -> list[Path]:
        """Write every plot that there is data for.

        Args:
            folder: Where to write them.
            format: "png", "pdf" or "svg".

        Returns:
            The files.

        Raises:
            ValueError: If the predictions have no labels or no confidence.
        """
        from socrates_fast import plots

        if not isinstance(self.report, Report):
            raise ValueError(f"--plots needs labels and a confidence, which {self.summary.file} lacks")
        paths = plots.report_plots(self.report, folder, format)
        if self.rankings:
            paths += plots.profile_plots(self.rankings, folder, format)
        if (run := self.source.run) is not None:
            paths.append(plots.history_plot({"run": run.history()}, Path(folder) / f"history.{format}"))
        if sections := self.sheet_sections():
            paths.append(plots.sheet_plot(sections, Path(folder) / f"sheet.{format}"))
        return paths

    def write_html(self, path: str | Path) -> Path:
        """Write the evaluation as one page that opens with no network.

        Args:
            path: The file, which is written whole or not at all.

        Returns:
            That file.
        """
        from socrates_fast.workflows.page import write_page

        return write_page(self, path)

    def sheet_sections(self) -> "list[Section]":
        """Return a run's most confident errors and its abstentions, as images with captions.

        The abstentions are those of the audited selector, or else of the run's own. A file has no images,
        and a run whose images are gone gives a warning and none.
        """
        from socrates_fast.workflows.sheet import sheet_sections

        run = self.source.run
        if run is None or not isinstance(self._data, Predictions):
            return []
        try:
            decided = self.decided
            if decided is None and run.selector_path.exists():
                own = matching.opened(run.selector_path, run)
                decided = decided_rows(own, self._data, vote_for(own, self.source))
            temperature = getattr(self.report, "temperature", 1.0)
            return sheet_sections(self.source.images.split, run.classes, self._data, temperature, decided)
        except ValueError as error:
            warnings.warn(f"there is no sheet of images: {error}", stacklevel=2)
            return []


def evaluate(
    source: str | Path,
    *,
    reading: Reading | None = None,
    split: str | None = None,
    data: str | Path | None = None,
    selector: BaseSelector | str | Path | None = None,
    by: str | None = None,
    temperature: float = 1.0,
    fit_temperature: bool = False,
    bins: int | None = None,
    bootstrap: int = 0,
    profile: bool = False,
    views: int | None = None,
    zoom: float | None = None,
    chunked: bool | None = None,
    unseen: bool = False,
) -> Evaluation:
    """Measure the accuracy, calibration and risk-coverage of a predictions file or a run.

    Args:
        source: A predictions file, or the folder of a finished run.
        reading: The roles of a file's columns, where their names do not settle them.
        split: The run's split: "test" by default.
        data: A folder or an .npz of new images for the run's model. Classes are matched by name.
        selector: A selector to audit, or its file. Labels are then optional, and a label or a folder whose
            name is no class is an unseen class.
        by: A column. Each of its values, up to 1,000, gets its own figures.
        temperature: What the logits are divided by. A selector keeps its own.
        fit_temperature: Fit it on a run's val split, or on a fixed random quarter of a file's samples, which
            the figures then leave out.
        bins: Calibration bins: 15 or the run's by default, and 10 for profiles.
        bootstrap: The number of resamples for 95% intervals.
        profile: Compare the scores by accuracy profile and AURC.
        views: Run the run's model on this many views of each image, and compare the view scores too. They
            are mirrored only if its training was.
        zoom: Profile the gap within the bin that holds this confidence. By default that is the bin below the
            top with the most errors.
        chunked: Read a .npy file in chunks, into a binned report. By default, above 512 MiB.
        unseen: In an audit, also take label numbers beyond the classes for unseen classes, and likewise the
            folders of `data` where none is a class.

    Returns:
        The figures, which can also be drawn.

    Raises:
        ValueError: If the input cannot be read, lacks what an option needs, or does not fit the selector.

    Example:
        >>> import tempfile
        >>> path = Path(tempfile.mkdtemp()) / "table.csv"
        >>> _ = path.write_text("label,prob_cat,prob_dog\\ncat,0.9,0.1\\ndog,0.6,0.4\\n")
        >>> evaluate(path).report.accuracy
        0.5
    """
    # Refused here, before a large file is read.
    if zoom is not None and not 0 < zoom <= 1:
        raise ValueError(f"--zoom is {zoom}; it must be a confidence in (0, 1]")
    if fit_temperature and temperature != 1:
        raise ValueError("give --temperature or --fit-temperature, not both")
    check_count("--bins", 1 if bins is None else bins, 1, MAX_BINS)
    check_count("--bootstrap", bootstrap, 0, MAX_BOOTSTRAP)
    check_count("--views", 1 if views is None else views, 1, MAX_VIEWS)
    if unseen and selector is None:
        raise ValueError("--unseen is for an audit; add --selector FILE")
    opened = Source.open(source, split, "test", views, data, unseen)
    if chunked and not opened.is_npy:
        raise ValueError(f"only a .npy file can be read in chunks, not {source}")
    reading = reading or Reading()
    selector = None if selector is None else matching.opened(selector, opened.run)
    model = None
    if selector is not None and opened.run is None:
        reading = matching.reading_for(selector, reading)
        model = matching.known_model(selector, "all" if unseen else "names")
    ece_bins = bins or (15 if opened.run is None else opened.run.config.bins)
    profile = profile or views is not None or zoom is not None

    if opened.is_large_npy if chunked is None else chunked:
        if bootstrap or profile or fit_temperature or by is not None:
            raise ValueError(
                "--bootstrap, --profile, --zoom, --by and --fit-temperature need every row at once; "
                "add --exact"
            )
        if model is not None and reading.labels is None:
            chunks = Chunks(stream_unlabelled(opened.path, reading, model))
        else:
            chunks = Chunks(stream_predictions(opened.path, reading=reading, model=model))
        return _evaluate_chunks(opened, chunks, selector, ece_bins, temperature)

    rows = opened.read(reading, keep=[] if by is None else [by], require_labels=selector is None, model=model)
    fitted_on = None
    unseen_rows = None
    if isinstance(rows, Predictions):
        unseen_classes = rows.unseen
        if fit_temperature:
            temperature, fitted_on, rows = _fit_temperature(opened, rows)
    elif temperature != 1 or fit_temperature or profile:
        raise ValueError(f"--temperature and profiles need every class's output, which {source} lacks")
    else:
        own = None if selector is None else matching.bare_names(selector.classes)
        unseen_classes, unseen_rows = unseen_in_table(rows, own)

    found = Evaluation(opened, rows.summary, None, by=by, unseen_classes=unseen_classes, _data=rows)
    known = without_unseen(rows, unseen_rows)
    if selector is None or figures.has_labels(known):
        found = replace(found, report=figures.report_of(known, ece_bins, temperature, bootstrap))
    if isinstance(known, Predictions) and (profile or (known.has_views and found.report is not None)):
        rankings = figures.rankings_of(known, opened, temperature, views, bins or _PROFILE_BINS, zoom)
        found = replace(found, rankings=rankings)
    if selector is not None:
        selector = matching.matched(selector, rows)
        voted = vote_for(selector, opened)
        found = replace(
            found, selector=selector, audit=audit_of(selector, rows, voted, unseen_rows), _vote=voted
        )
    groups = None if by is None else figures.groups_of(rows, by, selector, ece_bins, temperature, unseen_rows)
    return replace(found, groups=groups, temperature_fitted_on=fitted_on)


def _fit_temperature(source: Source, data: Predictions) -> tuple[float, str, Predictions]:
    """Return the temperature, what it was fitted on, and the predictions that are left to judge it."""
    if source.run is None:
        known = ignoring_unseen(data) if data.unseen else replace(data, known_labels=data.labels)
        tuning = tune(held_out(known), "confidence", None)
        assert tuning.untouched is not None
        rest = data.at(np.flatnonzero(tuning.untouched))
        return tuning.temperature, "a fixed random quarter of the samples, which the figures leave out", rest
    if source.split == "val" or "val" not in source.run.splits:
        raise ValueError(
            "--fit-temperature fits on a run's val split, so it needs one, and another to evaluate"
        )
    val = Source(source.path, source.run, "val").read(Reading(idk=data.idk))
    assert isinstance(val, Predictions)
    return selection.fit_temperature(val.values, val.labels, **layout_of(val)), "the val split", data


def _evaluate_chunks(
    source: Source, chunks: Chunks, selector: BaseSelector | None, bins: int, temperature: float
) -> Evaluation:
    """Fill a meter and audit the selector in one pass over the file."""
    labelled = chunks.latest.known_labels is not None
    # A later chunk may bring an unseen class, so the meter is ready to ignore rows from the start.
    layout = layout_of(ignoring_unseen(chunks.latest) if labelled else chunks.latest)
    meter = Meter(bins=bins, temperature=temperature, **layout)

    def metered() -> Iterator[tuple[Array, Array | None]]:
        for chunk in chunks:
            if labelled:
                meter.update(chunk.values, (ignoring_unseen(chunk) if chunk.unseen else chunk).labels)
            yield chunk.originals, chunk.known_labels

    selector = None if selector is None else matching.matched(selector, chunks.latest)
    audit = None if selector is None else selector.audit_batches(metered(), unseen=True)
    # With no selector, nothing has read the chunks yet.
    for _ in metered():
        pass
    all_unseen = audit is not None and audit.unseen is not None and audit.unseen.n == audit.n
    report = meter.compute() if labelled and not all_unseen else None
    last = chunks.latest
    return Evaluation(source, last.summary, report, audit, selector=selector, unseen_classes=last.unseen)
