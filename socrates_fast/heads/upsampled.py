"""The head of a segmentation network: a coarse map, enlarged bilinearly a band of lines at a time."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor

from socrates_fast.heads.head import Chunk, Gradients, check_source, even_slices
from socrates_fast.heads.sparse import Sparse, transposed
from socrates_kernels.interface import Kernels

# A CPU keeps a band in its cache. A GPU needs enough work for each launch.
CPU_BAND_BYTES = 4 << 20
GPU_BAND_BYTES = 100 << 20


class _Axis(NamedTuple):
    """The enlargement of one dimension, with `F.interpolate`'s geometry."""

    small: int
    large: int
    align_corners: bool

    def place(self, pixel: Any) -> tuple[Any, int]:
        """Where a large pixel lies among the small ones, as a numerator and a denominator."""
        if self.align_corners:
            return pixel * (self.small - 1), max(self.large - 1, 1)
        numerator = (2 * pixel + 1) * self.small - self.large
        return numerator * (numerator > 0), 2 * self.large

    def needed_by(self, pixels: slice) -> slice:
        """The small pixels that these large ones are made from."""
        first, denominator = self.place(pixels.start)
        last, _ = self.place(pixels.stop - 1)
        return slice(first // denominator, min(last // denominator + 2, self.small))

    def matrices(self, pixels: slice, copies: int, like: Tensor) -> tuple[Sparse, Sparse]:
        """The matrix that makes these pixels from those they need, `copies` times, and its transpose."""
        needed = self.needed_by(pixels)
        count = needed.stop - needed.start
        numerator, denominator = self.place(torch.arange(pixels.start, pixels.stop, device=like.device))
        before = numerator // denominator - needed.start
        share = (numerator % denominator).to(like.dtype) / denominator
        columns = torch.stack([before, (before + 1).clamp(max=count - 1)], 1)
        columns = (columns + count * torch.arange(copies, device=like.device)[:, None, None]).flatten(0, 1)
        values = torch.stack([1 - share, share], 1).repeat(copies, 1)
        return Sparse.of(columns, values), transposed(columns, values, copies * count)


@dataclass
class Upsampled:
    """`F.interpolate(coarse, (height, width), mode="bilinear")`, computed in `dtype`."""

    name: ClassVar[str] = "upsampled"
    class_dim: ClassVar[int] = 1
    scale = 1.0
    softcap = 0.0
    draws = 0
    coarse: Tensor
    dtype: torch.dtype
    height: int
    width: int
    align_corners: bool

    @property
    def sources(self) -> tuple[Tensor, None, None]:
        return self.coarse, None, None

    @property
    def shape(self) -> tuple[int, ...]:
        return self.coarse.shape[0], self.coarse.shape[1], self.height, self.width

    def chunks(
        self, kernels: Kernels, labels: Tensor, ignore_index: int | None, gradients: Gradients | None = None
    ) -> Iterator[Chunk]:
        """A chunk is a band of one image, or several whole images. It is widened first, then made taller."""
        coarse = self.coarse.detach()
        count, classes, small_height, small_width = coarse.shape
        if not len(labels):
            return
        if gradients is not None:
            gradients.source.zero_()
        like = coarse.new_empty(0, dtype=self.dtype)
        widen, narrow = _Axis(small_width, self.width, self.align_corners).matrices(
            slice(0, self.width), 1, like
        )
        down = _Axis(small_height, self.height, self.align_corners)
        budget = CPU_BAND_BYTES if coarse.is_cpu else GPU_BAND_BYTES
        most_lines = max(1, budget // (self.width * classes * self.dtype.itemsize))
        for lines in even_slices(self.height, most_lines):
            needed = down.needed_by(lines)
            matrices: dict[int, tuple[Sparse, Sparse]] = {}
            for images in even_slices(count, most_lines // self.height):
                copies = images.stop - images.start
                if copies not in matrices:
                    matrices[copies] = down.matrices(lines, copies, like)
                heighten, shorten = matrices[copies]
                # A sparse product works on the first dimension, so each axis comes first in its turn.
                part = coarse[images, :, needed].permute(3, 0, 2, 1)
                wide = widen.times(part.reshape(small_width, -1).to(self.dtype))
                band = heighten.times(_swap_first(wide, classes))
                first = (images.start * self.height + lines.start) * self.width
                yield Chunk(slice(first, first + len(band) * self.width), band.view(-1, classes))
                if gradients is not None:
                    small = narrow.times(_swap_first(shorten.times(band), classes))
                    gradients.source[images, :, needed] += small.view(part.shape).permute(1, 3, 2, 0)


def checked_upsampled(logits: Tensor, labels: Tensor, align_corners: bool) -> Upsampled:
    """The head that enlarges the logits to the labels' size."""
    check_source("logits", logits)
    if not isinstance(labels, Tensor):
        raise TypeError(f"labels must be a tensor, not {type(labels).__name__}")
    if logits.ndim != 4 or 0 in logits.shape[2:] or labels.ndim not in (3, 4):
        raise ValueError(
            f"logits have shape {tuple(logits.shape)} and labels {tuple(labels.shape)}; upsampling takes "
            "(N, C, h, w) and (N, H, W)"
        )
    height, width = labels.shape[-2:]
    if height < logits.shape[2] or width < logits.shape[3]:
        raise ValueError(
            f"the labels are {height}×{width}, which is smaller than the logits' {logits.shape[2]}×"
            f"{logits.shape[3]}; upsampling only enlarges"
        )
    return Upsampled(
        logits, torch.promote_types(logits.dtype, torch.float32), height, width, bool(align_corners)
    )


def _swap_first(table: Tensor, classes: int) -> Tensor:
    """From (a, b · classes) to (b, a · classes)."""
    return table.view(len(table), -1, classes).transpose(0, 1).flatten(1)
