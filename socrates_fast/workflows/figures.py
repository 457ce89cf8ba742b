"""The figures of predictions that are read whole: the report, the scores compared, and the groups."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from socrates_fast import metrics
from socrates_fast.metrics import Report
from socrates_fast.metrics.confusion import Confusion
from socrates_fast.metrics.report import AccuracyReport
from socrates_fast.predictions import Confidences, Predictions
from socrates_fast.selection import (
    BaseSelector,
    Ranking,
    Views,
    Vote,
    compare_scores,
    vote,
)
from socrates_fast.workflows.auditing import audit_of
from socrates_fast.workflows.source import Source, layout_of
from socrates_fast.workflows.unseen import without_unseen

MAX_GROUPS = 1000


@dataclass(frozen=True)
class Group:
    """The figures of the rows that share a value of one column. What cannot be computed is None.

    Attributes:
        group: That value, as text.
        n: The number of rows.
        accuracy: The share that is right. This, `ece` and `aurc` leave out the rows of unseen classes.
        ece: The expected calibration error.
        aurc: The area under the risk-coverage curve, by confidence.
        coverage: The share that the selector accepts.
        risk: The error rate among those.
    """

    group: str
    n: int
    accuracy: float | None
    ece: float | None
    aurc: float | None
    coverage: float | None
    risk: float | None


def has_labels(predictions: Predictions | Confidences) -> bool:
    """Return whether any row is known to be right or wrong."""
    if isinstance(predictions, Confidences):
        return predictions.correct is not None and len(predictions.correct) > 0
    labels = predictions.known_labels
    return labels is not None and bool(np.any(labels != predictions.ignore_index))


def report_of(
    data: Predictions | Confidences, bins: int, temperature: float, bootstrap: int = 0
) -> Report | AccuracyReport:
    """Return as much of a report as labelled predictions can give."""
    settings: dict[str, Any] = {"bins": bins, "bootstrap": bootstrap}
    if isinstance(data, Predictions):
        settings |= {"temperature": temperature, "classes": data.classes, **layout_of(data)}
        return metrics.evaluate(data.originals, data.labels, **settings)
    assert data.correct is not None
    confusion = None
    if data.classes is not None and data.predicted is not None and data.known_labels is not None:
        confusion = Confusion.of(data.predicted, data.known_labels, len(data.classes), data.classes)
    if data.confidence is not None:
        return replace(Report.from_scores(data.confidence, data.correct, **settings), confusion=confusion)
    if bootstrap:
        raise ValueError(f"--bootstrap needs a confidence, which {data.summary.file} lacks")
    return AccuracyReport(len(data.correct), float(data.correct.mean()), confusion)


def rankings_of(
    data: Predictions, source: Source, temperature: float, views: int | None, bins: int, zoom: float | None
) -> dict[str, Ranking]:
    """Compare the scores, with those over views where the file has views or `views` asks for a run's."""
    settings: dict[str, Any] = {"idk": data.idk, "temperature": temperature}
    voted: Vote | None
    if source.run is not None and views is not None:
        scores, voted = source.score_views(Views(views, flip=source.run.config.flip), **settings)
    else:
        scores = metrics.scores(data.originals, kind=data.kind, class_dim=data.class_dim, **settings)
        voted = vote(data.values, kind=data.kind, **settings) if data.has_views else None
    classes = data.columns - data.idk
    return compare_scores(
        scores,
        data.labels,
        classes=classes,
        vote=voted,
        bins=bins,
        zoom_at=zoom,
        ignore_index=data.ignore_index,
    )


def groups_of(
    data: Predictions | Confidences,
    by: str,
    selector: BaseSelector | None,
    bins: int,
    temperature: float,
    unseen: np.ndarray | None,
) -> list[Group]:
    """Return the figures for each value of the column `by`. A group of ignored rows alone is left out."""
    names, place = np.unique(data.kept[by], return_inverse=True)
    if len(names) > MAX_GROUPS:
        raise ValueError(
            f"the column {by!r} has {len(names):,} values, and --by takes up to {MAX_GROUPS:,} groups"
        )
    groups = []
    labelled = has_labels(data)
    members = np.split(np.argsort(place, kind="stable"), np.bincount(place).cumsum()[:-1])
    for name, rows in zip(names, members, strict=True):
        part = data.at(rows)
        if labelled and not has_labels(part):
            continue
        known = without_unseen(part, None if unseen is None else unseen[rows])
        report = report_of(known, bins, temperature) if has_labels(known) else None
        audit = None if selector is None else audit_of(selector, part)
        figures = {figure: getattr(report, figure, None) for figure in ("accuracy", "ece", "aurc")}
        figures |= {figure: getattr(audit, figure, None) for figure in ("coverage", "risk")}
        counted = audit or report
        assert counted is not None
        groups.append(Group(str(name), counted.n, **figures))
    # Month 10 comes after month 9.
    if all(group.group.isdecimal() for group in groups):
        groups.sort(key=lambda group: int(group.group))
    return groups
