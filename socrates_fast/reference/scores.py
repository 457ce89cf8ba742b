"""Everything that the metrics take from one row, computed from the whole matrix of probabilities."""

from typing import NamedTuple

import torch
from torch import Tensor


class RowScores(NamedTuple):
    """One value for each row. A key is ln(s / (1 − s)) of its score s."""

    prediction: Tensor
    correct: Tensor
    confidence: Tensor
    confidence_key: Tensor
    gap_key: Tensor
    idk_key: Tensor
    nll: Tensor
    brier: Tensor
    p_idk: Tensor


def row_scores(logits: Tensor, labels: Tensor, *, idk: bool, temperature: float = 1.0) -> RowScores:
    """Score each row in the logits' own dtype. Without `idk`, p_idk is 0."""
    real = logits[:, :-1] if idk else logits
    prediction = real.argmax(1)
    columns = torch.arange(real.shape[1], device=real.device)
    is_top = columns == prediction[:, None]
    is_label = columns == labels[:, None]
    top = real.amax(1)
    z = (real - top[:, None]) / temperature
    z_u = (logits[:, -1] - top) / temperature if idk else torch.full_like(top, -torch.inf)

    others = z.masked_fill(is_top, -torch.inf)
    second = others.amax(1)
    log_others = others.logsumexp(1)
    log_sum = log_others.exp().log1p()
    log_q = z - log_sum[:, None]
    return RowScores(
        prediction=prediction,
        correct=prediction == labels,
        confidence=1 / z.exp().sum(1),
        confidence_key=-log_others,
        # 1 − gap is twice the second probability plus the others below it.
        gap_key=(-second.expm1()).log() - torch.logaddexp(log_others, second),
        idk_key=log_sum - z_u,
        nll=-log_q.masked_fill(~is_label, 0).sum(1),
        brier=torch.where(is_label, log_q.expm1(), log_q.exp()).square().sum(1),
        p_idk=(z_u - log_sum).sigmoid(),
    )


def pnorm_key(logits: Tensor, *, idk: bool, p: int = 5) -> Tensor:
    """The key of max v / ‖v‖_p, where v is the unmasked real classes' logits minus their mean."""
    real = logits[:, :-1] if idk else logits
    masked = real == -torch.inf
    top, prediction = real.max(1, keepdim=True)
    z = (real - top).masked_fill(masked, 0)
    v_top = -(z / (~masked).sum(1, keepdim=True)).sum(1, keepdim=True)
    # The score is (1 + others)^(−1/p), whose complement would cancel near 1.
    others = (1 + z / v_top).abs().pow(p).masked_fill(masked, 0).scatter(1, prediction, 0).sum(1)
    return (-(others.log1p() / p).expm1().log()).masked_fill(v_top[:, 0] == 0, -torch.inf)
