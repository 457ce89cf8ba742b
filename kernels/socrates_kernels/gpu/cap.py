"""The soft cap of a head's logits, cap * tanh(z / cap), and its derivative."""

import triton
import triton.language as tl

from socrates_kernels.gpu.arithmetic import one_minus_exp
from socrates_kernels.gpu.launch import Kernel
from socrates_kernels.gpu.rows import Layout, body_address, body_of, edge_column, load, program_rows, store


@triton.jit
def cap_derivative(z: tl.tensor, cap: tl.tensor) -> tl.tensor:
    """1 - (z / cap)² for a capped z. It is 0 for NaN, and where rounding took z past the cap."""
    inverse = 1 / cap
    derivative = ((cap - z) * inverse) * ((cap + z) * inverse)
    return tl.where(derivative > 0, derivative, 0.0)


@triton.jit
def _cap_in_place(address: tl.tensor, mask: tl.tensor, cap: tl.tensor) -> None:
    z = load(address, mask)
    m = one_minus_exp(tl.abs(z) * (-2 / cap))
    store(address, tl.where(z < 0, -cap, cap) * (m / (2 - m)), mask)


@Kernel
def cap_rows(
    first_program: tl.int32,
    logits: tl.tensor,
    layout: Layout,
    blocks: tl.int32,
    cap: tl.float32,
    TILE: tl.constexpr,
) -> None:
    """Cap contiguous rows in place. A program takes a block of their bodies, and the first their edges."""
    program = first_program + tl.program_id(0)
    row, live = program_rows(program // blocks, layout.rows, TILE)
    address = logits + row * layout.row_stride
    body = body_of(address, layout.classes, TILE)
    if TILE.block > 0:
        offset = program % blocks * TILE.block + tl.arange(0, TILE.block)
        inside = live[:, None] & (offset[None, :] < body.length[:, None])
        _cap_in_place(body_address(address, body, offset, 1, True), inside, cap)
    if program % blocks == 0:
        # With a slot for every thread, no two threads read the same logit.
        SLOTS: tl.constexpr = 32 * TILE.warps // TILE.rows if TILE.block > 0 else TILE.slots
        column = edge_column(tl.arange(0, SLOTS)[None, :], body.start[:, None], body.length[:, None])
        _cap_in_place(address[:, None] + column, live[:, None] & (column < layout.classes), cap)
