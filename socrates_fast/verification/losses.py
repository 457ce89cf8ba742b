"""The losses and softmax against the oracle, through their public functions."""

import math
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from socrates_fast import losses, reference
from socrates_fast.loss_table import LOSSES
from socrates_fast.losses import specs
from socrates_fast.losses.head import head_loss
from socrates_fast.rows import as_matrix
from socrates_fast.verification.cases import Case
from socrates_fast.verification.engines import Engine
from socrates_fast.verification.findings import TOLERANCES, Finding, relative_error

IGNORED = -100
# Rows with nothing larger are sums of terms that underflow in float32, and are judged only among the others.
_UNDERFLOW = 1e-30
_HEAD_ROWS = 64
_HEAD_OPTIONS = {"gamma": 2.0, "momentum": 0.9, "reward": 2.2}


class _Draws(NamedTuple):
    """What a loss takes besides a case's logits."""

    labels: Tensor
    slots: Tensor
    targets: Tensor
    weight: Tensor | None
    upstream: Tensor


def _fused_warm_up(logits: Tensor, labels: Tensor, **options: Any) -> Tensor:
    criterion = losses.GamblersLoss(warmup_epochs=1, **options)
    criterion.set_epoch(0)
    return criterion(logits, labels)


def _oracle_warm_up(logits: Tensor, labels: Tensor, **options: Any) -> Tensor:
    return reference.focal_loss(logits[:, :-1], labels, gamma=0.0, **options)


def _functions(name: str) -> tuple[Callable[..., Tensor], Callable[..., Tensor]]:
    """A loss's public function, and its twin in the oracle. Only a module offers the warm-up."""
    entry = LOSSES[name]
    if entry.function is None:
        return _fused_warm_up, _oracle_warm_up
    fused = partial(getattr(losses, entry.function), **entry.arguments)
    return fused, partial(getattr(reference, entry.function), **entry.arguments)


def check_loss(
    case: Case,
    engines: Sequence[Engine],
    name: str,
    *,
    weighted: bool = False,
    planar: bool = False,
    per_sample: bool = False,
    mixed: bool = False,
    **options: Any,
) -> Iterator[Finding]:
    """The loss, the gradient and the moved targets of one of `LOSSES`, called with `options`.

    The rows may be the pixels of `planar` logits, with a target `per_sample`, and their labels `mixed`.
    """
    fused, oracle = _functions(name)
    drawn = _draw(case, name, weighted, mixed, options)
    if planar:
        samples = len(case.as_planes("cpu"))
        index = drawn.slots[:samples] if per_sample else drawn.slots.view(samples, -1)
        labels = drawn.labels.unflatten(0, (samples, -1)).movedim(1, -1).contiguous()
        drawn = drawn._replace(labels=labels, slots=index)

    def run(function: Callable[..., Tensor], logits: Tensor, targets: Tensor, scale: float) -> list[Tensor]:
        device = logits.device
        leaf = logits.detach().requires_grad_()
        state = (targets, drawn.slots.to(device)) if LOSSES[name].has_targets else ()
        weight = None if drawn.weight is None else drawn.weight.to(device)
        rest = (drawn.labels.to(device), *state)
        # Only logits that nothing else holds are overwritten.
        value = function(leaf.clone() if options.get("overwrite") else leaf, *rest, weight=weight, **options)
        value = value.flatten() if value.ndim else value
        (gradient,) = torch.autograd.grad(value, leaf, (scale * drawn.upstream).to(value))
        return [value, as_matrix(gradient), targets.cpu()]

    def logits_on(device: str) -> Tensor:
        return case.as_planes(device) if planar else case.on(device)

    expected = run(oracle, logits_on("cpu").double(), drawn.targets.double(), 1.0)
    scale = _loss_scale(expected[1], case.logits.dtype)
    notes = {"planes": planar, "smoothing": options.get("label_smoothing"), "mixed labels": mixed}
    check = next((note for note, applies in notes.items() if applies), name)
    for engine in engines:
        targets = drawn.targets.to(engine.device, copy=True)
        with engine.selected():
            got = run(partial(fused, backend=engine.backend), logits_on(engine.device), targets, scale)
        yield from _compare_step(case, engine, check, got, expected, scale, LOSSES[name].has_targets)


def check_head(
    case: Case, engines: Sequence[Engine], name: str, reduction: str = "mean"
) -> Iterator[Finding]:
    """The fused head. With the identity as its input, its logits are its weight: the case's first rows."""
    logits = case.logits[:_HEAD_ROWS].nan_to_num(neginf=-60_000.0)
    case = Case(logits, case.labels[:_HEAD_ROWS], case.kinds)
    entry = LOSSES[name]
    drawn = _draw(case, name, True, False, {"reduction": reduction})
    options = {option: value for option, value in _HEAD_OPTIONS.items() if option in entry.options}
    exact = logits.double().requires_grad_()
    targets = drawn.targets.double()
    state = (targets, drawn.slots) if entry.has_targets else ()
    value = _functions(name)[1](
        exact, drawn.labels, *state, weight=drawn.weight, reduction=reduction, **options
    )
    expected = [value, *torch.autograd.grad(value, exact, drawn.upstream.double()), targets]
    scale = _loss_scale(expected[1], logits.dtype)
    for engine in engines:
        labels, index, targets, class_weight, upstream = (x.to(engine.device, copy=True) for x in drawn)  # type: ignore[union-attr]
        weight = logits.T.to(engine.device).contiguous().requires_grad_()
        hidden = torch.eye(len(logits), dtype=logits.dtype, device=engine.device)
        spec = specs.checked(name, IGNORED, reduction, **options)
        with engine.selected():
            own = targets if entry.has_targets else None
            value = head_loss(
                hidden, weight, None, labels, own, index, class_weight, spec, engine.backend, None
            )
            (gradient,) = torch.autograd.grad(value, weight, scale * upstream)
        got = [value, gradient.T, targets.cpu()]
        yield from _compare_step(case, engine, "linear head", got, expected, scale, entry.has_targets)


def _draw(case: Case, name: str, weighted: bool, mixed: bool, options: dict[str, Any]) -> _Draws:
    rows, width = case.logits.shape
    idk = LOSSES[name].idk
    random = torch.Generator().manual_seed(0)
    labels = case.labels_for(idk)
    index = torch.randperm(rows + 3, generator=random)[:rows]
    targets = (1.5 * torch.rand(rows + 3, generator=random)).clamp(max=1)  # A third are still at the start.
    weight = 0.5 + torch.rand(width - idk, generator=random) if weighted else None
    upstream = 0.5 + torch.rand((rows,) if options.get("reduction") == "none" else (), generator=random)
    if mixed:
        labels = _mix(labels, case.logits[:, : width - idk], random)
    elif len(case.kinds) > 1:
        # After one row of each kind has counted, a row in every ten is ignored.
        labels[len(case.kinds) :: 10] = options.get("ignore_index", IGNORED)
    return _Draws(labels, index, targets, weight, upstream)


def _mix(labels: Tensor, real: Tensor, random: torch.Generator) -> Tensor:
    """Mix each label with one of the three largest classes, where rivals meet. Some rows are smoothed too."""
    rows, classes = real.shape
    largest = real.float().topk(min(3, classes)).indices
    other = largest.gather(1, torch.randint(largest.shape[1], (rows, 1), generator=random))
    share = 0.05 + 0.9 * torch.rand(rows, 1, generator=random)
    mixed = torch.zeros(rows, classes).scatter_add(1, labels[:, None], share).scatter_add(1, other, 1 - share)
    # Smoothing over a masked class is infinite.
    smoothed = (torch.rand(rows, 1, generator=random) < 0.5) & real.isfinite().all(1, keepdim=True)
    return torch.where(smoothed, 0.9 * mixed + 0.1 / classes, mixed)


def _compare_step(
    case: Case,
    engine: Engine,
    check: str,
    got: Sequence[Tensor],
    expected: Sequence[Tensor],
    scale: float,
    has_targets: bool,
) -> Iterator[Finding]:
    """Each side is a loss, a gradient and the targets."""
    yield from _compare(case, engine, check, "loss", got[0], expected[0])
    yield from _compare(case, engine, check, "gradient", got[1], scale * expected[1])
    if has_targets:
        # The targets that no row names must stay as they were, so all of them are compared.
        error = relative_error(got[2], expected[2])
        yield Finding(engine.name, check, "targets", case.dtype, case.shape, error, TOLERANCES[got[2].dtype])


def check_softmax(case: Case, engines: Sequence[Engine], temperature: float = 1.0) -> Iterator[Finding]:
    """The probabilities, and the gradient of a random weighting of them."""
    dtype = case.logits.dtype
    random = torch.Generator().manual_seed(0)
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
    actual = actual.detach().cpu()
    tolerance = TOLERANCES[actual.dtype]
    parts: dict[str, Any] = {case.shape: ...}
    if expected.ndim and len(case.kinds) > 1:
        kinds = case.groups().items()
        parts |= {f"{case.shape} {kind}": rows for kind, rows in kinds if expected[rows].norm() > _UNDERFLOW}
    for name, rows in parts.items():
        error = relative_error(actual[rows], expected[rows])
        yield Finding(engine.name, check, quantity, case.dtype, name, error, tolerance)
