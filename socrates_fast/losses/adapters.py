"""The two changes that a dataset and a model need for a loss with running targets and an idk output."""

from collections.abc import Mapping
from typing import Any, TypeVar

import torch
from torch import nn
from torch.utils.data import Dataset, IterableDataset

Layer = TypeVar("Layer", bound=nn.Module)
_LAYERS: tuple[Any, ...] = (
    nn.Linear,
    *(nn.Conv1d, nn.Conv2d, nn.Conv3d),
    *(nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d),
)
_GEOMETRY = ("kernel_size", "stride", "padding", "dilation", "padding_mode")


class WithIndex(Dataset):
    """A dataset that adds each sample's position to it, for a loss with running targets.

    The position comes last in a tuple, or under "index" in a mapping. Wrap the training set after any
    `Subset` or split, so that positions run from 0 to its length.

    Args:
        dataset: Any dataset with a length.

    Raises:
        TypeError: The dataset is a stream.

    Example:
        >>> WithIndex([("image", 3), ("image", 5)])[1]
        ('image', 5, 1)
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
        sample = self.dataset[position]
        index = int(position) % len(self)
        if not isinstance(sample, Mapping):
            return (*sample, index) if isinstance(sample, tuple | list) else (sample, index)
        if "index" in sample:
            raise ValueError("the samples already have an 'index', which WithIndex would replace; rename it")
        return {**sample, "index": index}


def add_idk_output(linear: Layer) -> Layer:
    """Copy a classifier's last layer with one more output, for idk.

    The real classes keep their logits. The idk logit starts as their mean, so it is never the largest. For a
    Transformers model use `integrations.huggingface.add_idk_label`, which keeps its config in step.

    Args:
        linear: An `nn.Linear`, or a convolution with one group.

    Returns:
        The wider layer. The old one is unchanged.

    Raises:
        TypeError: It is another kind of layer.
        ValueError: The convolution has several groups.

    Example:
        >>> add_idk_output(nn.Conv2d(16, 20, 1))
        Conv2d(16, 21, kernel_size=(1, 1), stride=(1, 1))
    """
    kind = next((kind for kind in _LAYERS if isinstance(linear, kind)), None)
    if kind is None:
        raise TypeError(
            f"add_idk_output takes the model's last nn.Linear or convolution, not {type(linear).__name__}"
        )
    layer: Any = linear
    # On the meta device it draws no random numbers.
    settings: dict[str, Any] = {"bias": layer.bias is not None, "device": "meta"}
    if kind is nn.Linear:
        wider: Any = kind(layer.in_features, layer.out_features + 1, **settings)
    elif layer.groups != 1:
        raise ValueError(f"the convolution has {layer.groups} groups; one more output needs groups=1")
    else:
        names = [*_GEOMETRY, *["output_padding"] * layer.transposed]
        settings |= {name: getattr(layer, name) for name in names}
        wider = kind(layer.in_channels, layer.out_channels + 1, **settings)
    for name, outputs in (("weight", int(getattr(layer, "transposed", False))), ("bias", 0)):
        if (old := getattr(layer, name)) is not None:
            values = torch.cat([old, old.mean(outputs, keepdim=True)], outputs).detach()
            setattr(wider, name, nn.Parameter(values, old.requires_grad))
    return wider.train(layer.training)
