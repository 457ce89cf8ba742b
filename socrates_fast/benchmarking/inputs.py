"""The tensors that every contender of a case is given."""

import torch
import torch.nn.functional as F
from torch import Tensor

from socrates_fast.benchmarking.cases import Case


def batch(rows: int, columns: int, dtype: torch.dtype, device: torch.device | str) -> tuple[Tensor, Tensor]:
    """`logits_and_labels` of a matrix."""
    return logits_and_labels(Case("loss", (rows, columns), dtype), device)


def logits_and_labels(case: Case, device: torch.device | str) -> tuple[Tensor, Tensor]:
    """Logits with an idk column, and labels that about three predictions in four get right."""
    generator = torch.Generator(device).manual_seed(0)
    logits = torch.empty(case.shape, dtype=case.dtype, device=device).normal_(0, 3, generator=generator)
    predictions = logits.narrow(case.class_dim, 0, case.columns - 1).max(case.class_dim).indices
    guesses = torch.randint(case.columns - 1, predictions.shape, device=device, generator=generator)
    right = torch.rand(predictions.shape, device=device, generator=generator) < 0.75
    return logits, torch.where(right, predictions, guesses)


def head_inputs(case: Case, device: torch.device) -> tuple[Tensor, Tensor, Tensor]:
    """Hidden states, a weight that makes logits of unit variance from them, and labels."""
    *positions, width, columns = case.sizes
    generator = torch.Generator(device).manual_seed(0)
    hidden = torch.randn(*positions, width, dtype=case.dtype, device=device, generator=generator)
    weight = hidden.new_empty(columns, width).normal_(0, width**-0.5, generator=generator)
    return hidden, weight, torch.randint(columns - 1, positions, device=device, generator=generator)


def shuffled(samples: int, device: torch.device) -> Tensor:
    return torch.randperm(samples, device=device, generator=torch.Generator(device).manual_seed(0))


def mixed(labels: Tensor, classes: int) -> Tensor:
    """What mixup makes of a batch's labels."""
    own = F.one_hot(labels, classes).float()
    return own.lerp(own.roll(1, 0), 0.3)
