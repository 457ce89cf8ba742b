"""The vote over an input's views, one input at a time."""

from typing import NamedTuple

import torch
from torch import Tensor


class Vote(NamedTuple):
    label: Tensor
    votes: Tensor
    min_confidence: Tensor
    min_gap: Tensor
    gap_at_min_confidence: Tensor


def vote(view_logits: Tensor, *, idk: bool, temperature: float = 1.0) -> Vote:
    """The majority label of (views, n, columns) logits, and the least scores over the views that gave it."""
    real = view_logits[..., :-1] if idk else view_logits
    q = (real.double() / temperature).softmax(-1)
    confidence, second = q.topk(2).values.unbind(-1)
    gap = confidence - second

    rows = []
    for row, given in enumerate(real.argmax(-1).T.tolist()):
        label = max(given, key=given.count)  # the first of equals, so the earliest view breaks a tie
        majority = [view for view, other in enumerate(given) if other == label]
        least = majority[int(confidence[majority, row].argmin())]
        rows.append((label, len(majority), confidence[least, row], gap[majority, row].min(), gap[least, row]))
    return Vote(*(torch.tensor(column) for column in zip(*rows, strict=True)))
