"""Held-out predictions: a model's float32 logits for the images of a split."""

import math
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor

from socrates_fast.training.data.splits import Split
from socrates_fast.training.models import Classifier
from socrates_fast.training.world import World


@contextmanager
def without_tf32() -> Iterator[None]:
    """Turn TF32 off for a while: it rounds float32 inputs to 10 bits, and is on by default on a GPU."""
    backends: Any = torch.backends
    cudnn = backends.cudnn
    matmul = backends.cuda.matmul
    with ExitStack() as restore:
        # An operator that has no precision of its own inherits theirs.
        for parent in (backends, cudnn):
            if parent.fp32_precision == "tf32":
                restore.callback(setattr, parent, "fp32_precision", "tf32")
                parent.fp32_precision = "none"
        # `allow_tf32` sets both of torch's ways to say this, and only `fp32_precision` can always be read.
        for switch, precision in ((cudnn, cudnn.conv.fp32_precision), (matmul, matmul.fp32_precision)):
            if precision == "tf32":
                restore.callback(setattr, switch, "allow_tf32", True)
                switch.allow_tf32 = False
        yield


@torch.no_grad()
def predict_split(model: Classifier, split: Split, world: World, batch_size: int, workers: int = 0) -> Tensor:
    """Return the logits of every row, on every rank. Each row goes through the model on one rank."""
    device = world.device
    pixels_at_once = 2**17 if device.type == "cpu" else 2**20
    size = max(batch_size // world.size, pixels_at_once // math.prod(split.shape[1:]))
    rows = torch.arange(len(split))[world.rank :: world.size]
    logits = torch.zeros(len(split), model.head.out_features, device=device)
    model.eval()
    if len(rows):
        with without_tf32():
            for pixels, index in split.batches(rows.split(size), device, workers):
                logits[index] = model(split.images(pixels))
    return world.sum(logits)
