"""Accuracy profiles: how a score spreads the right and the wrong answers over its range."""

import math
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from socrates_fast.metrics import Array, Calibration, RiskCoverage, Scores, rows_for
from socrates_fast.metrics.inputs import as_labels, as_tensor
from socrates_fast.score_table import ROW_SCORES, VIEW_SCORES
from socrates_fast.selection.voting import Vote

ZOOMED_BY = {"confidence": "gap", "min_confidence": "gap_at_min_confidence"}
_ZOOM_BINS = 20


@dataclass(frozen=True)
class Profile:
    """Per bin, the fractions of all inputs that are `right` and `wrong`, and `accuracy` (NaN where empty).

    `entropy` is the entropy per input in nats: what is left unknown of the label, given the prediction and
    its bin, if errors spread evenly over the other classes.
    """

    edges: np.ndarray
    right: np.ndarray
    wrong: np.ndarray
    accuracy: np.ndarray
    entropy: float

    def to_dict(self) -> dict[str, Any]:
        return {
            "entropy": self.entropy,
            "right": self.right.tolist(),
            "wrong": self.wrong.tolist(),
            "accuracy": [None if math.isnan(value) else value for value in self.accuracy.tolist()],
        }


@dataclass(frozen=True)
class Ranking:
    """One score, judged by its profile and by its risk-coverage curve.

    For the two confidences, `zoom` is the gap's profile within `zoom_range`, one of the bins.
    """

    accuracy: float
    profile: Profile
    curve: RiskCoverage
    zoom: Profile | None = None
    zoom_range: tuple[float, float] | None = None

    def to_dict(self) -> dict[str, Any]:
        return {
            "accuracy": self.accuracy,
            "aurc": self.curve.aurc,
            "augrc": self.curve.augrc,
            "profile": self.profile.to_dict(),
            "zoom": None if self.zoom is None else {"range": self.zoom_range, **self.zoom.to_dict()},
        }


def accuracy_profile(score: Array, correct: Array, *, classes: int, bins: int = 10) -> Profile:
    """The profile of a score in [0, 1], for a model with `classes` real classes, in the bins of ECE."""
    if classes < 1:
        raise ValueError(f"classes is {classes}; it must be the number of real classes")
    binned = Calibration.from_scores(score, correct, bins=bins)
    share = binned.count / binned.count.sum()
    accuracy = torch.from_numpy(np.nan_to_num(binned.accuracy))
    error = 1 - accuracy
    entropy = -torch.xlogy(accuracy, accuracy) - torch.xlogy(error, error / max(classes - 1, 1))
    right = share * accuracy.numpy()
    wrong = share * error.numpy()
    return Profile(binned.edges, right, wrong, binned.accuracy, float(share @ entropy.numpy()))


def zoom(
    confidence: Array,
    gap: Array,
    correct: Array,
    *,
    within: tuple[float, float],
    classes: int,
    bins: int = 10,
) -> Profile:
    """The profile of the gap among the inputs whose confidence is in (low, high] = `within`."""
    confidence, gap, correct = (as_tensor(array, "scores").cpu() for array in (confidence, gap, correct))
    if not confidence.shape == gap.shape == correct.shape:
        raise ValueError(
            f"there are {len(confidence)} confidences, {len(gap)} gaps and {len(correct)} outcomes"
        )
    low, high = within
    inside = (confidence > low) & (confidence <= high)
    if not inside.any():
        raise ValueError(f"no input has a confidence in ({low:g}, {high:g}]")
    return accuracy_profile(gap[inside], correct[inside], classes=classes, bins=bins)


def compare_scores(
    scores: Scores,
    labels: Array,
    *,
    classes: int,
    vote: Vote | None = None,
    bins: int = 10,
    zoom_at: float | None = None,
    ignore_index: int | None = None,
) -> dict[str, Ranking]:
    """Every score of a model by name, the view scores too if there is a `vote`.

    A score that is merely smaller gets a higher profile, so each comes with its risk-coverage curve. The zoom
    is into the bin that holds the confidence `zoom_at`, by default the bin with the most errors. The top
    bin comes last, because there the gap differs little from the confidence.
    """
    if zoom_at is not None and not 0 < zoom_at <= 1:
        raise ValueError(f"the zoom is at {zoom_at}; it must be a confidence in (0, 1]")
    labels = as_tensor(labels, "labels").cpu()
    if labels.shape == scores.prediction.shape and (labels.ndim > 1 or ignore_index is not None):
        counted = (
            torch.ones_like(labels, dtype=torch.bool)
            if ignore_index is None
            else labels.long() != ignore_index
        )
        scores = Scores._make(field if field is None else field.cpu()[counted] for field in scores)
        vote = None if vote is None else Vote._make(field.cpu()[counted] for field in vote)
        labels = labels[counted]
    labels = as_labels(labels, len(scores.prediction), classes)
    keys: dict[str, Tensor] = {
        name: key for name in ROW_SCORES if (key := getattr(scores, f"{name}_key", None)) is not None
    }
    correct = dict.fromkeys(keys, scores.prediction.cpu() == labels)
    if vote is not None:
        keys |= {name: vote.key(name) for name in VIEW_SCORES}
        correct |= dict.fromkeys(VIEW_SCORES, vote.label.cpu() == labels)
    values = {name: key.sigmoid().cpu() for name, key in keys.items()}
    values["confidence"] = scores.confidence.cpu()

    rankings = {}
    for name, key in keys.items():
        right = correct[name]
        profile = accuracy_profile(values[name], right, classes=classes, bins=bins)
        ranking = Ranking(int(right.sum()) / len(right), profile, RiskCoverage.from_keys(key.cpu(), right))
        chosen = int(profile.wrong[:-1].argmax()) if profile.wrong[:-1].any() else bins - 1
        if zoom_at is not None:
            chosen = rows_for(bins, zoom_at) - 1
        if name in ZOOMED_BY and not math.isnan(profile.accuracy[chosen]):
            within = (chosen / bins, (chosen + 1) / bins)
            gap = values[ZOOMED_BY[name]]
            zoomed = zoom(values[name], gap, right, within=within, classes=classes, bins=_ZOOM_BINS)
            ranking = replace(ranking, zoom=zoomed, zoom_range=within)
        rankings[name] = ranking
    return rankings
