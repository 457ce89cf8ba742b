"""Which of a run's images go on its sheet: the most confident errors, and the abstentions."""

from typing import TYPE_CHECKING

import numpy as np
import torch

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
    predicted = scanned.prediction.numpy()
    surest_first = np.argsort(-scanned.confidence_key.numpy(), kind="stable")
    names = images.names

    def caption(row: int) -> list[str]:
        abstains = ", abstains" if decided is not None and not decided.accepted[row] else ""
        said = f"{classes[predicted[row]]} ({scanned.confidence[row]:.0%}){abstains}"
        return [said, f"true: {classes[data.labels[row]]}", names[row]]

    def section(title: str, rows: np.ndarray) -> Section:
        pixels = images.images_at(rows.tolist()) if len(rows) else torch.empty(0)
        return Section(title, pixels, [*map(caption, rows)])

    errors = surest_first[(predicted != data.labels)[surest_first]]
    first = section(f"The most confident errors, of {len(errors):,}", errors[:_IMAGES])
    if decided is None:
        title = "The least confident, on which a threshold would abstain first"
        return [first, section(title, surest_first[::-1][:_IMAGES])]
    refused = surest_first[~decided.accepted[surest_first]]
    spread = refused[np.linspace(0, len(refused) - 1, min(len(refused), _IMAGES)).round().astype(int)]
    return [first, section(f"Abstentions, from the most to the least confident of {len(refused):,}", spread)]
