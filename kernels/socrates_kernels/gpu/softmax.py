"""Softmax on its own. A program scans its rows and then sweeps them, while they are still in cache."""

import triton
import triton.language as tl

from socrates_kernels.gpu.arithmetic import INF, exp
from socrates_kernels.gpu.launch import Kernel
from socrates_kernels.gpu.rows import Layout, body_address, body_of, edge_column, load, program_rows, store
from socrates_kernels.gpu.scan import scan_rows


@triton.jit
def _softmax(z: tl.tensor, top: tl.tensor, p_top: tl.tensor, scale: tl.tensor) -> tl.tensor:
    return p_top[:, None] * exp((z - top[:, None]) * scale)


@triton.jit
def _load_relative(address: tl.tensor, mask: tl.tensor, origin: tl.tensor) -> tl.tensor:
    return tl.where(mask, load(address, mask) - origin[:, None], 0.0)


@Kernel
def softmax_rows(
    first_program: tl.int32,
    logits: tl.tensor,
    upstream: tl.tensor,
    result: tl.tensor,
    layout: Layout,
    scale: tl.float32,
    TILE: tl.constexpr,
    BACKWARD: tl.constexpr,
) -> None:
    """Write the softmax p, or with BACKWARD its gradient p (g - sum of p g) for the upstream g.

    That difference cancels in a peaked row, so g's value at the top column is first subtracted from g.
    """
    columns = layout.classes
    stride = layout.stride
    row, live = program_rows(first_program + tl.program_id(0), layout.rows, TILE)
    source = logits + row * layout.row_stride
    g = upstream + row * columns
    out = result + row * columns
    s = scan_rows(source, columns, stride, tl.full(row.shape, -1, tl.int32), scale, TILE, False)
    p_top = tl.where(tl.abs(s.top) < INF, 1 / (1 + s.rest * exp((s.second - s.top) * scale)), float("nan"))

    body = body_of(out, columns, TILE)
    column = edge_column(tl.arange(0, TILE.slots)[None, :], body.start[:, None], body.length[:, None])
    on_edge = live[:, None] & (column < columns)
    edge = _softmax(load(source[:, None] + column.to(tl.int64) * stride, on_edge), s.top, p_top, scale)
    if BACKWARD:
        origin = load(g + s.prediction, s.prediction < columns)
        edge_g = _load_relative(g[:, None] + column, on_edge, origin)
        mean = tl.sum(edge * edge_g, 1)
        if TILE.block > 0:
            sums = tl.full((TILE.rows, TILE.block), 0, tl.float32)
            step = 0
            while step * TILE.block < columns:
                offset = step * TILE.block + tl.arange(0, TILE.block)
                inside = offset[None, :] < body.length[:, None]
                z = load(body_address(source, body, offset, stride, TILE.aligned), inside)
                p = _softmax(z, s.top, p_top, scale)
                sums += p * _load_relative(body_address(g, body, offset, 1, TILE.aligned), inside, origin)
                step += 1
            mean += tl.sum(sums, 1)
        edge *= (edge_g - mean[:, None]) * scale
    store(out[:, None] + column, edge, on_edge)

    if TILE.block > 0:
        step = 0
        while step * TILE.block < columns:
            offset = step * TILE.block + tl.arange(0, TILE.block)
            inside = live[:, None] & (offset[None, :] < body.length[:, None])
            z = load(body_address(source, body, offset, stride, TILE.aligned), inside)
            p = _softmax(z, s.top, p_top, scale)
            if BACKWARD:
                body_g = _load_relative(body_address(g, body, offset, 1, TILE.aligned), inside, origin)
                p *= (body_g - mean[:, None]) * scale
            store(body_address(out, body, offset, 1, True), p, inside)
            step += 1
