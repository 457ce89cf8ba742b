"""Reading and writing rows.

A width of c + 1 is nearly always odd, so rows start anywhere and a plain kernel loads one element at a time.
Here a row is a body of whole, aligned groups of 16 bytes, and two edges of less than a group each.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from socrates_kernels.gpu import launch
from socrates_kernels.gpu.arithmetic import INF

# The interpreter converts bfloat16 wrongly, so there it is done on the bits.
INTERPRETED = tl.constexpr(launch.INTERPRETED)


class Body(NamedTuple):
    """The first column of each row's body, and its length."""

    start: tl.tensor
    length: tl.tensor


@triton.jit
def program_rows(program: tl.tensor, rows: tl.tensor, ROWS: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """A program's row numbers, and which exist. The others repeat the last row, so reading needs no mask."""
    row = program.to(tl.int64) * ROWS + tl.arange(0, ROWS)
    return tl.minimum(row, rows - 1), row < rows


@triton.jit
def body_of(row: tl.tensor, columns: tl.tensor, GROUP: tl.constexpr, BLOCK: tl.constexpr) -> Body:
    """The aligned part of the first `columns` of the rows at these addresses. With no BLOCK, all is edge."""
    if BLOCK == 0:
        start = tl.zeros(row.shape, tl.int32)
        length = start
    else:
        start = ((0 - row.to(tl.int64)) & 15).to(tl.int32) // (16 // GROUP)
        length = (columns - start) // GROUP * GROUP
    return Body(start, length)


@triton.jit
def edge_column(slot: tl.tensor, start: tl.tensor, length: tl.tensor) -> tl.tensor:
    """Number the columns outside the body."""
    return tl.where(slot < start, slot, slot + length)


@triton.jit
def body_address(
    row: tl.tensor, body: Body, offset: tl.tensor, stride: tl.tensor, ALIGNED: tl.constexpr
) -> tl.tensor:
    """[rows, offsets] addresses in the body. ALIGNED promises a stride of 1 and the body's own alignment."""
    if ALIGNED:
        address = tl.multiple_of((row + body.start)[:, None] + offset[None, :], [1, 16])
    else:
        address = row[:, None] + (body.start[:, None] + offset[None, :]).to(tl.int64) * stride
    return address


@triton.jit
def load(address: tl.tensor, mask: tl.tensor) -> tl.tensor:
    """As float32, with -inf where masked."""
    if INTERPRETED and address.dtype.element_ty == tl.bfloat16:
        bits = tl.load(address, mask).to(tl.uint16, bitcast=True).to(tl.uint32) << 16
        values = tl.where(mask, bits.to(tl.float32, bitcast=True), -INF)
    else:
        values = tl.load(address, mask, other=-INF).to(tl.float32)
    return values


@triton.jit
def load_tile(address: tl.tensor, mask: tl.tensor) -> tl.tensor:
    """`load` with neighbouring threads along the last axis. Triton 3.6 would choose the first."""
    return tl.reshape(load(tl.ravel(address), tl.ravel(mask)), address.shape)


@triton.jit
def store(address: tl.tensor, values: tl.tensor, mask: tl.tensor) -> None:
    """Round to nearest, ties to even."""
    if INTERPRETED and address.dtype.element_ty == tl.bfloat16:
        bits = values.to(tl.uint32, bitcast=True)
        rounded = tl.where(values == values, (bits + 0x7FFF + (bits >> 16 & 1)) >> 16, 0x7FC0)
        tl.store(address, rounded.to(tl.uint16).to(tl.bfloat16, bitcast=True), mask)
    else:
        tl.store(address, values, mask)
