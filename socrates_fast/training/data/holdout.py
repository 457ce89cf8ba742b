"""Choosing the rows to hold out. They are the same for every seed."""

import hashlib
import unicodedata

import numpy as np
import torch
from torch import Tensor

from socrates_fast.training.data.splits import FileSplit, Split

# A class whose share is no more files than this gives just that share. Chance would too often give none.
_SMALL_SHARE = 2


def hold_out(split: Split, fraction: float, purpose: str, by: str) -> tuple[Split, Split | None]:
    """The rest, and about that share of each class: at least one row of it, and never all."""
    by_name = by == "name" and isinstance(split, FileSplit)
    if isinstance(split, FileSplit) and by_name:
        lots = torch.tensor([_lot(name, purpose) for name in split.names_in_class], dtype=torch.float64)
        order = lots.argsort(stable=True)
    else:
        # NumPy promises that RandomState's streams never change, so an old run finds the same rows.
        order = torch.from_numpy(np.random.RandomState(0).permutation(len(split)))
    order = order[split.labels[order].argsort(stable=True)]
    held = torch.zeros(len(split), dtype=torch.bool)
    for rows in order.split(split.labels.bincount().tolist()):
        count = round(fraction * len(rows))
        if by_name and fraction * len(rows) > _SMALL_SHARE:
            count = int((lots[rows] < fraction).sum())
        if fraction and len(rows) > 1:
            held[rows[: min(max(count, 1), len(rows) - 1)]] = True
    if not held.any():
        return split, None
    return split.take(_where(~held)), split.take(_where(held))


def _lot(name: str, purpose: str) -> float:
    """A number in [0, 1) that depends on nothing else. macOS may spell an accent in another way."""
    text = unicodedata.normalize("NFC", f"{purpose}/{name}").encode(errors="surrogateescape")
    return int.from_bytes(hashlib.sha256(text).digest()[:6]) / 2**48


def _where(chosen: Tensor) -> Tensor:
    return chosen.nonzero()[:, 0]
