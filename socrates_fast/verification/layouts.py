"""A user's tensor in its own rank and strides, which decide how a kernel fetches its rows."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from socrates_fast import losses, metrics, reference
from socrates_fast.loss_table import LOSSES, LossEntry
from socrates_fast.verification.cases import Case
from socrates_fast.verification.engines import Engine
from socrates_fast.verification.findings import (
    METRIC_TOLERANCE,
    TOLERANCES,
    Finding,
    largest_error,
    relative_error,
)

_ALIGNMENT = 64  # elements
_LOSS_SCALE = 256.0  # Lifts float16 gradients out of underflow, and overflows none.


@dataclass(frozen=True)
class LaidOut(Case):
    """A case whose rows are those of `tensor`."""

    tensor: Tensor
    class_dim: int


def same_layout_on(tensor: Tensor, device: str) -> Tensor:
    """A copy of the memory that `tensor` spans, seen in the same way."""
    lead = tensor.storage_offset() % _ALIGNMENT
    span = 1 + sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    memory = tensor.as_strided((lead + span,), (1,), tensor.storage_offset() - lead).to(device, copy=True)
    return memory.as_strided(tensor.shape, tensor.stride(), lead)


def check_layout(case: LaidOut, engines: Sequence[Engine]) -> Iterator[Finding]:
    """Every loss, with a target for each sample, and the confidence, on the tensor itself."""
    shape = "x".join(map(str, case.tensor.shape))

    def finding(engine: Engine, check: str, quantity: str, error: float, tolerance: float) -> Finding:
        return Finding(engine.name, f"{check}, as laid out", quantity, case.dtype, shape, error, tolerance)

    for name, entry in LOSSES.items():
        if entry.function is None:
            continue
        expected = _step(reference, entry, case, case.tensor.double())
        for engine in engines:
            with engine.selected():
                got = _step(
                    losses, entry, case, same_layout_on(case.tensor, engine.device), backend=engine.backend
                )
            for quantity, actual in got.items():
                error = relative_error(actual, expected[quantity])
                yield finding(engine, name, quantity, error, TOLERANCES[actual.dtype])

    confidence = reference.row_scores(case.logits.double(), case.labels, idk=False).confidence
    for engine in engines:
        with engine.selected():
            logits = same_layout_on(case.tensor, engine.device)
            scores = metrics.scores(logits, idk=False, class_dim=case.class_dim, backend=engine.backend)
        error = largest_error(scores.confidence.flatten(), confidence)
        yield finding(engine, "metrics", "scores", error, METRIC_TOLERANCE)


def _step(
    home: ModuleType, entry: LossEntry, case: LaidOut, logits: Tensor, **options: Any
) -> dict[str, Tensor]:
    leaf = logits.detach().requires_grad_()
    labels = case.labels_for(entry.idk).view(leaf.select(case.class_dim, 0).shape).to(leaf.device)
    dtype = torch.promote_types(leaf.dtype, torch.float32)
    targets = torch.linspace(0.2, 1, len(labels)).to(leaf.device, dtype)
    state = (targets, torch.arange(len(labels), device=leaf.device)) if entry.has_targets else ()
    function = getattr(home, str(entry.function))
    loss = function(
        leaf, labels, *state, class_dim=case.class_dim, reduction="none", **entry.arguments, **options
    )
    (gradient,) = torch.autograd.grad(_LOSS_SCALE * loss.sum(), leaf)
    results = {"loss": loss.flatten(), "gradient": gradient.movedim(case.class_dim, -1).flatten(0, -2)}
    return results | {"targets": targets} if entry.has_targets else results
