"""Everything that the metrics take from one row, computed from the whole matrix of probabilities."""

from typing import NamedTuple

import torch
from torch import Tensor


class RowScores(NamedTuple):
    """The scores of N rows, each of shape (N,). The key of a score s is ln(s / (1 − s)).

    Attributes:
        prediction: The first largest real class.
        correct: Whether the prediction is the label.
        confidence: The prediction's probability among the real classes.
        confidence_key: The key of `confidence`.
        gap_key: The key of the largest probability minus the second largest.
        idk_key: The key of 1 − `p_idk`.
        nll: The label's negative log-probability among the real classes.
        brier: The Brier score over the real classes.
        p_idk: The probability of idk among all columns, or 0 without idk.
    """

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
    """Compute each row's prediction and scores, in the dtype of the logits.

    Args:
        logits: Shape (N, C).
        labels: The true classes, of shape (N,).
        idk: Whether the last column is idk.
        temperature: The positive number that divides the logits.

    Returns:
        A `RowScores`.
    """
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
    """Compute the log-odds of the p-norm score, max v / ‖v‖_p.

    Here v is the logits of the unmasked real classes, minus their mean.

    Args:
        logits: Shape (N, C).
        idk: Whether the last column is idk.
        p: The order of the norm.

    Returns:
        Shape (N,). A flat row gives −inf.
    """
    real = logits[:, :-1] if idk else logits
    masked = real == -torch.inf
    top, prediction = real.max(1, keepdim=True)
    z = (real - top).masked_fill(masked, 0)
    v_top = -(z / (~masked).sum(1, keepdim=True)).sum(1, keepdim=True)
    # The score is (1 + others)^(−1/p), whose complement would cancel near 1.
    others = (1 + z / v_top).abs().pow(p).masked_fill(masked, 0).scatter(1, prediction, 0).sum(1)
    return (-(others.log1p() / p).expm1().log()).masked_fill(v_top[:, 0] == 0, -torch.inf)
