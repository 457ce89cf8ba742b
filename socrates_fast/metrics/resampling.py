"""The bootstrap's draws. A sample's tokens or pixels depend on each other, so they are drawn together."""

from collections.abc import Iterator, Sequence

import numpy as np

LEVEL = 0.95


def sample_sizes(labels: np.ndarray, ignore_index: int | None) -> np.ndarray | None:
    """Return how many rows count in each sample, or None where each row is a sample of its own."""
    return (labels != ignore_index).reshape(len(labels), -1).sum(1) if labels.ndim > 1 else None


def resampled_rows(sizes: np.ndarray | int, resamples: int, seed: int) -> Iterator[np.ndarray]:
    """Yield each resample's row numbers. `sizes` has each sample's rows, or counts independent rows."""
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


def interval(figures: Sequence[float]) -> tuple[float, float]:
    """Return the percentile interval, without interpolation, which would make NaN of an infinite NLL."""
    low, high = np.quantile(figures, [(1 - LEVEL) / 2, (1 + LEVEL) / 2], method="nearest").tolist()
    return low, high
