"""One pass over image files before training: which are unreadable, and what values deep files span."""

import warnings
from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple, cast

import numpy as np
import torch

from socrates_fast.training.data import Data
from socrates_fast.training.data.images import (
    FULL_RANGES,
    Depth,
    PixelRanges,
    UnreadableImage,
    decode,
    fits_full_range,
)

_NAMED_AT_MOST = 10


class Extent(NamedTuple):
    """A file's depth, and its lowest and highest value."""

    depth: Depth
    low: float = 0
    high: float = 255


def check_new(data: Data) -> PixelRanges:
    """Refuse data with a file that cannot be read, or else return the ranges of its deep files."""
    found = _survey(data.files(*data.splits))
    if errors := [each for each in found.values() if isinstance(each, UnreadableImage)]:
        named = "\n".join(map(str, errors[:_NAMED_AT_MOST]))
        raise ValueError(f"{named}\nremove or replace what is damaged: {len(errors)} in all")
    return _pixel_ranges(cast(Extent, found[path]) for path in data.files("train"))


def unreadable_held_out(data: Data) -> set[str]:
    """Return the held-out files that a resumed run must skip. Deleting one could change the splits."""
    found = _survey(data.files(*(name for name in data.splits if name != "train")))
    errors = [each for each in found.values() if isinstance(each, UnreadableImage)]
    for error in errors:
        warnings.warn(f"{error}. It is left out", stacklevel=2)
    return {str(error.path) for error in errors}


def _survey(paths: Sequence[Path]) -> dict[Path, Extent | UnreadableImage]:
    # Pillow decodes without the GIL.
    with ThreadPoolExecutor(torch.get_num_threads()) as pool:
        chunks = (paths[start : start + 64] for start in range(0, len(paths), 64))
        found = pool.map(lambda chunk: list(map(_extent, chunk)), chunks)
        return dict(zip(paths, (extent for chunk in found for extent in chunk), strict=True))


def _extent(path: Path) -> Extent | UnreadableImage:
    try:
        image, depth, values = decode(path, draft=True)
    except UnreadableImage as error:
        return error
    if depth == "high byte":
        values = np.asarray(image.convert("RGB"))
    return Extent(depth) if values is None else Extent(depth, values.min().item(), values.max().item())


def _pixel_ranges(training: Iterable[Extent]) -> PixelRanges:
    """One range for each depth of the training images: from their least value to their greatest."""
    spans: dict[str, tuple[float, float]] = {}
    for depth, low, high in training:
        least, greatest = spans.get(depth, (low, high))
        spans[depth] = min(least, low), max(greatest, high)
    if "high byte" in spans and spans["high byte"][1] < 16:
        raise ValueError(
            "the 16-bit colour images have no value above 4095, and only their high byte can be read; "
            "convert them to 8 bits"
        )
    ranges = {}
    for name in sorted(spans.keys() & FULL_RANGES.keys()):
        low, high = spans[name]
        # Beside 8-bit files, deep ones that fill their type's usual range are not stretched.
        ordinary = "byte" in spans and fits_full_range(name, low, high)
        ranges[name] = FULL_RANGES[name] if ordinary or low == high else (low, high)
    return ranges
