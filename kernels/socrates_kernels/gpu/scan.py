"""The one scan of the logits that every loss and metric starts from.

Following the two largest logits through every element would cost more than reading it. So a coarse pass
follows only the largest group of 16 bytes, and sums the others. A fine pass then looks at single columns: the
edges and that group. A narrow row needs only the fine pass.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from socrates_kernels.gpu.arithmetic import INF, LOG2_E, finite
from socrates_kernels.gpu.rows import Body, body_address, body_of, edge_column, load, load_tile

NO_COLUMN = tl.constexpr(2**31 - 1)


class Scan(NamedTuple):
    """Over the real classes of each row. With e = exp((z - second) * scale), the sums leave out the top."""

    top: tl.tensor
    second: tl.tensor
    rest: tl.tensor  # the sum of e
    squares: tl.tensor  # the sum of e²
    prediction: tl.tensor  # the first column that holds the top
    rival: tl.tensor  # the first largest column other than `avoid`


@triton.jit
def _coarse(
    row: tl.tensor,
    body: Body,
    classes: tl.tensor,
    stride: tl.tensor,
    skipped: tl.tensor,
    scale: tl.tensor,
    GROUP: tl.constexpr,
    BLOCK: tl.constexpr,
    ALIGNED: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """The first largest group but for `skipped`, then the maximum and the sums of all the other groups."""
    ROWS: tl.constexpr = row.shape[0]
    LANES: tl.constexpr = BLOCK // GROUP
    # Each lane keeps its best group apart, and folds those that lose to it into one online sum.
    lead = tl.full((ROWS, LANES), -INF, tl.float32)
    lead_group = tl.full((ROWS, LANES), -1, tl.int32)
    lead_sum = tl.zeros((ROWS, LANES), tl.float32)
    lead_squares, behind, rest, squares = lead_sum, lead, lead_sum, lead_sum

    # The interpreter of Triton 3.6 cannot run a `for` with run-time bounds.
    step = 0
    while step * BLOCK < classes:
        offset = step * BLOCK + tl.arange(0, BLOCK)
        z = load(body_address(row, body, offset, stride, ALIGNED), offset[None, :] < body.length[:, None])
        z = tl.reshape(z, (ROWS, LANES, GROUP))
        largest = tl.max(z, 2)
        e = tl.exp2((z - finite(largest)[:, :, None]) * scale)
        group_sum, group_squares = tl.sum(e, 2), tl.sum(e * e, 2)
        group = step * LANES + tl.arange(0, LANES)[None, :]
        largest = tl.where(group == skipped[:, None], -INF, largest)

        wins = largest > lead
        loser = tl.where(wins, lead, largest)
        now = tl.maximum(behind, loser)
        old, new = tl.exp2((behind - finite(now)) * scale), tl.exp2((loser - finite(now)) * scale)
        rest = rest * old + tl.where(wins, lead_sum, group_sum) * new
        squares = squares * old * old + tl.where(wins, lead_squares, group_squares) * new * new
        behind = now
        lead, lead_group = tl.where(wins, largest, lead), tl.where(wins, group, lead_group)
        lead_sum = tl.where(wins, group_sum, lead_sum)
        lead_squares = tl.where(wins, group_squares, lead_squares)
        step += 1

    winner = tl.min(tl.where(lead == tl.max(lead, 1)[:, None], lead_group, NO_COLUMN), 1)
    lead = tl.where(lead_group == winner[:, None], -INF, lead)
    others = tl.max(tl.maximum(lead, behind), 1)
    base = finite(others)[:, None]
    old, new = tl.exp2((behind - base) * scale), tl.exp2((lead - base) * scale)
    total = tl.sum(rest * old + lead_sum * new, 1)
    return winner, others, total, tl.sum(squares * old * old + lead_squares * new * new, 1)


@triton.jit
def scan_rows(
    row: tl.tensor,
    classes: tl.tensor,
    stride: tl.tensor,
    avoid: tl.tensor,
    inverse_temperature: tl.tensor,
    GROUP: tl.constexpr,
    BLOCK: tl.constexpr,
    SLOTS: tl.constexpr,
    ALIGNED: tl.constexpr,
) -> Scan:
    """Scan the rows at these addresses. `avoid` is a column or -1; its group goes to the fine pass too."""
    scale = inverse_temperature * LOG2_E
    # Rows run along the last axis, which gives a thread a row and keeps the reductions out of shared memory.
    slot = tl.arange(0, SLOTS)[:, None]
    if BLOCK == 0:
        column = slot + tl.zeros(row.shape, tl.int32)[None, :]
        others = tl.full(row.shape, -INF, tl.float32)
        rest = tl.zeros(row.shape, tl.float32)
        squares = rest
    else:
        body = body_of(row, classes, GROUP, BLOCK)
        within = avoid - body.start
        skipped = tl.where((within >= 0) & (within < body.length), within // GROUP, -1)
        winner, others, rest, squares = _coarse(
            row, body, classes, stride, skipped, scale, GROUP, BLOCK, ALIGNED
        )
        group = tl.where(slot < 3 * GROUP, winner[None, :], skipped[None, :])
        in_body = (group >= 0) & (group != NO_COLUMN)
        column = tl.where(in_body, body.start[None, :] + group * GROUP + slot % GROUP, NO_COLUMN)
        column = tl.where(
            slot < 2 * GROUP, edge_column(slot, body.start[None, :], body.length[None, :]), column
        )

    z = load_tile(row[None, :] + column.to(tl.int64) * stride, column < classes)
    top = tl.max(z, 0)
    prediction = tl.min(tl.where(z == top[None, :], column, NO_COLUMN), 0)
    z = tl.where(column == prediction[None, :], -INF, z)
    second = tl.maximum(tl.max(z, 0), others)
    runner_up = tl.min(tl.where((z == second[None, :]) & (z > -INF), column, NO_COLUMN), 0)

    # Summed relative to the second logit, the rest neither underflows nor cancels, however wide the margin.
    e, carried = tl.exp2((z - finite(second)[None, :]) * scale), tl.exp2((others - finite(second)) * scale)
    rest = tl.sum(e, 0) + rest * carried
    squares = tl.sum(e * e, 0) + squares * carried * carried
    return Scan(top, second, rest, squares, prediction, tl.where(prediction == avoid, runner_up, prediction))
