"""Random shifts, flips, rotations and shears of a whole batch, as one resampling; and mixup."""

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from socrates_fast.training.config import Config


class Augmenter:
    """Augments a batch on its device, by an affine map for each training image that is drawn once an epoch.

    A shift by whole pixels gives exactly a random crop of the image padded with black. `count` is the number
    of training images, and `size` their height and width.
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
        """Draw new maps. Each takes a pixel's offset from the centre to the place that it is read from."""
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
        """Return the `images`, each under the map of its row in `index`."""
        if not self.active:
            return images
        grid = torch.bmm(self.points.expand(len(index), -1, -1), self.maps.index_select(0, index))
        return F.grid_sample(images, grid.view(-1, *self.size, 2), mode="nearest", align_corners=False)


class Mixer:
    """Mixup (Zhang et al., 2018), with a share for each of `count` training images, drawn once an epoch.

    torchvision's MixUp draws on the host in every step, which a CUDA graph would not replay.
    """

    def __init__(self, config: Config, count: int, classes: int, device: torch.device) -> None:
        self.config = config
        self.classes = classes
        self.shares = torch.ones(count, device=device)

    def draw(self, seed: int) -> None:
        """Draw new shares."""
        shares = np.random.RandomState(seed).beta(self.config.mixup, self.config.mixup, len(self.shares))
        # An image keeps the larger share of its blend, because the running target is that image's.
        self.shares.copy_(torch.from_numpy(np.maximum(shares, 1 - shares).astype(np.float32)))

    def __call__(self, images: Tensor, labels: Tensor, index: Tensor) -> tuple[Tensor, Tensor]:
        """Return the blended images, and their labels as rows over the real classes."""
        # Each image's partner is half a batch away, so that the pairs do not depend on the number of ranks.
        half = len(index) // 2
        share = self.shares.index_select(0, index)[:, None]
        smoothing = self.config.label_smoothing
        rows = share.new_full((len(index), self.classes), smoothing / self.classes)
        rows.scatter_add_(1, labels[:, None], share * (1 - smoothing))
        rows.scatter_add_(1, labels.roll(half)[:, None], (1 - share) * (1 - smoothing))
        return images.roll(half, 0).lerp(images, share[..., None, None]), rows
