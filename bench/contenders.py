"""What is timed: each job done by this package and by its rivals, on the same inputs."""

from collections.abc import Callable
from importlib.util import find_spec

import torch
import torch.nn.functional as F
from torch import Tensor

import socrates_fast as sf
from socrates_fast.backends import Backend

Contenders = dict[str, Callable[[], object]]
BINS = 15


def batch(rows: int, columns: int, dtype: torch.dtype, device: str) -> tuple[Tensor, Tensor]:
    """Logits with an idk column, and labels that about three predictions in four get right."""
    generator = torch.Generator(device).manual_seed(0)
    logits = torch.empty(rows, columns, dtype=dtype, device=device).normal_(0, 3, generator=generator)
    guesses = torch.randint(columns - 1, (rows,), device=device, generator=generator)
    right = torch.rand(rows, device=device, generator=generator) < 0.75
    return logits, torch.where(right, logits[:, :-1].argmax(1), guesses)


def formula(logits: Tensor, labels: Tensor, targets: Tensor, index: Tensor) -> Tensor:
    """The Socrates loss as a careful user would write it: one softmax, and α outside autograd."""
    log_p = logits.log_softmax(1, dtype=torch.float32)
    log_y, log_u = log_p.gather(1, labels[:, None])[:, 0], log_p[:, -1]
    p_y = log_y.exp()
    with torch.no_grad():
        alpha = log_p.scatter(1, labels[:, None], -torch.inf).amax(1).exp() - log_u.exp()
        t = targets[index].lerp(p_y, 0.1)
        targets[index] = t
    return -((1 - p_y) ** 2 * (t * log_y + alpha * (1 - t) * log_u)).mean()


def loss_functions(labels: Tensor, backend: Backend) -> dict[str, Callable[[Tensor], Tensor]]:
    rows, device = len(labels), labels.device
    index, targets = torch.randperm(rows, device=device), torch.ones(rows, device=device)
    criterion, meter = sf.SocratesLoss(rows, backend=backend).to(device), sf.Meter(idk=True)
    torch.compiler.reset()  # Every shape gets code of its own, however many came before.
    compiled = torch.compile(formula, dynamic=False)
    return {
        "fused": lambda logits: criterion(logits, labels, index),
        "metered": lambda logits: criterion(logits, labels, index, meter=meter),
        "eager": lambda logits: formula(logits, labels, targets, index),
        "compiled": lambda logits: compiled(logits, labels, targets, index),
        "cross_entropy": lambda logits: F.cross_entropy(logits, labels),
    }


def losses(logits: Tensor, labels: Tensor, backend: Backend = "auto") -> Contenders:
    """Forward plus backward. "copy" goes to memory that is already there, which no loss can count on."""
    leaf, spare = logits.detach().requires_grad_(), torch.empty_like(logits)

    def step(loss: Callable[[Tensor], Tensor]) -> Callable[[], None]:
        def run() -> None:
            loss(leaf).backward()
            leaf.grad = None

        return run

    contenders: Contenders = {name: step(loss) for name, loss in loss_functions(labels, backend).items()}
    contenders["copy"] = lambda: spare.copy_(logits)
    if logits.is_cuda and find_spec("liger_kernel"):
        from liger_kernel.ops.cross_entropy import LigerCrossEntropyFunction as Liger

        # It writes the gradient over its logits. `backward` would copy that, which would be unfair to it.
        own = logits.clone().requires_grad_()
        contenders["liger"] = lambda: torch.autograd.grad(Liger.apply(own, labels, None)[0], own)
    return contenders


def calibration_errors(logits: Tensor, labels: Tensor, backend: Backend = "auto") -> Contenders:
    """ECE over all the columns, so that no rival pays for slicing idk off."""
    from torchmetrics.functional.classification import multiclass_calibration_error

    def plain() -> float:
        confidence, prediction = logits.softmax(1, dtype=torch.float32).max(1)
        place = (confidence * BINS).ceil().long().clamp(1, BINS) - 1
        surplus = (prediction == labels).double() - confidence
        return surplus.new_zeros(BINS).index_add_(0, place, surplus).abs().sum().item() / len(labels)

    return {
        "fused": lambda: sf.calibration(logits, labels, idk=False, bins=BINS, backend=backend).ece,
        "torchmetrics": lambda: multiclass_calibration_error(
            logits, labels, logits.shape[1], BINS, validate_args=False
        ).item(),
        "eager": plain,
        "read": lambda: logits.sum().item(),
    }


def risk_coverage_curves(logits: Tensor, labels: Tensor, backend: Backend = "auto") -> Contenders:
    """The exact curve and its area."""

    def plain() -> float:
        confidence, prediction = logits.softmax(1, dtype=torch.float32).max(1)
        errors = (prediction != labels)[confidence.argsort(descending=True)].cumsum(0)
        return (errors / torch.arange(1, len(labels) + 1, device=labels.device)).mean().item()

    return {
        "fused": lambda: sf.risk_coverage(logits, labels, idk=False, backend=backend).aurc,
        "eager": plain,
        "read": lambda: logits.sum().item(),
    }


JOBS = {"loss": losses, "ece": calibration_errors, "curve": risk_coverage_curves}
