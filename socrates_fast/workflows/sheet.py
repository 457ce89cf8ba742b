"""The sheet of a run's most confident errors and of its abstentions."""

from pathlib import Path

import numpy as np
import torch

from socrates_fast.metrics import scores
from socrates_fast.plots import Section, sheet_plot
from socrates_fast.predictions import Predictions
from socrates_fast.workflows.source import Source

_IMAGES = 16


def failure_sheet(
    source: Source, predictions: Predictions, temperature: float, accepted: np.ndarray | None, path: Path
) -> Path:
    """Without a selector's `accepted`, the least confident images stand in for the abstentions."""
    scanned = scores(
        predictions.originals, idk=predictions.idk, kind=predictions.kind, temperature=temperature
    )
    predicted = scanned.prediction.numpy()
    labels = predictions.labels
    surest_first = np.argsort(-scanned.confidence_key.numpy(), kind="stable")
    assert source.run is not None
    classes = source.run.classes
    names = source.images.names

    def caption(row: int) -> list[str]:
        abstains = ", abstains" if accepted is not None and not accepted[row] else ""
        said = f"{classes[predicted[row]]} ({scanned.confidence[row]:.0%}){abstains}"
        return [said, f"true: {classes[labels[row]]}", names[row]]

    def section(title: str, rows: np.ndarray) -> Section:
        images = source.images.images_at(torch.tensor(rows.tolist())) if len(rows) else torch.empty(0)
        return Section(title, images, [*map(caption, rows)])

    errors = surest_first[(predicted != labels)[surest_first]]
    sections = [section(f"The most confident errors, of {len(errors):,}", errors[:_IMAGES])]
    if accepted is None:
        sections.append(
            section(
                "The least confident, on which a threshold would abstain first", surest_first[::-1][:_IMAGES]
            )
        )
    else:
        refused = surest_first[~accepted[surest_first]]
        spread = refused[np.linspace(0, len(refused) - 1, min(len(refused), _IMAGES)).round().astype(int)]
        sections.append(
            section(f"Abstentions, from the most to the least confident of {len(refused):,}", spread)
        )
    return sheet_plot(sections, path)
