"""The shapes that the speed targets name."""

from typing import NamedTuple

import torch


class Case(NamedTuple):
    job: str  # loss, metered, ece or curve
    rows: int
    columns: int
    dtype: torch.dtype = torch.float32

    def __str__(self) -> str:
        return f"{self.job}-{self.rows}x{self.columns}-{str(self.dtype).removeprefix('torch.')}"

    def nearby(self) -> "Case":
        return self._replace(rows=self.rows * 15 // 16 - 1, columns=self.columns * 9 // 8 + 2)

    def tiny(self) -> "Case":
        return self._replace(rows=3, columns=min(self.columns, 1001))


HOST_BOUND = 1 << 20  # Below this many logits, a GPU waits for its host.
_SMALL = [(128, 11), (128, 101)]
CPU = [
    *(Case("loss", *shape) for shape in [*_SMALL, (65536, 11), (1024, 1001), (16384, 1001), (2048, 32001)]),
    *(Case(job, *shape) for job in ("ece", "curve") for shape in [(1_000_000, 11), (50_000, 1001)]),
]
GPU = [
    case._replace(dtype=dtype)
    for case in [
        *(Case("loss", *shape) for shape in [*_SMALL, (65536, 1001), (16384, 32001), (4096, 128257)]),
        Case("ece", 1_000_000, 1001),
        Case("curve", 1_000_000, 1001),
    ]
    for dtype in (torch.bfloat16, torch.float32)
]
# Already out of cache, and timed again with ten times the rows.
SCALED = [Case("loss", 16384, 1001), Case("loss", 1_000_000, 11), Case("ece", 1_000_000, 11)]
# What every release can do, for timing one against another.
AGAINST = [
    *CPU,
    *(case._replace(job="metered") for case in CPU if case.job == "loss"),
    *(case._replace(dtype=torch.bfloat16) for case in CPU if case.job == "loss"),
]
