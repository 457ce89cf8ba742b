"""`socrates-fast evaluate` in Python: the report of a predictions file or a run, and what goes with it."""

import itertools
import warnings
from collections.abc import Iterator
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np

from socrates_fast import metrics, selection
from socrates_fast.metrics import Array, Meter, Report
from socrates_fast.metrics.confusion import Confusion
from socrates_fast.metrics.inputs import check_count
from socrates_fast.metrics.report import MAX_BOOTSTRAP, AccuracyReport
from socrates_fast.predictions import Confidences, Predictions, Reading, Summary, stream_predictions
from socrates_fast.predictions.unlabelled import stream_unlabelled
from socrates_fast.selection import Audit, Ranking, Selector, Views, Vote
from socrates_fast.selection.tuning import tune
from socrates_fast.selection.voting import MAX_VIEWS
from socrates_fast.workflows import matching
from socrates_fast.workflows.source import Source, held_out, layout_of

MAX_GROUPS = 1000
_PROFILE_BINS = 10


@dataclass(frozen=True)
class Group:
    """The rows that share a value of the column `by`. `coverage` and `risk` are a selector's."""

    group: str
    n: int
    accuracy: float | None
    ece: float | None
    aurc: float | None
    coverage: float | None
    risk: float | None


@dataclass(frozen=True, eq=False)
class Evaluation:
    """What `evaluate` found. `report` is None only for a selector on rows without labels."""

    source: Source
    summary: Summary
    report: Report | AccuracyReport | None
    audit: Audit | None = None
    rankings: dict[str, Ranking] = field(default_factory=dict)
    groups: list[Group] | None = None
    temperature_fitted_on: str | None = None
    _run_predictions: Predictions | None = field(default=None, repr=False)
    _accepted: np.ndarray | None = field(default=None, repr=False)

    def to_dict(self) -> dict[str, Any]:
        """What `evaluate --json` prints."""
        content = {} if self.report is None else self.report.to_dict()
        if self.audit is not None:
            content |= {"n": content.get("n", self.audit.n), "audit": self.audit.to_dict()}
            for entry, audited in zip(content.get("classes") or (), self.audit.classes or (), strict=False):
                entry |= {"coverage": audited.coverage, "risk": audited.risk}
        if self.rankings:
            content["rankings"] = {name: ranking.to_dict() for name, ranking in self.rankings.items()}
        if self.groups is not None:
            content["groups"] = [*map(asdict, self.groups)]
        if self.temperature_fitted_on is not None:
            content["temperature_fitted_on"] = self.temperature_fitted_on
        return content | {"reading": self.summary.to_dict()}

    def plot(self, folder: str | Path, format: str = "png") -> list[Path]:
        """Write every plot that there is data for, and give their paths."""
        from socrates_fast import plots

        if not isinstance(self.report, Report):
            raise ValueError(f"--plots needs labels and a confidence, which {self.source.path} lacks")
        paths = plots.report_plots(self.report, folder, format)
        if self.rankings:
            paths += plots.profile_plots(self.rankings, folder, format)
        if (run := self.source.run) is not None:
            paths.append(plots.history_plot({"run": run.history()}, Path(folder) / f"history.{format}"))
            try:
                paths.append(self._sheet(self.report.temperature, Path(folder) / f"sheet.{format}"))
            except ValueError as error:
                warnings.warn(f"there is no sheet of images: {error}", stacklevel=2)
        return paths

    def _sheet(self, temperature: float, path: Path) -> Path:
        from socrates_fast.workflows.sheet import failure_sheet

        run = self.source.run
        assert run is not None
        assert self._run_predictions is not None
        accepted = self._accepted
        if accepted is None and run.selector_path.exists():
            own = _load_selector(run.selector_path, self.source)
            accepted = own.decide(matching.run_outcomes(own, self.source, self._run_predictions)).accepted
        return failure_sheet(self.source, self._run_predictions, temperature, accepted, path)


def evaluate(
    source: str | Path,
    *,
    reading: Reading | None = None,
    split: str | None = None,
    data: str | Path | None = None,
    selector: Selector | str | Path | None = None,
    by: str | None = None,
    temperature: float = 1.0,
    fit_temperature: bool = False,
    bins: int | None = None,
    bootstrap: int = 0,
    profile: bool = False,
    views: int | None = None,
    zoom: float | None = None,
    chunked: bool | None = None,
) -> Evaluation:
    """Evaluate a predictions file, or a run on its test split. Each argument is the flag of that name."""
    # Refused here, before a large file is read.
    if zoom is not None and not 0 < zoom <= 1:
        raise ValueError(f"--zoom is {zoom}; it must be a confidence in (0, 1]")
    if fit_temperature and temperature != 1:
        raise ValueError("give --temperature or --fit-temperature, not both")
    for flag, value, lowest, highest in (
        ("--bins", bins, 1, metrics.MAX_BINS),
        ("--bootstrap", bootstrap, 0, MAX_BOOTSTRAP),
        ("--views", views, 1, MAX_VIEWS),
    ):
        if value is not None:
            check_count(flag, value, lowest, highest)
    opened = Source.open(source, split, "test", views, data)
    if chunked and not opened.is_npy:
        raise ValueError(f"only a .npy file can be read in chunks, not {source}")
    reading = reading or Reading()
    loaded = None if selector is None else _load_selector(selector, opened)
    model = None
    if loaded is not None and opened.run is None:
        reading = matching.reading_for(loaded, reading)
        model = matching.known_model(loaded)
    ece_bins = bins or (15 if opened.run is None else opened.run.config.bins)
    profile = profile or views is not None or zoom is not None

    if opened.is_large_npy if chunked is None else chunked:
        if bootstrap or profile or fit_temperature or by is not None:
            raise ValueError(
                "--bootstrap, --profile, --zoom, --by and --fit-temperature need every row at once; "
                "add --exact"
            )
        if loaded is not None and reading.labels is None:
            return _audit_unlabelled_chunks(opened, reading, loaded)
        return _evaluate_chunks(opened, reading, loaded, ece_bins, temperature)
    predictions = opened.read(
        reading, keep=[] if by is None else [by], require_labels=loaded is None, model=model
    )
    evaluation = Evaluation(opened, predictions.summary, None)
    if isinstance(predictions, Confidences):
        if temperature != 1 or fit_temperature or profile:
            raise ValueError(f"--temperature and profiles need every class's output, which {source} lacks")
    else:
        if fit_temperature:
            temperature, fitted_on, predictions = _fit_temperature(opened, predictions)
            evaluation = replace(evaluation, temperature_fitted_on=fitted_on)
        if profile or (predictions.has_views and predictions.known_labels is not None):
            rankings = _rankings(opened, predictions, temperature, views, bins or _PROFILE_BINS, zoom)
            evaluation = replace(evaluation, rankings=rankings)
        if opened.run is not None:
            evaluation = replace(evaluation, _run_predictions=predictions)
    if loaded is None or _has_labels(predictions):
        evaluation = replace(evaluation, report=_report(predictions, ece_bins, temperature, bootstrap))
    if loaded is not None:
        loaded = matching.matched(loaded, predictions)
        evaluation = _with_audit(evaluation, loaded, predictions)
    if by is not None:
        evaluation = replace(evaluation, groups=_groups(predictions, by, loaded, ece_bins, temperature))
    return evaluation


def _load_selector(selector: Selector | str | Path, source: Source) -> Selector:
    loaded = selector if isinstance(selector, Selector) else Selector.load(selector)
    if source.run is not None:
        source.run.check_selector(loaded, "the selector" if isinstance(selector, Selector) else selector)
    return loaded


def _has_labels(predictions: Predictions | Confidences) -> bool:
    return (
        predictions.correct if isinstance(predictions, Confidences) else predictions.known_labels
    ) is not None


def _report(
    predictions: Predictions | Confidences, bins: int, temperature: float, bootstrap: int = 0
) -> Report | AccuracyReport:
    if isinstance(predictions, Predictions):
        settings = layout_of(predictions)
        settings.update(temperature=temperature, classes=predictions.classes)
        return metrics.evaluate(
            predictions.originals, predictions.labels, bins=bins, bootstrap=bootstrap, **settings
        )
    table = predictions
    assert table.correct is not None
    confusion = None
    if table.classes is not None and table.predicted is not None and table.known_labels is not None:
        confusion = Confusion.of(table.predicted, table.known_labels, len(table.classes), table.classes)
    if table.confidence is not None:
        return replace(
            Report.from_scores(table.confidence, table.correct, bins=bins, bootstrap=bootstrap),
            confusion=confusion,
        )
    if bootstrap:
        raise ValueError(f"--bootstrap needs a confidence, which {table.summary.file} lacks")
    return AccuracyReport(len(table.correct), float(table.correct.mean()), confusion)


def _with_audit(
    evaluation: Evaluation, selector: Selector, predictions: Predictions | Confidences
) -> Evaluation:
    if evaluation.source.run is None or isinstance(predictions, Confidences):
        return replace(evaluation, audit=matching.audit_of(selector, predictions))
    outcomes = matching.run_outcomes(selector, evaluation.source, predictions)
    audit = selector.audit_outcomes(outcomes, predictions.columns - predictions.idk)
    return replace(evaluation, audit=audit, _accepted=selector.decide(outcomes).accepted)


def _fit_temperature(source: Source, predictions: Predictions) -> tuple[float, str, Predictions]:
    """The temperature, what it was fitted on, and the predictions that are left to judge it."""
    if source.run is None:
        tuning = tune(held_out(replace(predictions, known_labels=predictions.labels)), "confidence", None)
        assert tuning.untouched is not None
        rest = predictions.at(np.flatnonzero(tuning.untouched))
        return tuning.temperature, "a fixed random quarter of the samples, which the figures leave out", rest
    if source.split == "val" or "val" not in source.run.splits:
        raise ValueError(
            "--fit-temperature fits on a run's val split, so it needs one, and another to evaluate"
        )
    val = Source(source.path, source.run, "val").read(Reading(idk=predictions.idk))
    assert isinstance(val, Predictions)
    return selection.fit_temperature(val.values, val.labels, **layout_of(val)), "the val split", predictions


def _rankings(
    source: Source,
    predictions: Predictions,
    temperature: float,
    views: int | None,
    bins: int,
    zoom: float | None,
) -> dict[str, Ranking]:
    settings: dict[str, Any] = {"idk": predictions.idk, "kind": predictions.kind, "temperature": temperature}
    voted: Vote | None
    if source.run is not None and views is not None:
        copies = Views(views, flip=source.run.config.flip)
        scores, voted = source.score_views(copies, idk=predictions.idk, temperature=temperature)
    else:
        scores = metrics.scores(predictions.originals, class_dim=predictions.class_dim, **settings)
        voted = selection.vote(predictions.values, **settings) if predictions.has_views else None
    classes = predictions.columns - predictions.idk
    return selection.compare_scores(
        scores,
        predictions.labels,
        classes=classes,
        vote=voted,
        bins=bins,
        zoom_at=zoom,
        ignore_index=predictions.ignore_index,
    )


def _groups(
    predictions: Predictions | Confidences, by: str, selector: Selector | None, bins: int, temperature: float
) -> list[Group]:
    names, place = np.unique(predictions.kept[by], return_inverse=True)
    if len(names) > MAX_GROUPS:
        raise ValueError(
            f"the column {by!r} has {len(names):,} values, and --by takes up to {MAX_GROUPS:,} groups"
        )
    groups = []
    members = np.split(np.argsort(place, kind="stable"), np.bincount(place).cumsum()[:-1])
    for name, rows in zip(names, members, strict=True):
        part = predictions.at(rows)
        if (
            isinstance(part, Predictions)
            and np.all(part.known_labels == part.ignore_index)
            and _has_labels(part)
        ):
            continue
        report = _report(part, bins, temperature) if _has_labels(part) else None
        audit = None if selector is None else matching.audit_of(selector, part)
        figures = {figure: getattr(report, figure, None) for figure in ("accuracy", "ece", "aurc")}
        figures |= {figure: getattr(audit, figure, None) for figure in ("coverage", "risk")}
        counted = report or audit
        assert counted is not None
        groups.append(Group(str(name), counted.n, **figures))
    # Month 10 comes after month 9.
    if all(group.group.isdecimal() for group in groups):
        groups.sort(key=lambda group: int(group.group))
    return groups


def _audit_unlabelled_chunks(source: Source, reading: Reading, selector: Selector) -> Evaluation:
    parts = stream_unlabelled(source.path, reading, matching.known_model(selector))
    chunks = (part for part in parts if isinstance(part, Predictions))
    last = next(chunks)
    selector = matching.matched(selector, last)
    batches = (((last := chunk).originals, None) for chunk in itertools.chain([last], chunks))
    audit = selector.audit_batches(batches)
    return Evaluation(source, last.summary, None, audit)


def _evaluate_chunks(
    source: Source, reading: Reading, selector: Selector | None, bins: int, temperature: float
) -> Evaluation:
    model = None if selector is None else matching.known_model(selector)
    chunks = stream_predictions(source.path, reading=reading, model=model)
    last = next(chunks)
    meter = Meter(bins=bins, temperature=temperature, **layout_of(last))
    selector = None if selector is None else matching.matched(selector, last)

    def metered() -> Iterator[tuple[Array, Array]]:
        nonlocal last
        for last in itertools.chain([last], chunks):  # noqa: B020
            meter.update(last.values, last.labels)
            yield last.values, last.labels

    batches = metered()
    audit = None if selector is None else selector.audit_batches(batches)
    for _ in batches:
        pass
    return Evaluation(source, last.summary, meter.compute(), audit)
