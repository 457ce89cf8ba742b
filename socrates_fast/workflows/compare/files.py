"""Two predictions files on the same samples, compared row by row."""

from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from socrates_fast.metrics.comparison import Comparison, ScoredRows, check_settings, compare_rows
from socrates_fast.metrics.scan import Scanner
from socrates_fast.predictions import Confidences, Predictions, Reading, Summary, read_predictions
from socrates_fast.predictions.cells import folded
from socrates_fast.predictions.ids import match_ids


class FileComparison(NamedTuple):
    """`joined` says that rows were paired by id, and not by their order."""

    comparison: Comparison
    summaries: tuple[Summary, Summary]
    joined: bool


def compare_files(
    a: str | Path,
    b: str | Path,
    *,
    reading: Reading | None = None,
    bins: int = 15,
    bootstrap: int = 1000,
    seed: int = 0,
) -> FileComparison:
    """`compare_predictions` on two files. `reading` holds for both, and their classes may be in any order."""
    check_settings(bins, bootstrap)
    first, second = (_read(path, reading) for path in (a, b))
    joined = first.ids is not None and second.ids is not None
    if first.ids is not None and second.ids is not None:
        try:
            order = match_ids(first.ids, second.ids, str(b))
            if first.rows < second.rows:
                match_ids(second.ids, first.ids, str(a))
        except ValueError as error:
            raise ValueError(f"{a} and {b} do not pair up: {error}") from error
        second = second.at(order)
    elif first.rows != second.rows:
        raise ValueError(
            f"{a} has {first.rows:,} rows and {b} has {second.rows:,}; they must hold the same samples"
        )
    _check_same_labels(first, second)
    comparison = compare_rows(_scored(first), _scored(second), bins=bins, bootstrap=bootstrap, seed=seed)
    return FileComparison(comparison, (first.summary, second.summary), joined)


def _read(path: str | Path, reading: Reading | None) -> Predictions | Confidences:
    data = read_predictions(path, reading=reading)
    if isinstance(data, Confidences):
        return data
    if data.known_labels is None:
        raise ValueError(f"{path} has no labels; give them with --labels FILE")
    data = replace(data, values=data.originals)
    # As in a table of confidences, which the other file may be.
    if data.labels.ndim == 1 and data.ignore_index is not None:
        return data.at(data.labels != data.ignore_index)
    return data


def _check_same_labels(first: Predictions | Confidences, second: Predictions | Confidences) -> None:
    """By name where both files have the same names. Otherwise each class of one must be one of the other."""
    ours = first.known_labels
    theirs = second.known_labels
    if ours is None or theirs is None:
        return
    files = f"{first.summary.file} and {second.summary.file}"
    if ours.shape != theirs.shape:
        raise ValueError(f"{files} have labels of shape {ours.shape} and {theirs.shape}")
    classes, first_rows, codes = np.unique(ours.ravel(), return_index=True, return_inverse=True)
    partners = theirs.ravel()[first_rows]
    our_names = _names(first, classes)
    their_names = _names(second, partners)
    renamed = set(our_names) != set(their_names) and len(set(their_names)) == len(our_names)
    wrong = partners[codes] != theirs.ravel()
    if not renamed:
        wrong |= np.not_equal(our_names, their_names)[codes]
    if wrong.any():
        row = np.unravel_index(wrong.argmax(), ours.shape)[0]
        where = f"row {row}" if first.ids is None else f"id {first.ids[row]!r}"
        raise ValueError(
            f"{files} have different labels, as at {where}; they must hold the same samples, in the same "
            "order or with a column that --id names"
        )


def _names(data: Predictions | Confidences, labels: np.ndarray) -> list[str]:
    classes = dict(enumerate(data.classes or ()))
    return [folded(classes.get(label, str(label))) for label in labels.tolist()]


def _scored(data: Predictions | Confidences) -> ScoredRows:
    if isinstance(data, Confidences):
        assert data.correct is not None
        return ScoredRows.from_scores(data.confidence, data.correct)
    scanner = Scanner(data.idk, data.kind, 1.0, "auto", data.class_dim, data.ignore_index)
    try:
        return ScoredRows.from_outputs(data.values, data.labels, scanner)
    except ValueError as error:
        raise ValueError(f"{data.summary.file}: {error}") from error
