"""The logits that the backends are checked on: rows built to be hard, or a user's own."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from socrates_kernels.interface import DTYPES

KINDS = ("plain", "peaked", "saturated", "wrong", "abstaining", "tied", "masked", "shifted", "rising")
# Each side of the widths at which the kernels change method, then several blocks to a row.
WIDTHS = (2, 3, 11, 32, 33, 101, 128, 129, 1001, 4099, 32001, 250_001)
CHUNK = 1 << 20  # Elements at a time: the oracle makes many float64 copies of them.


@dataclass(frozen=True)
class Case:
    """Logits and labels to check the backends on.

    Attributes:
        logits: A (rows, columns) matrix on the CPU.
        labels: For each row a column, which may be the last.
        kinds: Row i is of kind `kinds[i % len(kinds)]`. Each kind is also measured by itself, since the
            error of a saturated row would vanish beside that of any other.
        tensor: For a user's own logits, the same rows in their own rank and strides, which decide how a
            kernel reads them. Otherwise None.
        class_dim: Where the classes are in `tensor`.
    """

    logits: Tensor
    labels: Tensor
    kinds: tuple[str, ...]
    tensor: Tensor | None = None
    class_dim: int = 1

    @property
    def dtype(self) -> str:
        """The name of the logits' dtype."""
        return str(self.logits.dtype).removeprefix("torch.")

    @property
    def shape(self) -> str:
        """The shape as text, such as `37x11`."""
        return "x".join(map(str, (self.logits if self.tensor is None else self.tensor).shape))

    def on(self, device: str) -> Tensor:
        """Return the logits with their strides, their alignment and whatever lies between their rows.

        Args:
            device: Where to put them.
        """
        return _with_its_memory(self.logits, device)

    def as_laid_out(self, device: str) -> Tensor:
        """Return `tensor`, or without one the logits, as `on` does.

        Args:
            device: Where to put it.
        """
        return _with_its_memory(self.logits if self.tensor is None else self.tensor, device)

    def as_planes(self, device: str) -> Tensor:
        """Return the logits as contiguous (samples, columns, pixels).

        Args:
            device: Where to put them.
        """
        rows, width = self.logits.shape
        samples = next((count for count in (3, 2) if rows % count == 0 and rows > count), 1)
        return self.logits.to(device).reshape(samples, -1, width).transpose(1, 2).contiguous()

    def labels_for(self, idk: bool) -> Tensor:
        """Return a copy of the labels.

        Args:
            idk: Whether the last column is idk. Rows with that label then get the class before it.
        """
        return self.labels.clamp(max=self.logits.shape[1] - 1 - idk)


def _with_its_memory(tensor: Tensor, device: str) -> Tensor:
    memory = tensor.new_empty(0).set_(tensor.untyped_storage()).to(device)
    return memory.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())


def hard_case(
    rows: int, width: int, dtype: torch.dtype = torch.float32, seed: int = 0, kinds: tuple[str, ...] = KINDS
) -> Case:
    """Make logits on which a softmax is easy to get wrong.

    Args:
        rows: How many rows.
        width: How many columns, at least 2.
        dtype: The logits' dtype.
        seed: The seed of the random values.
        kinds: The kinds of row, of those in `KINDS`. They take turns.

    Returns:
        The case, on the CPU.
    """
    random = torch.Generator().manual_seed(seed)
    z = torch.randn(rows, width, generator=random)
    labels = torch.randint(width - 1, (rows,), generator=random)
    # The ends of a row are where a kernel's head, tail and masks can go wrong.
    labels[::4] = 0
    labels[1::4] = width - 2
    other = (labels + torch.randint(1, width, (rows,), generator=random)) % width
    spread = torch.rand(rows, generator=random)
    turns = torch.tensor([KINDS.index(kind) for kind in kinds])[torch.arange(rows) % len(kinds)]
    of = {kind: (turns == number).nonzero()[:, 0] for number, kind in enumerate(KINDS)}

    def lift(kind: str, columns: Tensor, least: float, most: float) -> None:
        z[of[kind], columns[of[kind]]] += math.log(width) + least + (most - least) * spread[of[kind]]

    z[of["plain"]] *= 3
    lift("peaked", labels, 2, 7)
    lift("saturated", labels, 16, 20)
    lift("wrong", other, 20, 100)
    labels[of["abstaining"]] = width - 1
    lift("abstaining", labels, 2, 20)
    z[of["tied"]] = z[of["tied"]].sign()
    dropped = torch.rand(len(of["masked"]), width, generator=random) < 0.5
    dropped[:, : width // 2] = True  # An online softmax then starts on whole blocks of −inf.
    dropped[:, -1] = False
    dropped[torch.arange(len(dropped)), labels[of["masked"]]] = False
    z[of["masked"]] = z[of["masked"]].masked_fill(dropped, -torch.inf)
    z[of["shifted"]] = 4 * z[of["shifted"]] + torch.where(spread[of["shifted"], None] < 0.5, 1000, -1000)
    z[of["rising"]] += torch.linspace(-30, 30, width)  # An online softmax must rescale at every block.
    return Case(z.to(dtype), labels, kinds[:rows])


def built_in_cases() -> Iterator[Case]:
    """Yield every width in every dtype. Narrow cases have enough rows for several threads or programs."""
    for width in WIDTHS:
        for dtype in DTYPES:
            rows = {11: 1201, 101: 301}.get(width, 37 if width <= 129 else len(KINDS) + 1)
            yield hard_case(rows, width, dtype)


def brief_cases() -> Iterator[Case]:
    """Yield one case for each path of the Triton kernels, since their interpreter takes seconds for each."""
    yield hard_case(137, 11)
    yield hard_case(27, 2, torch.float16)
    yield hard_case(27, 101, torch.bfloat16)
    yield hard_case(9, 259, torch.float16)
    yield hard_case(1, 16391, torch.bfloat16, kinds=("masked",))
