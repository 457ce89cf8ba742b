"""What a selector does with predictions that it has been matched to: its audit, and each row's decision."""

from typing import NamedTuple

import numpy as np

from socrates_fast.predictions import Confidences, Predictions
from socrates_fast.selection import VIEW_SCORES, Audit, Selector, Vote, vote
from socrates_fast.selection.outcomes import Outcomes
from socrates_fast.selection.scanning import scan_outcomes, voted_outcomes
from socrates_fast.workflows.source import Source, held_out


class DecidedRows(NamedTuple):
    """A selector's decision on each row that is not ignored, as flat arrays.

    Attributes:
        label: The class that it answers, or would have.
        truth: The true class, or None without labels.
        accepted: Whether it answers.
        key: The log-odds of the score that it compared with its threshold.
    """

    label: np.ndarray
    truth: np.ndarray | None
    accepted: np.ndarray
    key: np.ndarray | None


def vote_for(selector: Selector, source: Source) -> Vote | None:
    """Run a run's model on the views that `selector` decides by. Return None if there is no need to."""
    if source.run is None or selector.score not in VIEW_SCORES:
        return None
    return source.score_views(selector.make_views(), idk=selector.idk, temperature=selector.temperature)[1]


def audit_of(selector: Selector, data: Predictions | Confidences, voted: Vote | None = None) -> Audit:
    """Audit `selector` on the predictions, or on the `vote_for` a run's images."""
    if isinstance(data, Confidences):
        assert data.confidence is not None
        return selector.audit_scores(data.confidence, data.correct, data.predicted)
    if voted is not None:
        outcomes = voted_outcomes(voted, selector.score, held_out(data))
        return selector.audit_outcomes(outcomes, data.columns - data.idk)
    return selector.audit(data.values if selector.score in VIEW_SCORES else data.originals, data.known_labels)


def decided_rows(
    selector: Selector, data: Predictions | Confidences, voted: Vote | None = None
) -> DecidedRows | None:
    """Return the decisions that `audit_of` counts, or None for a file that has no predicted class."""
    truth = data.known_labels
    if isinstance(data, Confidences):
        if data.predicted is None or data.confidence is None:
            return None
        key = Outcomes.from_scores(data.confidence, np.ones(data.rows, bool)).key
        return DecidedRows(
            data.predicted, truth, selector.accepts(data.confidence, data.predicted).numpy(), key
        )
    if truth is not None:
        truth = truth[truth != data.ignore_index].ravel()
    if selector.score in VIEW_SCORES:
        voted = voted or vote(data.values, idk=data.idk, kind=data.kind, temperature=selector.temperature)
        outcomes = voted_outcomes(voted, selector.score, held_out(data))
    else:
        outcomes = scan_outcomes(held_out(data), None, selector.score, selector.temperature, "auto", None)
    assert outcomes.prediction is not None
    return DecidedRows(outcomes.prediction, truth, selector.decide(outcomes).accepted, outcomes.key)
