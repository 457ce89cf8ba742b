"""Run every kernel on small, awkward shapes, for a sanitizer to watch.

    python tests/kernels/exercise.py cpu|cuda|interpreter

Each tensor ends where its allocation ends, so that a read or a write past it is caught.
"""

import itertools
import sys
from contextlib import suppress

import pytest
import torch
import torch.nn.functional as F

import socrates_fast as sf
from socrates_fast.verification import Engine

SHAPES = [
    (1, 2),
    (32, 3),
    (17, 11),
    (48, 7),
    (130, 31),
    (33, 101),
    (130, 129),
    (19, 1001),
    (5, 4099),
    (2, 32001),
]
PIXELS = [(2, 3, 5, 7), (3, 21, 8, 8), (1, 151, 1, 33)]


def exercise_the_rest(logits, labels, backend):
    """Soft labels, the gradient of the forward pass, overwriting, a target for each sample, and pnorm."""
    classes = logits.shape[1] - 1
    index = torch.arange(len(logits), device=logits.device)
    mixed = F.one_hot(labels, classes).movedim(-1, 1).float()
    options = {"variant": "authors", "backend": backend}
    sf.SocratesLoss(len(index), **options)(logits, mixed.lerp(mixed.flip(0), 0.3), index).backward()
    smoothed = sf.SocratesLoss(len(index), label_smoothing=0.1, overwrite=True, **options)
    smoothed(logits.clone(), labels, index, meter=sf.Meter(idk=True)).backward()
    sf.scores(logits, idk=True, pnorm=classes > 2, backend=backend)


def exercise(device, dtypes, backend, shapes=SHAPES, pixels=PIXELS):
    for shape, dtype in itertools.product(pixels, dtypes):
        logits = torch.randn(shape, device=device).to(dtype).requires_grad_()
        exercise_the_rest(logits, logits[:, :-1].argmin(1), backend)
    for (rows, columns), dtype, transposed in itertools.product(shapes, dtypes, (False, True)):
        if transposed and device == "cuda" and columns not in (11, 1001):
            continue  # Each would compile kernels of its own.
        logits = torch.randn(rows, columns, device=device).to(dtype)
        logits = (logits.T.contiguous().T if transposed else logits).requires_grad_()
        labels = torch.randint(columns - 1, (rows,), device=device)
        index = torch.arange(rows, device=device)
        weight = torch.rand(columns - 1, device=device)
        meter = sf.Meter(idk=True)
        criterion = sf.SocratesLoss(rows, variant="authors", weight=weight, reduction="none", backend=backend)
        criterion(logits, labels, index // 2, meter=meter).sum().backward()
        sf.softmax(logits, backend=backend).backward(logits.detach())
        sf.evaluate(logits, labels, idk=True, bootstrap=1, backend=backend)
        exercise_the_rest(logits, labels, backend)

        logits.detach()[-1] = torch.nan
        labels[0] = 2**40
        index[-1] = -(2**40)
        with suppress(ValueError):  # On a GPU the loss is NaN instead.
            assert criterion(logits, labels, index).isnan().any()
        with pytest.raises(ValueError, match="row 0"):
            sf.evaluate(logits, labels, idk=True, backend=backend)


if __name__ == "__main__":
    if sys.argv[1] == "cuda":
        exercise("cuda", [torch.bfloat16], "triton")
    elif sys.argv[1] == "interpreter":
        exercise("cpu", [torch.bfloat16], "triton", SHAPES[:1], PIXELS[:1])
    else:
        from socrates_kernels.cpu import INSTRUCTION_SETS

        for name in INSTRUCTION_SETS:
            with Engine("cpu", instruction_set=name).selected():
                exercise("cpu", [torch.float32, torch.float16, torch.bfloat16], "cpu")
    print("every kernel ran")
