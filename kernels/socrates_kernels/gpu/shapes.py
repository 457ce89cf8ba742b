"""Launch shapes, by width. Autotuning would run a kernel several times, and move the targets each time.

`python -m bench.sweep` times the alternatives.
"""

from typing import NamedTuple

from socrates_kernels.interface import MAX_COLUMNS


class Shape(NamedTuple):
    """Up to `widest` columns: a program's rows, the 16-byte groups of each read at a time, and its warps.

    With no groups, it reads whole rows an element at a time.
    """

    widest: int
    rows: int
    groups: int
    warps: int

    def constants(self, itemsize: int) -> tuple[int, int, int, int, bool]:
        """ROWS, GROUP, BLOCK, SLOTS and ALIGNED. The fine pass has slots for two edges and two groups."""
        group = 16 // itemsize
        if self.groups:
            return self.rows, group, self.groups * group, 4 * group, self is not STRIDED
        return self.rows, group, 0, self.widest, False


_NARROW = [Shape(16, 128, 0, 4), Shape(32, 128, 0, 4)]
_WIDE = [Shape(2048, 16, 8, 4), Shape(16384, 4, 64, 4), Shape(MAX_COLUMNS, 1, 512, 8)]
LOSS = [*_NARROW, Shape(256, 64, 4, 4), *_WIDE]
# A small batch in one program saves a launch, which costs more than the rows do.
ALONE = [*_NARROW, Shape(128, 128, 4, 16)]
# Without groups a row's sums do not depend on its address, so equal rows tie exactly.
SCORES = [*_NARROW, Shape(128, 32, 0, 4), *_WIDE]
SOFTMAX = [Shape(32, 64, 0, 4), Shape(256, 32, 4, 4), Shape(4096, 4, 64, 4), Shape(MAX_COLUMNS, 1, 512, 8)]
GRADIENT = [
    Shape(16, 32, 0, 4),
    Shape(32, 16, 0, 4),
    Shape(128, 4, 0, 4),
    Shape(4096, 4, 64, 4),
    Shape(MAX_COLUMNS, 1, 512, 4),
]
# Wide rows that cannot be read 16 bytes at a time need a register for each address.
STRIDED = Shape(MAX_COLUMNS, 8, 16, 4)


def shape_for(table: list[Shape], columns: int, aligned: bool = True) -> Shape:
    for shape in table:
        if columns <= shape.widest:
            return shape if aligned or not shape.groups else STRIDED
    raise ValueError(f"no launch shape takes {columns} columns")
