"""The tensors that every contender of a case is given."""

import torch
from torch import Tensor

from socrates_fast.benchmarking.cases import Case


def batch(rows: int, columns: int, dtype: torch.dtype, device: torch.device | str) -> tuple[Tensor, Tensor]:
    """Make a seeded matrix of logits, and labels that about three predictions in four get right.

    Args:
        rows: How many rows.
        columns: How many columns, idk included.
        dtype: The logits' dtype.
        device: Where to make them.
    """
    return logits_and_labels(Case("loss", (rows, columns), dtype), device)


def logits_and_labels(case: Case, device: torch.device | str) -> tuple[Tensor, Tensor]:
    """`batch` at a case's shape."""
    generator = torch.Generator(device).manual_seed(0)
    logits = torch.empty(case.shape, dtype=case.dtype, device=device).normal_(0, 3, generator=generator)
    predictions = logits.narrow(case.class_dim, 0, case.columns - 1).max(case.class_dim).indices
    guesses = torch.randint(case.columns - 1, predictions.shape, device=device, generator=generator)
    right = torch.rand(predictions.shape, device=device, generator=generator) < 0.75
    return logits, torch.where(right, predictions, guesses)


def head_inputs(case: Case, device: torch.device) -> tuple[Tensor, Tensor, Tensor]:
    """Make hidden states, a weight and labels.

    The logits have unit variance. With `case.peaked` they are like a trained language model's: labels and
    mean logits follow Zipf's law, and each label's logit is raised by up to 12.
    """
    *positions, width, columns = case.sizes
    generator = torch.Generator(device).manual_seed(0)
    hidden = torch.randn(*positions, width, dtype=case.dtype, device=device, generator=generator)
    weight = hidden.new_empty(columns, width).normal_(0, width**-0.5, generator=generator)
    if not case.peaked:
        return hidden, weight, torch.randint(columns - 1, positions, device=device, generator=generator)
    rank, lift = torch.rand(2, *positions, device=device, generator=generator)
    labels = (columns**rank).long().clamp(max=columns - 1) - 1
    hidden += 12 * lift[..., None] * weight[labels]
    # The first feature is constant, and stands in for a bias.
    hidden[..., 0] = 4
    weight[:, 0] = -torch.arange(1, columns + 1, device=device).log() / 4
    return hidden, weight, labels


def shuffled(samples: int, device: torch.device) -> Tensor:
    """Make a seeded index with each sample once."""
    return torch.randperm(samples, device=device, generator=torch.Generator(device).manual_seed(0))
