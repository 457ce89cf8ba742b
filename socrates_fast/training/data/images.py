"""Finding and decoding image files."""

import statistics
import warnings
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch
from PIL import Image, ImageOps

Size = tuple[int, int]
"""Height and width."""

SUFFIXES = {".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".bmp", ".gif", ".tif", ".tiff", ".webp", ".avif"}
SUFFIXES |= {".ppm", ".pgm", ".pbm"}
_LARGEST_DEFAULT = 224


def is_hidden(name: str) -> bool:
    return name.startswith(".") or name in ("__MACOSX", "Thumbs.db", "desktop.ini")


def find_images(folder: Path, _above: tuple[Path, ...] = ()) -> tuple[list[Path], list[Path]]:
    """The image files at any depth under `folder`, in order, and the other visible files."""
    if (real := folder.resolve()) in _above:
        raise ValueError(f"{folder} leads back to {real} through a link, so its images would repeat")
    images, others = [], []
    for path in sorted(folder.iterdir(), key=lambda path: path.name):
        if is_hidden(path.name):
            continue
        if path.is_dir():
            below = find_images(path, (*_above, real))
            images += below[0]
            others += below[1]
        elif path.suffix.lower() in SUFFIXES:
            images.append(path)
        else:
            others.append(path)
    return images, others


def warn_of_strays(strays: Sequence[Path], folder: Path) -> None:
    if strays:
        warnings.warn(
            f"skipped {len(strays)} of the entries in {folder}, such as {str(strays[0])!r}", stacklevel=2
        )


def open_image(path: Path) -> Image.Image:
    """Decode a file to upright RGB, with white behind whatever is transparent."""
    try:
        with Image.open(path) as file:
            image = ImageOps.exif_transpose(file)
    # Pillow's decoders report damage in several ways.
    except (OSError, ValueError, SyntaxError, EOFError, Image.DecompressionBombError) as error:
        raise ValueError(f"cannot read the image {path}: {error}") from error
    if image.mode.startswith("I"):
        # `convert` would clip 16-bit grey at 255, not scale it.
        image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert("RGB")


def read_images(paths: Sequence[Path], size: Size, channels: int = 3) -> torch.Tensor:
    """Files as uint8 (n, height, width, channels), each scaled to cover `size` and cropped centrally."""
    pixels = np.empty((len(paths), *size, channels), np.uint8)
    for row, path in enumerate(paths):
        image = open_image(path)
        if image.size != size[::-1]:
            image = ImageOps.fit(image, size[::-1], Image.Resampling.BILINEAR)
        pixels[row] = np.atleast_3d(np.asarray(image.convert("L") if channels == 1 else image))
    return torch.from_numpy(pixels)


def usual_size(paths: Sequence[Path]) -> Size:
    """The size that a sample of the files share, or else a square of their median short side; 224 at most."""
    sizes = [open_image(path).size[::-1] for path in paths[:: max(1, len(paths) // 32)]]
    if len(set(sizes)) == 1 and max(sizes[0]) <= _LARGEST_DEFAULT:
        return sizes[0]
    side = min(statistics.median_low(map(min, sizes)), _LARGEST_DEFAULT)
    return side, side
