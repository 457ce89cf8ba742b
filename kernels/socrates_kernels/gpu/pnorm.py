"""The key of the p-norm score. It needs the row's mean first, so it reads the logits twice more."""

import triton.language as tl

from socrates_kernels.gpu.arithmetic import INF, log1p, one_minus_exp
from socrates_kernels.gpu.launch import Kernel
from socrates_kernels.gpu.rows import Layout, load_block, program_rows, row_address
from socrates_kernels.gpu.words import PREDICTION, TOP, Words, load_floats, load_integers


@Kernel
def pnorm_rows(
    first_program: tl.int32,
    logits: tl.tensor,
    layout: Layout,
    scanned: tl.tensor,
    keys: tl.tensor,
    TILE: tl.constexpr,
) -> None:
    """Write each row's key. The score is (1 + R)^(-1/5), R being Σ |v / v_top|^5 over the other classes.

    v = z - mean cancels, and its fifth power can overflow, so the sums are float64.
    """
    row, live = program_rows(first_program + tl.program_id(0), layout.rows, TILE)
    address = row_address(logits, layout, row)
    words = Words(scanned + row, layout.rows, live)
    top = load_floats(words, TOP, TILE).to(tl.float64)[:, None]
    prediction = load_integers(words, PREDICTION, TILE)[:, None]

    gaps = tl.full((TILE.rows, TILE.block), 0, tl.float64)
    counts = tl.full((TILE.rows, TILE.block), 0, tl.int32)
    first = 0
    while first < layout.classes:
        column, z = load_block(address, layout, first, TILE)
        gaps += tl.where(z == -INF, 0.0, top - z.to(tl.float64))
        counts += (z != -INF).to(tl.int32)
        first += TILE.block
    total_gap = tl.sum(gaps, 1)

    inverse = (tl.sum(counts, 1).to(tl.float64) / total_gap)[:, None]  # 1 / v_top
    powers = tl.full((TILE.rows, TILE.block), 0, tl.float64)
    first = 0
    while first < layout.classes:
        column, z = load_block(address, layout, first, TILE)
        ratio = tl.abs(1 - (top - z.to(tl.float64)) * inverse)
        square = ratio * ratio
        powers += tl.where((z == -INF) | (column == prediction), 0.0, square * square * ratio)
        first += TILE.block
    x = log1p(tl.sum(powers, 1).to(tl.float32)) / 5
    # This is -ln(expm1(x)).
    tl.store(keys + row, tl.where(total_gap == 0, -INF, -x - tl.log(one_minus_exp(-x))), live)
