"""Data sets known by name: scikit-learn's digits, and five that torchvision reads."""

import http.client
import sys
from contextlib import redirect_stdout
from typing import Any

import numpy as np
import torch

from socrates_fast.training.data.images import Size
from socrates_fast.training.data.splits import FileSplit, Source, Split, TensorSplit

_DIGITS = [str(digit) for digit in range(10)]
_TORCHVISION = {
    "cifar10": "CIFAR10",
    "cifar100": "CIFAR100",
    "svhn": "SVHN",
    "food101": "Food101",
    "fashion-mnist": "FashionMNIST",
}


def load_named(name: str, root: str, download: bool, size: Size | None) -> Source:
    """Load a named data set from the folder `root`, and `download` it if allowed and missing."""
    if name == "digits":
        from sklearn.datasets import load_digits

        digits = load_digits()
        pixels = (digits.images[..., None] * (255 / 16)).round().astype(np.uint8)
        return Source(_DIGITS, TensorSplit.of(pixels, digits.target, size))
    train, test = (_open(name, root, download, split) for split in ("train", "test"))
    classes = _DIGITS if name == "svhn" else list(train.classes)
    return Source(classes, _split(name, train, size), test=_split(name, test, size))


def _open(name: str, root: str, download: bool, split: str) -> Any:
    from torchvision import datasets

    which = {"split": split} if name in ("svhn", "food101") else {"train": split == "train"}
    try:
        with redirect_stdout(sys.stderr):
            return getattr(datasets, _TORCHVISION[name])(root, download=download, **which)
    except (RuntimeError, OSError, EOFError, http.client.HTTPException) as error:
        if download:
            raise OSError(
                f"cannot download {name} into {root}: {error}. If you have its files, give --data-dir"
            ) from error
        raise OSError(f"{name} is missing or damaged in {root}; give --data-dir or --download") from error


def _split(name: str, dataset: Any, size: Size | None) -> Split:
    if name == "food101":
        # The public interface decodes an image for each label that it gives.
        files = dataset._image_files
        shape = (3, *(size or (224, 224)))
        return FileSplit(torch.tensor(dataset._labels), shape, files, files[0].parents[1])
    if name == "svhn":
        return TensorSplit.of(dataset.data.transpose(0, 2, 3, 1), dataset.labels, size)
    if name == "fashion-mnist":
        return TensorSplit.of(dataset.data.numpy()[..., None], dataset.targets.numpy(), size)
    return TensorSplit.of(dataset.data, dataset.targets, size)
