"""Which of a run's images go on its sheet: the most confident errors, and the abstentions."""

from typing import TYPE_CHECKING

import numpy as np
import torch
from scipy.special import softmax

from socrates_fast.metrics import scores
from socrates_fast.plots import Section
from socrates_fast.predictions import Predictions
from socrates_fast.workflows.auditing import DecidedRows

if TYPE_CHECKING:
    from socrates_fast.training.data.splits import Split

_IMAGES = 16


def sheet_sections(
    images: "Split", classes: list[str], data: Predictions, temperature: float, decided: DecidedRows | None
) -> list[Section]:
    """Choose and caption the images. With no selector, the least confident stand in for the abstentions."""
    scanned = scores(data.originals, idk=data.idk, kind=data.kind, temperature=temperature)
    answers = scanned.prediction.numpy() if decided is None else decided.label
    truth = data.known_labels
    surest_first = np.argsort(-scanned.confidence_key.numpy(), kind="stable")
    true_names = [*classes, *(f"{name} (unseen)" for name in data.unseen)]
    files = images.names

    def caption(row: int) -> list[str]:
        # A set or a vote may answer another class than the likeliest.
        probability = softmax(data.originals[row, : len(classes)] / temperature)[answers[row]]
        abstains = ", abstains" if decided is not None and not decided.accepted[row] else ""
        true = [] if truth is None else [f"true: {true_names[truth[row]]}"]
        return [f"{classes[answers[row]]} ({probability:.0%}){abstains}", *true, files[row]]

    def section(title: str, rows: np.ndarray) -> Section:
        pixels = images.images_at(rows.tolist()) if len(rows) else torch.empty(0)
        return Section(title, pixels, [*map(caption, rows)])

    sections = []
    if truth is not None:
        errors = surest_first[(answers != truth)[surest_first]]
        sections.append(section(f"The most confident errors, of {len(errors):,}", errors[:_IMAGES]))
    if decided is None:
        title = "The least confident, on which a threshold would abstain first"
        return [*sections, section(title, surest_first[::-1][:_IMAGES])]
    refused = surest_first[~decided.accepted[surest_first]]
    spread = refused[np.linspace(0, len(refused) - 1, min(len(refused), _IMAGES)).round().astype(int)]
    title = f"Abstentions, from the most to the least confident of {len(refused):,}"
    return [*sections, section(title, spread)]
