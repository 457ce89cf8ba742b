"""The reference backend's scan: the oracle's row scores, put into a tally with plain torch ops."""

from collections.abc import Collection

import torch
from torch import Tensor

from socrates_fast.metrics.inputs import has_softmax
from socrates_fast.reference import row_scores
from socrates_kernels.interface import KEY_RANGE, LAST_ROW, Field, Tally

_CHUNK = 1 << 20  # Elements at a time: the oracle makes several float64 copies of what it is given.
_KEYS = ("confidence_key", "gap_key", "idk_key")
# Adding this rounds a float64 key to a multiple of 2^-36. Scores that differ only in how their sums were
# rounded then tie, as the vote counts (7, 2, 1) and (7, 3, 0) of a forest must.
_KEY_GRID = 1.5 * 2.0**16


def bin_of(confidence: Tensor, bins: int, slack: float = 0.0) -> Tensor:
    """Bins are closed on the right, and their edges are rounded to the confidence's own dtype."""
    edges = (torch.arange(1, bins, dtype=torch.float64, device="cpu") / bins).to(confidence.dtype)
    return torch.bucketize(confidence.contiguous(), edges.to(confidence.device) * (1 + slack))


def score_rows(
    logits: Tensor,
    labels: Tensor | None,
    idk: bool,
    temperature: float,
    tally: Tally,
    first_row: int,
    keep: Collection[Field],
) -> dict[Field, Tensor]:
    """`Kernels.score_rows`. Fields are float64 if the logits are."""
    labels = logits.new_zeros(len(logits), dtype=torch.int64) if labels is None else labels
    faulty = torch.stack([~has_softmax(logits, idk), (labels < 0) | (labels >= logits.shape[1] - idk)])
    marks = LAST_ROW - first_row - torch.arange(len(logits), device=logits.device)
    tally.faults.copy_(torch.maximum(tally.faults, (faulty * marks).amax(1).to(tally.words.device)))
    return add_rows(logits, labels, idk, temperature, tally, ~faulty.any().expand(len(logits)), keep)


def add_rows(
    logits: Tensor,
    labels: Tensor,
    idk: bool,
    temperature: float,
    tally: Tally,
    counted: Tensor,
    keep: Collection[Field] = (),
) -> dict[Field, Tensor]:
    """Add the `counted` rows to the tally, and return the fields to `keep` of all rows."""
    step, dtype = max(1, _CHUNK // logits.shape[1]), torch.promote_types(logits.dtype, torch.float32)
    device, kept = tally.words.device, []
    for outputs, y, counts in zip(logits.split(step), labels.split(step), counted.split(step), strict=True):
        z, y, counts = outputs.to(device).double(), y.to(device), counts.to(device)
        rows = row_scores(z, y, idk=idk, temperature=temperature)
        fields = {name: x.to(dtype) if x.is_floating_point() else x for name, x in rows._asdict().items()}
        if dtype == torch.float64:
            fields |= {name: (fields[name] + _KEY_GRID) - _KEY_GRID for name in _KEYS}
        kept.append([fields[name] for name in keep])

        if tally.bins:
            _add_confidence(tally, 0, rows.confidence, rows.correct, counts, dtype)
        if tally.full:
            values = torch.stack([rows.nll, rows.brier, rows.p_idk])
            tally.totals[:3].add_(values.masked_fill(~counts, 0).sum(1))
        if tally.full and idk:
            rival = row_scores(z, y, idk=False, temperature=temperature)
            _add_confidence(tally, 1, rival.confidence, rival.correct, counts, dtype)
        if tally.resolution:
            for score, name in enumerate(_KEYS[: 2 + idk]):
                _add_key(tally, score, fields[name], rows.correct, counts)
    columns = zip(*kept, strict=True)
    return {name: torch.cat(parts).to(logits.device) for name, parts in zip(keep, columns, strict=True)}


def _add_confidence(
    tally: Tally, convention: int, confidence: Tensor, correct: Tensor, counted: Tensor, dtype: torch.dtype
) -> None:
    confidence = confidence.masked_fill(~counted, 0)
    place = bin_of(confidence.to(dtype), tally.bins, tally.slack)
    tally.totals.index_add_(0, 3 + convention * tally.bins + place, confidence)
    tally.counts.index_add_(0, (2 * convention + correct) * tally.bins + place, counted.long())


def _add_key(tally: Tally, score: int, key: Tensor, correct: Tensor, counted: Tensor) -> None:
    (low, high), resolution = KEY_RANGE, tally.resolution
    place = (key.double().masked_fill(~counted, 0) - low) * resolution / (high - low)
    slot = (2 * score + correct) * resolution + place.clamp(0, resolution - 1).long()
    tally.counts.index_add_(0, 4 * tally.bins + slot, counted.long())
