"""The forward pass that all the losses share.

Every row must read t as it was before the batch, and programs run in any order. So `loss_rows` changes no
target, and `commit_loss` stores them. A batch that fits one program needs only a barrier between the two.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from socrates_kernels.gpu.any_scan import idk_logit, label_logit, scan
from socrates_kernels.gpu.arithmetic import INF, only_if, weighted
from socrates_kernels.gpu.commit import NONE, Results, reduce_loss
from socrates_kernels.gpu.labels import BatchTensors, Labels, LabelSettings, read_labels
from socrates_kernels.gpu.launch import Int32, Kernel
from socrates_kernels.gpu.mixed import add_other, smooth
from socrates_kernels.gpu.rows import Layout, load_column, program_rows, row_address
from socrates_kernels.gpu.rules import (
    Probabilities,
    Rule,
    Terms,
    apply_rule,
    move_target,
    probabilities,
    target_source,
)
from socrates_kernels.gpu.scan import Scan
from socrates_kernels.gpu.split import Parts
from socrates_kernels.gpu.words import (
    AT_LABEL,
    FACTOR_WORDS,
    LABEL,
    PEAK,
    SCALE,
    OptionalLines,
    Words,
    store_factor,
    store_line,
    store_scan,
)


class Settings(NamedTuple):
    """A `LossSpec`, as the kernel takes it."""

    rule: Rule
    label_settings: LabelSettings
    lines: OptionalLines
    reduction: Int32
    first_column: Int32  # Of this process's shard, from which the saved columns count.


class Steps(NamedTuple):
    """The steps that are compiled into `loss_rows` only when wanted."""

    soft: bool  # Smoothed or mixed labels.
    mixed: bool
    metered: bool
    commits: bool  # Whether it also does the work of `commit_loss`, as a single program can.


class RowResults(NamedTuple):
    """What the rule gives for each row, before the class weight is applied."""

    p: Probabilities
    terms: Terms
    at_other: tl.tensor  # The gradient at the second of two mixed labels.
    t: tl.tensor  # The moved target.


@triton.jit
def _row_results(
    address: tl.tensor,
    layout: Layout,
    s: Scan,
    z_y: tl.tensor,
    z_u: tl.tensor,
    labels: Labels,
    rule: Rule,
    STEPS: tl.constexpr,
) -> RowResults:
    z_u = tl.where(rule.uses_idk != 0, z_u, -INF)
    p = probabilities(s, z_y, z_u)
    source, not_source = target_source(p, rule)
    if STEPS.mixed:
        p_other = probabilities(s, load_column(address, layout, labels.other), z_u)
        added, _ = target_source(p_other, rule)
        source = tl.minimum(source + added, 1.0)
        not_source = tl.maximum(not_source - added, 0.0)
    t = move_target(labels.target, source, rule)
    not_t = move_target(1 - labels.target, not_source, rule)

    terms = apply_rule(p, t, not_t, rule)
    at_other = terms.at_y
    if STEPS.soft:
        terms = smooth(terms, p, s, labels, layout.classes)
    if STEPS.mixed:
        other = apply_rule(p_other, t, not_t, rule)
        terms, at_other = add_other(terms, other, p, p_other.y, s, labels, layout.classes)
    return RowResults(p, terms, at_other, t)


@triton.jit
def _save(
    words: Words,
    settings: Settings,
    results: RowResults,
    labels: Labels,
    rival: tl.tensor,
    weight: tl.tensor,
    classes: tl.tensor,
    TILE: tl.constexpr,
    STEPS: tl.constexpr,
) -> None:
    terms = results.terms
    lines = settings.lines
    first = settings.first_column if TILE.merged else 0
    factor = tl.where((tl.abs(terms.loss) < INF) | (weight == 0), weight, float("nan"))
    store_line(words, PEAK, results.p.peak, TILE)
    store_line(words, SCALE, weighted(factor, -terms.total * results.p.p_peak), TILE)
    store_line(words, LABEL, labels.y - first, TILE)
    store_line(words, AT_LABEL, weighted(factor, terms.at_y), TILE)
    if lines.at_idk != 0:
        store_line(words, lines.at_idk, weighted(factor, terms.at_u), TILE)
    if lines.rival != 0:
        store_line(words, lines.rival, rival - first, TILE)
        store_line(words, lines.rival + 1, weighted(factor, terms.at_k), TILE)
    if STEPS.soft:
        store_line(words, lines.floor, weighted(factor, labels.epsilon / classes), TILE)
    if STEPS.mixed:
        store_line(words, lines.other, labels.other, TILE)
        store_line(words, lines.other + 1, weighted(factor, results.at_other), TILE)


@Kernel
def loss_rows(
    first_program: tl.int32,
    logits: tl.tensor,
    layout: Layout,
    parts: Parts,
    batch: BatchTensors,
    num_targets: tl.int64,
    settings: Settings,
    out: Results,
    TILE: tl.constexpr,
    STEPS: tl.constexpr,
) -> None:
    """Scan each row, apply the rule and save what the gradient needs.

    A label or an index out of range gets a weight of NaN, which makes the loss NaN and stops the commit.
    """
    program = first_program + tl.program_id(0)
    row, live = program_rows(program, layout.rows, TILE)
    address = row_address(logits, layout, row)
    labels = read_labels(address, layout, batch, num_targets, settings.label_settings, row, live, STEPS.mixed)
    s = scan(address, layout, parts, row, labels.y, settings.rule.uses_rival != 0, 1.0, TILE, STEPS.soft)
    z_y = label_logit(address, layout, labels.y, TILE)
    z_u = idk_logit(address, layout, live, TILE)
    if STEPS.metered:
        z_true = load_column(address, layout, labels.true) if STEPS.mixed else z_y
        store_scan(Words(out.scanned + row, layout.rows, live), s, z_true, z_u, TILE)
    results = _row_results(address, layout, s, z_y, z_u, labels, settings.rule, STEPS)

    # An ignored row gives 0 whatever it holds, and so does a zero weight times an infinite loss.
    loss = results.terms.loss
    weight = tl.where((labels.y >= 0) & (loss != loss), float("nan"), labels.weight)
    row_loss = weighted(weight, loss)
    saved = Words(out.saved + FACTOR_WORDS + row, layout.rows, live)
    _save(saved, settings, results, labels, s.rival, weight, layout.classes, TILE, STEPS)
    tl.store(out.loss + row, row_loss, only_if(settings.reduction == NONE, live))

    moves = only_if(num_targets >= 0, (labels.y >= 0) & (tl.abs(loss) < INF))
    total = tl.sum(row_loss.to(tl.float64))
    total_weight = tl.sum(labels.weight.to(tl.float64))
    if STEPS.commits:
        reduce_loss(out, settings.reduction, total, total_weight)
        tl.debug_barrier()
        tl.store(batch.targets + labels.slot, results.t, only_if(total_weight == total_weight, moves))
    else:
        tl.store(out.moved + row, tl.where(moves, results.t, float("nan")), only_if(num_targets >= 0, live))
        tl.store(out.sums + 2 * program.to(tl.int64), total)
        tl.store(out.sums + 2 * program.to(tl.int64) + 1, total_weight)
        if program == 0:
            store_factor(out.saved, 1.0)
