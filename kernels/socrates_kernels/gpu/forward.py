"""The forward pass that all the losses share.

Every row must read t as it was before the batch, and programs run in any order. So `loss_rows` changes no
target, and `finish_loss` commits them. A batch that fits one program needs only a barrier between the two.
"""

import triton
import triton.language as tl

from socrates_kernels import interface
from socrates_kernels.gpu.arithmetic import INF, only_if
from socrates_kernels.gpu.launch import Kernel
from socrates_kernels.gpu.planes import (
    FACTOR,
    IDK_GRADIENT,
    LABEL,
    LABEL_GRADIENT,
    PEAK,
    RIVAL,
    RIVAL_GRADIENT,
    SCALE,
    put,
    put_scan,
)
from socrates_kernels.gpu.rows import load, program_rows
from socrates_kernels.gpu.rules import (
    FOCAL,
    SOCRATES_AUTHORS,
    Probabilities,
    Terms,
    apply_rule,
    probabilities,
)
from socrates_kernels.gpu.scan import scan_rows

MEAN, NONE = tl.constexpr(interface.MEAN), tl.constexpr(interface.NONE)
# Bits of `given`. Absent tensors are flags and not constants, to keep the set of compiled kernels small.
TARGETS, INDEX, WEIGHT = map(tl.constexpr, (1, 2, 4))


@triton.jit
def _save(
    at: tl.tensor, rows: tl.tensor, p: Probabilities, terms: Terms, weight: tl.tensor, live: tl.tensor
) -> None:
    A, U, K = terms.A, terms.U, terms.K
    factor = tl.where(tl.abs(terms.loss) < INF, weight, float("nan"))
    at_label = A * p.y.complement - (U + K) * p.y.p
    at_idk = U * p.u.complement - (A + K) * p.u.p
    at_rival = K * p.k.complement - (A + U) * p.k.p
    put(at, rows, PEAK, p.peak, live)
    put(at, rows, SCALE, tl.where(weight == 0, 0.0, -factor * (A + U + K) * p.p_peak), live)
    put(at, rows, LABEL_GRADIENT, tl.where(weight == 0, 0.0, factor * at_label), live)
    put(at, rows, IDK_GRADIENT, tl.where(weight == 0, 0.0, factor * at_idk), live)
    put(at, rows, RIVAL_GRADIENT, tl.where(weight == 0, 0.0, factor * at_rival), live)


@triton.jit
def _reduce(
    loss: tl.tensor,
    saved: tl.tensor,
    rows: tl.tensor,
    reduction: tl.tensor,
    total: tl.tensor,
    weight: tl.tensor,
) -> None:
    factor = tl.where(reduction != MEAN, 1.0, tl.where(weight == 0, 0.0, 1 / weight))
    tl.store(saved + FACTOR * rows, factor.to(tl.float32).to(tl.int32, bitcast=True))
    tl.store(loss, (total * factor).to(tl.float32), reduction != NONE)


@triton.jit
def _slots(index: tl.tensor, row: tl.tensor, given: tl.tensor) -> tl.tensor:
    return tl.load(index + row) if given & INDEX else row


@Kernel
def loss_rows(
    logits: tl.tensor,
    labels: tl.tensor,
    index: tl.tensor,
    targets: tl.tensor,
    weights: tl.tensor,
    loss: tl.tensor,
    saved: tl.tensor,
    pending: tl.tensor,
    scanned: tl.tensor,
    rows: tl.int64,
    row_stride: tl.int64,
    stride: tl.int64,
    num_targets: tl.int64,
    ignore_index: tl.int64,
    classes: tl.int32,
    given: tl.int32,
    rule: tl.int32,
    idk: tl.int32,
    reduction: tl.int32,
    gamma: tl.float32,
    momentum: tl.float32,
    step: tl.float32,
    log_reward: tl.float32,
    ROWS: tl.constexpr,
    GROUP: tl.constexpr,
    BLOCK: tl.constexpr,
    SLOTS: tl.constexpr,
    ALIGNED: tl.constexpr,
    ALONE: tl.constexpr,
    METER: tl.constexpr,
) -> None:
    """A label or an index out of range gets a weight of NaN, which spoils the loss and stops the commit."""
    row, live = program_rows(tl.program_id(0), rows, ROWS)
    label, slot = tl.load(labels + row), _slots(index, row, given)
    counted = live & (label != ignore_index)
    has_targets = (given & TARGETS) != 0
    no_slot = only_if(has_targets, (slot < 0) | (slot >= num_targets))
    sound = counted & (label >= 0) & (label < classes) & ~no_slot
    y = tl.where(sound, label, -1).to(tl.int32)
    before = tl.load(targets + slot, only_if(has_targets, sound), other=1.0)
    weight = tl.load(weights + y, only_if((given & WEIGHT) != 0, sound), other=1.0)
    weight = tl.where(sound, weight, tl.where(counted, float("nan"), 0.0))

    address, authors = logits + row * row_stride, rule == SOCRATES_AUTHORS
    s = scan_rows(address, classes, stride, tl.where(authors, y, -1), 1.0, GROUP, BLOCK, SLOTS, ALIGNED)
    z_y = load(address + y.to(tl.int64) * stride, sound)
    z_u = load(address + classes.to(tl.int64) * stride, only_if(idk != 0, live))
    p = probabilities(s, z_y, tl.where(rule == FOCAL, -INF, z_u))
    terms, t = apply_rule(p, before, rule, gamma, momentum, step, log_reward)

    # An ignored row gives 0 whatever it holds, and so does a zero weight times an infinite loss.
    scale = tl.where(counted & (terms.loss != terms.loss), float("nan"), weight)
    row_loss = tl.where(scale == 0, 0.0, scale * terms.loss)
    _save(saved + row, rows, p, terms, scale, live)
    put(saved + row, rows, LABEL, y, live)
    put(saved + row, rows, RIVAL, tl.where(authors, s.rival, -1), live)
    tl.store(loss + row, row_loss, only_if(reduction == NONE, live))
    if METER:
        put_scan(scanned + row, rows, s, z_y, z_u, live)

    moves = only_if(has_targets, sound & (tl.abs(terms.loss) < INF))
    total, total_weight = tl.sum(row_loss.to(tl.float64)), tl.sum(weight.to(tl.float64))
    if ALONE:
        _reduce(loss, saved, rows, reduction, total, total_weight)
        tl.debug_barrier()
        tl.store(targets + slot, t, only_if(total_weight == total_weight, moves))
    else:
        tl.store(pending + row, tl.where(moves, t, float("nan")), only_if(has_targets, live))
        tl.store(pending + rows + 2 * tl.program_id(0).to(tl.int64), total)
        tl.store(pending + rows + 2 * tl.program_id(0).to(tl.int64) + 1, total_weight)


@Kernel
def finish_loss(
    pending: tl.tensor,
    index: tl.tensor,
    targets: tl.tensor,
    loss: tl.tensor,
    saved: tl.tensor,
    rows: tl.int64,
    parts: tl.int64,
    num_targets: tl.int64,
    given: tl.int32,
    reduction: tl.int32,
    BLOCK: tl.constexpr,
) -> None:
    """`pending` holds each row's new target or NaN, then the two sums of each of `parts` programs.

    Every program adds all the parts, in one fixed order, and commits its share of the targets.
    """
    total, weight = tl.zeros((BLOCK,), tl.float64), tl.zeros((BLOCK,), tl.float64)
    first = tl.zeros((), tl.int64)
    while first < parts:
        part = first + tl.arange(0, BLOCK)
        total += tl.load(pending + rows + 2 * part, part < parts, other=0.0)
        weight += tl.load(pending + rows + 2 * part + 1, part < parts, other=0.0)
        first += BLOCK
    total_loss, total_weight = tl.sum(total), tl.sum(weight)
    if tl.program_id(0) == 0:
        _reduce(loss, saved, rows, reduction, total_loss, total_weight)

    block = tl.program_id(0)
    while (block.to(tl.int64) * BLOCK < rows) & ((given & TARGETS) != 0) & (total_weight == total_weight):
        row, live = program_rows(block, rows, BLOCK)
        t, slot = tl.load(pending + row), _slots(index, row, given)
        tl.store(targets + slot, t.to(tl.float32), live & (t == t) & (slot >= 0) & (slot < num_targets))
        block += tl.num_programs(0)
