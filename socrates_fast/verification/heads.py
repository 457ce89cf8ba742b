"""The fused heads against the oracle, through the public methods of a loss module."""

from collections.abc import Iterator, Sequence

import torch

from socrates_fast.verification.cases import Case
from socrates_fast.verification.engines import Engine
from socrates_fast.verification.findings import Finding
from socrates_fast.verification.losses import (
    ENTRIES,
    compare_step,
    criterion_for,
    loss_scale,
    oracle_loss,
    random_inputs,
)

_ROWS = 64


def check_head(case: Case, engines: Sequence[Engine], name: str) -> Iterator[Finding]:
    """Check `criterion.linear`. Its input is the identity, so its weight is the case's first rows."""
    logits = case.logits[:_ROWS].nan_to_num(neginf=-60_000.0)
    case = Case(logits, case.labels[:_ROWS], case.kinds)
    has_targets = ENTRIES[name].has_targets
    labels, index, targets, class_weight, upstream = random_inputs(case, name, True, False, {})
    exact = logits.double().requires_grad_()
    moved = targets.double()
    loss = oracle_loss(name, exact, labels, *[moved, index] * has_targets, weight=class_weight)
    expected = [loss, *torch.autograd.grad(loss, exact, upstream.double()), moved]
    scale = loss_scale(expected[1], logits.dtype)
    for engine in engines:
        device = engine.device
        criterion = criterion_for(name, len(targets), weight=class_weight, backend=engine.backend).to(device)
        moved = criterion.targets.copy_(targets) if has_targets else targets
        weight = logits.T.to(device).contiguous().requires_grad_()
        hidden = torch.eye(len(logits), dtype=logits.dtype, device=device)
        with engine.selected():
            loss = criterion.linear(hidden, weight, labels.to(device), *[index.to(device)] * has_targets)
            (gradient,) = torch.autograd.grad(loss, weight, scale * upstream.to(device))
        got = [loss, gradient.T, moved]
        yield from compare_step(case, engine, "linear head", got, expected, scale, has_targets)
