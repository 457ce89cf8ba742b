"""What a row reads beside its logits: its label or two, its weight and its target."""

from typing import NamedTuple

import triton
import triton.language as tl

from socrates_kernels.gpu.arithmetic import only_if
from socrates_kernels.gpu.launch import Float32, Float32s, Int64, Int64s
from socrates_kernels.gpu.rows import Layout, is_given, load_column


class BatchTensors(NamedTuple):
    """The types of an `interface.Batch`, which crosses into a kernel as it is."""

    labels: Int64s
    weight: Float32s
    targets: Float32s
    index: Int64s
    span: Int64
    other: Int64s
    shares: Float32s


class LabelSettings(NamedTuple):
    """The settings for labels that are class numbers."""

    ignore_index: Int64
    share: Float32  # 1 - smoothing, taken in float64
    smoothing: Float32


class Labels(NamedTuple):
    """Each row's labels y and `other`, or -1. Its loss is share L(y) + other_share L(other) + epsilon S."""

    y: tl.tensor
    other: tl.tensor
    share: tl.tensor
    other_share: tl.tensor
    epsilon: tl.tensor
    true: tl.tensor  # What the metrics take for the label.
    weight: tl.tensor  # 0 if the row is ignored, and NaN if its label or its index is out of range.
    slot: tl.tensor  # Where its running target is stored.
    target: tl.tensor


@triton.jit
def target_slot(batch: BatchTensors, sample: tl.tensor) -> tl.tensor:
    """Where each sample's running target is stored."""
    return tl.load(batch.index + sample) if is_given(batch.index) else sample


@triton.jit
def order_labels(
    address: tl.tensor, layout: Layout, label: tl.tensor, other: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """Order two mixed labels by logit, and ties by column, so that only the first can be the prediction."""
    z_label = load_column(address, layout, label)
    z_other = load_column(address, layout, other)
    swap = (other >= 0) & ((z_other > z_label) | ((z_other == z_label) & (other < label)))
    return tl.where(swap, other, label), tl.where(swap, label, other)


@triton.jit
def read_labels(
    address: tl.tensor,
    layout: Layout,
    batch: BatchTensors,
    num_targets: tl.tensor,
    label_settings: LabelSettings,
    row: tl.tensor,
    live: tl.tensor,
    MIXED: tl.constexpr,
) -> Labels:
    """Read and check each row's labels, class weight and target. `num_targets` is -1 if none is stored."""
    label = tl.load(batch.labels + row)
    counted = live & (label != label_settings.ignore_index)
    slot = target_slot(batch, row // batch.span if batch.span > 1 else row)
    has_targets = num_targets >= 0
    no_slot = only_if(has_targets, (slot < 0) | (slot >= num_targets))
    valid = counted & (label >= 0) & (label < layout.classes) & ~no_slot
    true = tl.where(valid, label, -1).to(tl.int32)
    target = tl.load(batch.targets + slot, only_if(has_targets, valid), other=1.0)
    weighed = only_if(is_given(batch.weight), valid)
    weight = tl.load(batch.weight + true, weighed, other=1.0)

    if MIXED:
        lower = tl.load(batch.other + row)
        lower = tl.where(valid & (lower >= 0) & (lower < layout.classes), lower, -1).to(tl.int32)
        higher_share = tl.load(batch.shares + 3 * row)
        lower_share = tl.load(batch.shares + 3 * row + 1, lower >= 0, other=0.0)
        epsilon = tl.load(batch.shares + 3 * row + 2)
        if is_given(batch.weight):
            weight *= higher_share
            weight += lower_share * tl.load(batch.weight + lower, lower >= 0, other=0.0)
            weight += epsilon * tl.load(batch.weight + layout.classes)
        y, other = order_labels(address, layout, true, lower)
        share = tl.where(y == true, higher_share, lower_share)
        other_share = tl.where(y == true, lower_share, higher_share)
    else:
        y = true
        other = tl.full(row.shape, -1, tl.int32)
        other_share = tl.full(row.shape, 0, tl.float32)
        share = other_share + label_settings.share
        epsilon = other_share + label_settings.smoothing
    weight = tl.where(valid, weight, tl.where(counted, float("nan"), 0.0))
    return Labels(y, other, share, other_share, epsilon, true, weight, slot, target)
