"""The confusion matrix."""

from pathlib import Path

import numpy as np

from socrates_fast.metrics.confusion import Confusion
from socrates_fast.metrics.table import class_title
from socrates_fast.plots import style

MAX_CLASSES = 25
_NAME_LENGTH = 24


def confusion_plot(confusion: Confusion, path: str | Path) -> Path:
    """Draw the counts, shaded by their share of the true class. Of many classes, the most confused pairs."""
    classes = _most_confused(confusion)
    counts = confusion.matrix(classes)
    shares = counts / np.maximum(confusion.support[classes], 1)[:, None]
    names = [
        style.shortened(class_title(label, confusion.names[label] if confusion.names else None), _NAME_LENGTH)
        for label in classes
    ]
    longest = max(map(len, names))
    cell = max(0.36, 0.075 * len(str(counts.max())))
    side = max(3.4, 1.2 + 0.07 * longest + cell * len(classes))
    figure = style.new_figure(side, side)
    axes = figure.subplots()
    axes.imshow(shares, cmap="Blues", vmin=0, vmax=1)
    for down, across in zip(*counts.nonzero(), strict=True):
        colour = "white" if shares[down, across] > 0.55 else "black"
        axes.text(across, down, str(counts[down, across]), ha="center", va="center", color=colour, fontsize=8)
    axes.set_xticks(range(len(names)), names, rotation=90 if longest > 3 else 0, **style.PLAIN_TEXT)
    axes.set_yticks(range(len(names)), names, **style.PLAIN_TEXT)
    total = len(confusion.support)
    title = f"The {len(classes)} most confused of {total:,} classes" if len(classes) < total else ""
    style.dress(axes, "Predicted class", "True class", title)
    axes.grid(False)
    return style.save(figure, path)


def _most_confused(confusion: Confusion) -> np.ndarray:
    """The classes of the commonest mistakes, and then the largest, in their own order."""
    pairs = np.column_stack([confusion.label, confusion.prediction])[
        np.argsort(-confusion.count, kind="stable")
    ]
    ranked = np.r_[pairs.ravel(), np.argsort(-confusion.support, kind="stable")]
    first_places = np.sort(np.unique(ranked, return_index=True)[1])
    return np.sort(ranked[first_places[:MAX_CLASSES]])
