"""The losses and softmax against the oracle, through their public functions."""

import math
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from socrates_fast import losses, reference
from socrates_fast.verification.cases import Case
from socrates_fast.verification.engines import Engine
from socrates_fast.verification.findings import TOLERANCES, Finding, relative_error

IGNORED = -100
# Rows with nothing larger are sums of terms that underflow in float32, and are judged only among the others.
_UNDERFLOW = 1e-30


class Loss(NamedTuple):
    fused: Callable[..., Tensor]
    oracle: Callable[..., Tensor]
    has_targets: bool = False
    idk: bool = True


def _warm_up(logits: Tensor, labels: Tensor, **options: Any) -> Tensor:
    criterion = losses.GamblersLoss(warmup_epochs=1, **options)
    criterion.set_epoch(0)
    return criterion(logits, labels)


def _warm_up_oracle(logits: Tensor, labels: Tensor, **options: Any) -> Tensor:
    return reference.focal_loss(logits[:, :-1], labels, gamma=0.0, **options)


LOSSES = {
    "socrates": Loss(losses.socrates_loss, reference.socrates_loss, has_targets=True),
    "socrates authors": Loss(
        partial(losses.socrates_loss, variant="authors"),
        partial(reference.socrates_loss, variant="authors"),
        has_targets=True,
    ),
    "sat": Loss(losses.sat_loss, reference.sat_loss, has_targets=True),
    "gamblers": Loss(losses.gamblers_loss, reference.gamblers_loss),
    "focal": Loss(losses.focal_loss, reference.focal_loss, idk=False),
    "warm-up": Loss(_warm_up, _warm_up_oracle),
}


def check_loss(
    case: Case, engines: Sequence[Engine], name: str, *, weighted: bool = False, **options: Any
) -> Iterator[Finding]:
    """The loss, the gradient and the moved targets of one of `LOSSES`, called with `options`."""
    loss, (rows, width), random = LOSSES[name], case.logits.shape, torch.Generator().manual_seed(0)
    labels = case.labels_for(loss.idk)
    if len(case.kinds) > 1:
        # After one row of each kind has counted, a row in every ten is ignored.
        labels[len(case.kinds) :: 10] = options.get("ignore_index", IGNORED)
    index = torch.randperm(rows + 3, generator=random)[:rows]
    before = (1.5 * torch.rand(rows + 3, generator=random)).clamp(max=1)  # A third are still at the start.
    weight = 0.5 + torch.rand(width - loss.idk, generator=random) if weighted else None
    upstream = 0.5 + torch.rand((rows,) if options.get("reduction") == "none" else (), generator=random)

    def run(function: Callable[..., Tensor], logits: Tensor, targets: Tensor, scale: float) -> list[Tensor]:
        device, logits = logits.device, logits.detach().requires_grad_()
        state = (targets, index.to(device)) if loss.has_targets else ()
        on_device = None if weight is None else weight.to(device)
        value = function(logits, labels.to(device), *state, weight=on_device, **options)
        return [value, *torch.autograd.grad(value, logits, (scale * upstream).to(value)), targets.cpu()]

    value, gradient, targets = run(loss.oracle, case.logits.double(), before.double(), 1.0)
    scale = _loss_scale(gradient, case.logits.dtype)
    for engine in engines:
        with engine.selected():
            fused = partial(loss.fused, backend=engine.backend)
            got = run(fused, case.on(engine.device), before.to(engine.device, copy=True), scale)
        yield from _compare(case, engine, name, "loss", got[0], value)
        yield from _compare(case, engine, name, "gradient", got[1], scale * gradient)
        if loss.has_targets:
            # The targets that no row names must stay as they were, so all of them are compared.
            error = relative_error(got[2], targets)
            yield Finding(
                engine.name, name, "targets", case.dtype, case.shape, error, TOLERANCES[got[2].dtype]
            )


def check_softmax(case: Case, engines: Sequence[Engine], temperature: float = 1.0) -> Iterator[Finding]:
    """The probabilities, and the gradient of a random weighting of them."""
    dtype, random = case.logits.dtype, torch.Generator().manual_seed(0)
    # Rounded first, so that the oracle and the kernels start from the same values.
    upstream = torch.randn(case.logits.shape, generator=random).to(dtype)
    if dtype == torch.float16:
        upstream *= 2.0 ** math.floor(math.log2(1024 * min(temperature, 1)))

    def run(function: Callable[..., Tensor], logits: Tensor) -> tuple[Tensor, ...]:
        logits = logits.detach().requires_grad_()
        value = function(logits, temperature=temperature)
        return value, *torch.autograd.grad(value, logits, upstream.to(value))

    expected = run(reference.softmax, case.logits.double())
    for engine in engines:
        with engine.selected():
            got = run(partial(losses.softmax, backend=engine.backend), case.on(engine.device))
        for quantity, actual, wanted in zip(("output", "gradient"), got, expected, strict=True):
            yield from _compare(case, engine, "softmax", quantity, actual, wanted)


def _loss_scale(gradient: Tensor, dtype: torch.dtype) -> float:
    """What a gradient scaler would settle on. Unscaled, most float16 gradients are too small to judge."""
    largest = float(gradient.nan_to_num(0, 0, 0).abs().max())
    if dtype != torch.float16 or not largest:
        return 1.0
    return 2.0 ** min(math.floor(math.log2(2**14 / largest)), 24)


def _compare(
    case: Case, engine: Engine, check: str, quantity: str, actual: Tensor, expected: Tensor
) -> Iterator[Finding]:
    actual, tolerance = actual.detach().cpu(), TOLERANCES[actual.dtype]
    parts: dict[str, Any] = {case.shape: ...}
    if expected.ndim and len(case.kinds) > 1:
        kinds = case.groups().items()
        parts |= {f"{case.shape} {kind}": rows for kind, rows in kinds if expected[rows].norm() > _UNDERFLOW}
    for name, rows in parts.items():
        error = relative_error(actual[rows], expected[rows])
        yield Finding(engine.name, check, quantity, case.dtype, name, error, tolerance)
