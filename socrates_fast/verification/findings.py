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
    """One error of one backend. `rows` says which logits gave it."""

    backend: str
    check: str
    quantity: str
    dtype: str
    rows: str
    error: float
    tolerance: float

    @property
    def passed(self) -> bool:
        return self.error <= self.tolerance


def relative_error(actual: Tensor, expected: Tensor) -> float:
    """The relative L2 error, after each element is allowed the smallest normal number of `actual`'s dtype.

    A row must be non-finite in both or in neither, and such rows are not compared further.
    """
    if actual.shape != expected.shape:
        return inf
    if not actual.numel():
        return 0.0
    dtype = actual.dtype
    rows = len(torch.atleast_1d(actual))
    actual, expected = (x.detach().cpu().double().reshape(rows, -1) for x in (actual, expected))
    finite = expected.isfinite().all(1)
    if not torch.equal(finite, actual.isfinite().all(1)):
        return inf
    difference = ((actual - expected)[finite].abs() - torch.finfo(dtype).tiny).clamp(min=0).norm()
    return float(difference / expected[finite].norm()) if difference else 0.0


def largest_error(actual: Tensor, expected: Tensor) -> float:
    """The largest absolute error; relative for a value above 1, where float32 has fewer decimal places."""
    if actual.shape != expected.shape:
        return inf
    actual = actual.cpu().double()
    expected = expected.cpu().double()
    error = ((actual - expected).abs() / expected.abs().clamp(min=1)).masked_fill(actual == expected, 0)
    return float(error.nan_to_num(inf, inf).max()) if error.numel() else 0.0


def worst(findings: Iterable[Finding]) -> list[Finding]:
    """The largest error of each backend, check, quantity and dtype, with a backend's findings together."""
    kept: dict[str, dict[tuple[str, ...], Finding]] = {}
    for finding in findings:
        own = kept.setdefault(finding.backend, {})
        key = (finding.check, finding.quantity, finding.dtype)
        if key not in own or finding.error > own[key].error:
            own[key] = finding
    return [finding for own in kept.values() for finding in own.values()]
