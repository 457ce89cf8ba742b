"""What a selector does with predictions that it has been matched to: its audit, and each row's decision."""

from typing import NamedTuple

import numpy as np

from socrates_fast.predictions import Confidences, Predictions
from socrates_fast.selection import VIEW_SCORES, Audit, BaseSelector, Selector, Vote, vote
from socrates_fast.selection.outcomes import Outcomes
from socrates_fast.selection.scanning import scan_outcomes, voted_outcomes
from socrates_fast.workflows.source import Source, held_out


class DecidedRows(NamedTuple):
    """A selector's decision on each row that is not ignored, as flat arrays.

    Attributes:
        label: The class that it answers, or would have.
        truth: The true class, or None without labels. A number beyond the classes is an unseen class.
        accepted: Whether it answers.
        key: The log-odds of the score that it compared with its threshold. None for prediction sets.
    """

    label: np.ndarray
    truth: np.ndarray | None
    accepted: np.ndarray
    key: np.ndarray | None


def vote_for(selector: BaseSelector, source: Source) -> Vote | None:
    """Run a run's model on the views that `selector` decides by. Return None if there is no need to."""
    if source.run is None or not isinstance(selector, Selector) or selector.score not in VIEW_SCORES:
        return None
    return source.score_views(selector.make_views(), idk=selector.idk, temperature=selector.temperature)[1]


def audit_of(
    selector: BaseSelector,
    data: Predictions | Confidences,
    voted: Vote | None = None,
    unseen: np.ndarray | None = None,
) -> Audit:
    """Audit `selector`, on the `vote_for` a run's images if there is one.

    `unseen` marks the rows of unseen classes in a table of confidences, whose labels do not show it.
    """
    if isinstance(data, Predictions) and voted is None:
        outputs = data.values if selector.score in VIEW_SCORES else data.originals
        return selector.audit(outputs, data.known_labels, unseen=True)
    assert isinstance(selector, Selector)
    if isinstance(data, Confidences):
        assert data.confidence is not None
        return selector.audit_scores(data.confidence, data.correct, data.predicted, unseen=unseen)
    outcomes = _outcomes(selector, data, voted)
    return selector.audit_outcomes(outcomes, data.columns - data.idk, labelled=data.known_labels is not None)


def decided_rows(
    selector: BaseSelector, data: Predictions | Confidences, voted: Vote | None = None
) -> DecidedRows | None:
    """Return the decisions that `audit_of` counts, or None for a file that has no predicted class."""
    truth = data.known_labels
    if isinstance(data, Confidences):
        if data.predicted is None or data.confidence is None or not isinstance(selector, Selector):
            return None
        key = Outcomes.from_scores(data.confidence, np.ones(data.rows, bool)).key
        accepted = selector.accepts(data.confidence, data.predicted).numpy()
        return DecidedRows(data.predicted, truth, accepted, key)
    if truth is not None:
        truth = truth[truth != data.ignore_index].ravel()
    if isinstance(selector, Selector):
        outcomes = _outcomes(selector, data, voted)
        return DecidedRows(outcomes.prediction, truth, selector.decide(outcomes).accepted, outcomes.key)
    label, _, accept = zip(*(selector(piece.outputs) for piece in held_out(data, True).pieces()), strict=True)
    return DecidedRows(np.concatenate(label), truth, np.concatenate(accept), None)


def _outcomes(selector: Selector, data: Predictions, voted: Vote | None) -> Outcomes:
    if selector.score not in VIEW_SCORES:
        return scan_outcomes(held_out(data, True), None, selector.score, selector.temperature, "auto", None)
    voted = voted or vote(data.values, idk=data.idk, kind=data.kind, temperature=selector.temperature)
    return voted_outcomes(voted, selector.score, held_out(data, True))
