"""How an error is measured, and how large it may be."""

from collections.abc import Iterable
from math import inf
from typing import NamedTuple

import torch
from torch import Tensor

# Relative L2 errors, by the result's dtype. A loss, a target and a key are float32 whatever the logits are.
TOLERANCES = {torch.float32: 1e-5, torch.float16: 1e-3, torch.bfloat16: 8e-3}
METRIC_TOLERANCE = 1e-6


class Finding(NamedTuple):
    """How far one result of one backend is from the oracle's.

    Attributes:
        backend: The backend, with its instruction set.
        check: What was run, such as `socrates` or `linear head`.
        quantity: Which of its results was compared, such as `gradient`.
        dtype: The logits' dtype.
        rows: The logits' shape, and the kind of row if only those were compared.
        error: The measured error.
        tolerance: The largest error that passes.
    """

    backend: str
    check: str
    quantity: str
    dtype: str
    rows: str
    error: float
    tolerance: float

    @property
    def passed(self) -> bool:
        """Whether the error is within the tolerance."""
        return self.error <= self.tolerance


def relative_error(actual: Tensor, expected: Tensor) -> float:
    """Return the relative L2 error of a result.

    Args:
        actual: The result. Each element may be off by the smallest normal number of its dtype.
        expected: The right values. Rows of them that are not finite are left out.

    Returns:
        The error. It is infinite if the shapes differ, or if a row is finite in only one of the two.
    """
    if actual.shape != expected.shape:
        return inf
    if not actual.numel():
        return 0.0
    dtype = actual.dtype
    rows = len(torch.atleast_1d(actual))
    actual, expected = (x.detach().cpu().double().reshape(rows, -1) for x in (actual, expected))
    # Zero times anything but a finite number is NaN. That is several times as fast as `isfinite`.
    finite, also_finite = ((0 * x).sum(1) == 0 for x in (expected, actual))
    if not torch.equal(finite, also_finite):
        return inf
    excess = (actual - expected).abs_().sub_(torch.finfo(dtype).tiny).clamp_(min=0)
    difference = excess.norm(dim=1)[finite].norm()
    return float(difference / expected.norm(dim=1)[finite].norm()) if difference else 0.0


def largest_error(actual: Tensor, expected: Tensor) -> float:
    """Return the largest absolute error. For values above 1, which have fewer decimals, it is relative."""
    if actual.shape != expected.shape:
        return inf
    actual = actual.cpu().double()
    expected = expected.cpu().double()
    error = ((actual - expected).abs() / expected.abs().clamp(min=1)).masked_fill(actual == expected, 0)
    return float(error.nan_to_num(inf, inf).max()) if error.numel() else 0.0


def worst(findings: Iterable[Finding]) -> list[Finding]:
    """Keep the largest error of each backend, check, quantity and dtype, and group them by backend."""
    kept: dict[str, dict[tuple[str, ...], Finding]] = {}
    for finding in findings:
        own = kept.setdefault(finding.backend, {})
        key = (finding.check, finding.quantity, finding.dtype)
        if key not in own or finding.error > own[key].error:
            own[key] = finding
    return [finding for own in kept.values() for finding in own.values()]
