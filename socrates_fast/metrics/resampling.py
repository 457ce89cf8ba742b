"""The bootstrap's draws. A sample's tokens or pixels depend on each other, so they are drawn together."""

from collections.abc import Iterator

import numpy as np


def sample_sizes(labels: np.ndarray, ignore_index: int | None) -> np.ndarray | None:
    """The rows that count in each sample, or None where each row is a sample of its own."""
    return (labels != ignore_index).reshape(len(labels), -1).sum(1) if labels.ndim > 1 else None


def resampled_rows(sizes: np.ndarray | int, resamples: int, seed: int) -> Iterator[np.ndarray]:
    """The row numbers of each resample, given the rows of each sample, or a number of independent rows."""
    random = np.random.default_rng(seed)
    if isinstance(sizes, int):
        yield from (random.integers(sizes, size=sizes) for _ in range(resamples))
        return
    sizes = sizes[sizes > 0]
    ends = sizes.cumsum()
    for _ in range(resamples):
        drawn = random.integers(len(sizes), size=len(sizes))
        drawn_ends = sizes[drawn].cumsum()
        yield np.arange(drawn_ends[-1]) + np.repeat(ends[drawn] - drawn_ends, sizes[drawn])
