"""Random shifts, flips, rotations and shears of a whole batch, as one resampling."""

import torch
import torch.nn.functional as F
from torch import Tensor

from socrates_fast.training.config import Config


class Augmenter:
    """Holds an affine map for each training image, drawn once an epoch.

    A shift by whole pixels gives exactly a random crop of the image padded with black.
    """

    def __init__(self, config: Config, count: int, size: tuple[int, int], device: torch.device) -> None:
        self.config = config
        self.size = size
        self.shift = min(4, min(size) // 8) if config.shift is None else config.shift
        if self.shift >= min(size):
            raise ValueError(f"--shift {self.shift} can move a {size[0]}×{size[1]} image out of sight")
        self.active = bool(self.shift or config.flip or config.rotate or config.shear)
        y, x = torch.meshgrid(*(torch.arange(side) - (side - 1) / 2 for side in size), indexing="ij")
        self.points = torch.stack([x, y, torch.ones(size)], -1).view(-1, 3).to(device)
        self.maps = torch.zeros(count, 3, 2, device=device)

    def draw(self, generator: torch.Generator) -> None:
        """Choose new maps, from a pixel's offset from the centre to where it is read."""
        count = len(self.maps)
        height, width = self.size
        turn, slant, side = torch.rand(3, count, generator=generator) * 2 - 1
        dx, dy = torch.randint(-self.shift, self.shift + 1, (2, count), generator=generator).float()
        angle = (turn * self.config.rotate).deg2rad()
        cos = angle.cos()
        sin = angle.sin()
        tan = (slant * self.config.shear).deg2rad().tan()
        mirror = torch.where((side < 0) & self.config.flip, -1.0, 1.0)
        x = torch.stack([cos * mirror, cos * tan - sin, dx], 1) * (2 / width)
        y = torch.stack([sin * mirror, sin * tan + cos, dy], 1) * (2 / height)
        # In place, because a CUDA graph reads this memory.
        self.maps.copy_(torch.stack([x, y], 2))

    def __call__(self, images: Tensor, index: Tensor) -> Tensor:
        if not self.active:
            return images
        grid = torch.bmm(self.points.expand(len(index), -1, -1), self.maps.index_select(0, index))
        return F.grid_sample(images, grid.view(-1, *self.size, 2), mode="nearest", align_corners=False)
