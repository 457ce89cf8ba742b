"""Choosing the rows to hold out. They are the same for every seed."""

import hashlib
import unicodedata

import numpy as np
import torch

from socrates_fast.training.data.splits import FileSplit, Split

# A class that owes at most this many files gives exactly that many: by hash alone it would often give none.
_SMALL_SHARE = 2


def hold_out(split: Split, fraction: float, purpose: str, by: str) -> tuple[Split, Split | None]:
    """Split off about a `fraction` of each class: at least one row of it, and never all.

    `by` is the setting `split_by`. `purpose` salts the hash of the file names, so that the test, validation
    and tune rows are chosen independently. Returns the remaining rows, and those held out if there are any.
    """
    by_name = by == "name" and isinstance(split, FileSplit)
    if isinstance(split, FileSplit) and by_name:
        hashes = torch.tensor([_hash(name, purpose) for name in split.names_in_class], dtype=torch.float64)
        order = hashes.argsort(stable=True)
    else:
        # NumPy promises that RandomState's streams never change, so an old run finds the same rows.
        order = torch.from_numpy(np.random.RandomState(0).permutation(len(split)))
    order = order[split.labels[order].argsort(stable=True)]
    held = torch.zeros(len(split), dtype=torch.bool)
    for rows in order.split(split.labels.bincount().tolist()):
        count = round(fraction * len(rows))
        if by_name and fraction * len(rows) > _SMALL_SHARE:
            count = int((hashes[rows] < fraction).sum())
        if fraction and len(rows) > 1:
            held[rows[: min(max(count, 1), len(rows) - 1)]] = True
    if not held.any():
        return split, None
    return split.take((~held).nonzero()[:, 0]), split.take(held.nonzero()[:, 0])


def _hash(name: str, purpose: str) -> float:
    """A stable number in [0, 1). The name is normalised, because macOS may spell an accent differently."""
    text = unicodedata.normalize("NFC", f"{purpose}/{name}").encode(errors="surrogateescape")
    return int.from_bytes(hashlib.sha256(text).digest()[:6]) / 2**48
