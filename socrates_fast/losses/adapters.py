"""The two changes that a dataset and a model need for a loss with running targets and an idk output."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import nn
from torch.utils.data import Dataset, IterableDataset


class WithIndex(Dataset):
    """Adds each sample's position to it: last in a tuple, or under "index" in a mapping.

    Wrap the training set after any `Subset` or split, so that positions run from 0 to its length.
    """

    def __init__(self, dataset: Any) -> None:
        if isinstance(dataset, IterableDataset) or not hasattr(dataset, "__len__"):
            raise TypeError(
                f"WithIndex needs a dataset with a length and fixed positions, not {type(dataset).__name__}; "
                "a stream must yield a stable index of its own"
            )
        self.dataset = dataset

    def __len__(self) -> int:
        return len(self.dataset)

    def __getitem__(self, position: int) -> Any:
        sample, index = self.dataset[position], int(position) % len(self)
        if not isinstance(sample, Mapping):
            return (*sample, index) if isinstance(sample, tuple | list) else (sample, index)
        if "index" in sample:
            raise ValueError("the samples already have an 'index', which WithIndex would replace; rename it")
        return {**sample, "index": index}


def add_idk_output(linear: nn.Linear) -> nn.Linear:
    """A copy of a classifier's last layer with one more output, for idk.

    The real classes keep their logits. The idk logit starts as their mean, so it is never the largest.
    """
    if not isinstance(linear, nn.Linear):
        raise TypeError(f"add_idk_output takes the model's last nn.Linear, not {type(linear).__name__}")
    # Made without storage, so that it draws nothing from the random generator.
    wider = nn.Linear(linear.in_features, linear.out_features + 1, linear.bias is not None, device="meta")
    for name in ("weight", "bias"):
        if (old := getattr(linear, name)) is not None:
            values = torch.cat([old, old.mean(0, keepdim=True)]).detach()
            setattr(wider, name, nn.Parameter(values, old.requires_grad))
    return wider.train(linear.training)
