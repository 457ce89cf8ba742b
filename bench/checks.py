"""Each timed result against the float64 oracle: a fast wrong number stops the run."""

import math

import torch
from torch import Tensor

import socrates_fast as sf
from socrates_fast.backends import Backend
from socrates_fast.verification.findings import METRIC_TOLERANCE, TOLERANCES, relative_error

_CHUNK = {"cpu": 1 << 17, "cuda": 1 << 25}  # elements


def require(what: str, error: float, tolerance: float) -> float:
    if not error <= tolerance:
        raise SystemExit(f"{what} is off by {error:.3g}, and the tolerance is {tolerance:g}")
    return error


def check_loss(logits: Tensor, labels: Tensor, backend: Backend) -> float:
    """Check the loss, the targets and the gradient of every row, and return the gradient's error."""
    rows, leaf = len(logits), logits.detach().requires_grad_()
    criterion = sf.SocratesLoss(rows, backend=backend).to(logits.device)
    expected_targets = criterion.targets.uniform_().double()
    loss = criterion(leaf, labels, torch.arange(rows, device=logits.device))
    (gradient,) = torch.autograd.grad(loss, leaf)

    step, total, wrong, size = max(1, _CHUNK[logits.device.type] // logits.shape[1]), 0, 0, 0
    for z, y, t, actual in zip(
        *(x.split(step) for x in (logits, labels, expected_targets, gradient)), strict=True
    ):
        z = z.double().requires_grad_()
        part = sf.reference.socrates_loss(z, y, t, reduction="sum") / rows
        (expected,) = torch.autograd.grad(part, z)
        total += part.detach()
        wrong, size = wrong + (actual - expected).square().sum(), size + expected.square().sum()
    require("the loss", relative_error(loss, total), TOLERANCES[torch.float32])
    require("a target", relative_error(criterion.targets, expected_targets), TOLERANCES[torch.float32])
    return require("the gradient", math.sqrt(wrong / size), TOLERANCES[logits.dtype])


def check_metric(job: str, value: float, logits: Tensor, labels: Tensor) -> float:
    if job == "ece":
        expected = sf.calibration(logits, labels, idk=False, backend="reference").ece
    else:
        expected = sf.risk_coverage(logits, labels, idk=False, backend="reference").aurc
    return require(job, abs(value - expected), METRIC_TOLERANCE)
