"""Temperature scaling: the one number that minimises NLL on held-out predictions."""

import math
import warnings
from functools import cache

import torch
from torch import Tensor

from socrates_fast.metrics import Array, Kind, scores
from socrates_fast.metrics.inputs import as_labels, as_logits

LOWEST, HIGHEST = 1e-4, 1e4
_CHUNK_ELEMENTS = 1 << 18


@torch.no_grad()
def fit_temperature(logits: Array, labels: Array, *, idk: bool, kind: Kind = "logits") -> float:
    """The temperature T in [1e-4, 1e4] that minimises the NLL of softmax(logits / T) over the real classes.

    NLL is convex in 1 / T, so this finds the one root of its slope, and NLL is never worse than at T = 1.
    Where there is no optimum it warns, and returns 1 if every row is right, or else the nearer limit.
    """
    from scipy.optimize import brentq

    logits = as_logits(logits, idk=idk, kind=kind)
    prediction = scores(logits, idk=idk).prediction
    real = logits[:, :-1] if idk else logits
    labels = as_labels(labels, *real.shape).to(real.device)
    if not len(labels):
        raise ValueError("there are no rows to fit a temperature to")
    top = real.gather(1, prediction[:, None]).double()
    deficit = top - real.gather(1, labels[:, None])
    possible = deficit.isfinite()
    if not possible.all():
        _warn(
            f"{int((~possible).sum())} rows give their label a probability of 0, which no temperature "
            "changes; the fit leaves them out"
        )
    total_deficit = deficit[possible].sum().item()
    if total_deficit == 0:
        _warn("every row is right, so NLL has no optimum and the temperature stays 1; fit on more rows")
        return 1.0

    @cache
    def slope(log_temperature: float) -> float:
        """The derivative of the summed NLL by 1 / T. It falls as T rises."""
        rows = max(1, _CHUNK_ELEMENTS // real.shape[1])
        chunks = zip(real.split(rows), top.split(rows), possible.split(rows), strict=True)
        temperature = math.exp(log_temperature)
        expected = sum(_expected_logit(part - peak, temperature)[keep].sum() for part, peak, keep in chunks)
        return total_deficit + float(expected)

    if slope(0.0) == 0:
        return 1.0
    limit = HIGHEST if slope(0.0) > 0 else LOWEST
    if slope(0.0) * slope(math.log(limit)) > 0:
        _warn(f"NLL still falls at the temperature limit of {limit:g}; do the labels belong to these rows?")
        return limit
    return math.exp(brentq(slope, 0.0, math.log(limit), xtol=1e-10))


def _expected_logit(shifted: Tensor, temperature: float) -> Tensor:
    q = (shifted / temperature).softmax(1)
    return (q * shifted.nan_to_num(neginf=0.0)).sum(1, keepdim=True)


def _warn(message: str) -> None:
    warnings.warn(message, stacklevel=4)
