"""Softmax on its own. A program scans its rows and then sweeps them, while they are still in cache."""

import triton
import triton.language as tl

from socrates_kernels.gpu.arithmetic import INF, exp
from socrates_kernels.gpu.launch import Kernel
from socrates_kernels.gpu.rows import body_address, body_of, edge_column, load, program_rows, store
from socrates_kernels.gpu.scan import scan_rows


@triton.jit
def _softmax(z: tl.tensor, top: tl.tensor, p_top: tl.tensor, scale: tl.tensor) -> tl.tensor:
    return p_top[:, None] * exp((z - top[:, None]) * scale)


@triton.jit
def _measured(address: tl.tensor, mask: tl.tensor, origin: tl.tensor) -> tl.tensor:
    return tl.where(mask, load(address, mask) - origin[:, None], 0.0)


@Kernel
def softmax_rows(
    logits: tl.tensor,
    upstream: tl.tensor,
    result: tl.tensor,
    rows: tl.int64,
    row_stride: tl.int64,
    stride: tl.int64,
    columns: tl.int32,
    scale: tl.float32,
    ROWS: tl.constexpr,
    GROUP: tl.constexpr,
    BLOCK: tl.constexpr,
    SLOTS: tl.constexpr,
    ALIGNED: tl.constexpr,
    BACKWARD: tl.constexpr,
) -> None:
    """p, or with BACKWARD p (g - sum of p g).

    That difference cancels in a peaked row, so the upstream g is measured from its value at the top column.
    """
    row, live = program_rows(tl.program_id(0), rows, ROWS)
    source, g, out = logits + row * row_stride, upstream + row * columns, result + row * columns
    s = scan_rows(
        source, columns, stride, tl.full((ROWS,), -1, tl.int32), scale, GROUP, BLOCK, SLOTS, ALIGNED
    )
    p_top = tl.where(tl.abs(s.top) < INF, 1 / (1 + s.rest * exp((s.second - s.top) * scale)), float("nan"))

    body = body_of(out, columns, GROUP, BLOCK)
    column = edge_column(tl.arange(0, SLOTS)[None, :], body.start[:, None], body.length[:, None])
    on_edge = live[:, None] & (column < columns)
    edge = _softmax(load(source[:, None] + column.to(tl.int64) * stride, on_edge), s.top, p_top, scale)
    if BACKWARD:
        origin = load(g + s.prediction, s.prediction < columns)
        edge_g = _measured(g[:, None] + column, on_edge, origin)
        mean = tl.sum(edge * edge_g, 1)
        if BLOCK > 0:
            sums, step = tl.zeros((ROWS, BLOCK), tl.float32), 0
            while step * BLOCK < columns:
                offset = step * BLOCK + tl.arange(0, BLOCK)
                inside = offset[None, :] < body.length[:, None]
                p = _softmax(
                    load(body_address(source, body, offset, stride, ALIGNED), inside), s.top, p_top, scale
                )
                sums += p * _measured(body_address(g, body, offset, 1, ALIGNED), inside, origin)
                step += 1
            mean += tl.sum(sums, 1)
        edge *= (edge_g - mean[:, None]) * scale
    store(out[:, None] + column, edge, on_edge)

    if BLOCK > 0:
        step = 0
        while step * BLOCK < columns:
            offset = step * BLOCK + tl.arange(0, BLOCK)
            inside = live[:, None] & (offset[None, :] < body.length[:, None])
            p = _softmax(
                load(body_address(source, body, offset, stride, ALIGNED), inside), s.top, p_top, scale
            )
            if BACKWARD:
                p *= (
                    _measured(body_address(g, body, offset, 1, ALIGNED), inside, origin) - mean[:, None]
                ) * scale
            store(body_address(out, body, offset, 1, True), p, inside)
            step += 1
