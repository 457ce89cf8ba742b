"""Seeded draws of shapes, strides, dtypes, options and extreme values, against the oracle."""

import math
import random

import pytest
import torch

from socrates_fast.loss_table import LOSSES
from socrates_fast.verification import Case, Engine, hard_case
from socrates_fast.verification.cases import KINDS
from socrates_fast.verification.losses import check_loss, check_softmax
from socrates_fast.verification.metrics import (
    check_metrics,
)
from socrates_kernels.interface import DTYPES


def draw_case(draw, widest):
    width = round(math.exp(draw.uniform(math.log(2), math.log(widest))))
    rows = draw.randint(1, 200 if width < 33 else 16)
    dtype = draw.choice(DTYPES)
    case = hard_case(rows, width, dtype, draw.randrange(10**6), tuple(draw.sample(KINDS, len(KINDS))))
    logits = case.logits * draw.choice([1, 1, 1e-6, 10])
    # How models mask a class, and other ends of the number line. Each value goes to a few places.
    limits = torch.finfo(dtype)
    for value in draw.sample(
        [-math.inf, limits.min / 64, -1e4, 1e4, -0.0, limits.tiny / 4], draw.randint(0, 2)
    ):
        for _ in range(draw.randint(1, 4)):
            row = draw.randrange(rows)
            logits[row, draw.choice([int(case.labels[row]), width - 1, draw.randrange(width)])] = value

    # A view into memory that is NaN wherever a kernel has no business.
    step = draw.choice([1, 1, 2])
    gap = draw.randint(0, 9)
    offset = draw.randint(0, 9)
    strides = draw.choice([(width * step + gap, step), (width, 1), (step, rows * step + gap)])
    memory = torch.full((offset + rows * strides[0] + width * strides[1] + 64,), math.nan, dtype=dtype)
    return Case(memory.as_strided((rows, width), strides, offset).copy_(logits), case.labels, ("drawn",))


def draw_options(draw, name):
    options = {"reduction": draw.choice(["mean", "sum", "none"]), "weighted": draw.random() < 0.5}
    if name in ("socrates", "socrates authors", "focal"):
        options["gamma"] = draw.choice([0, 0.5, 1, 2, draw.uniform(0, 3)])
    if LOSSES[name].has_targets:
        options["momentum"] = draw.choice([1, 0.999, 0.9, draw.uniform(0.01, 1)])
    if name == "gamblers":
        options["reward"] = draw.uniform(1.1, 20)
    return options | {"ignore_index": draw.choice([-100, -100, 0, 1])}


def findings_of(seed, engine):
    draw = random.Random(seed)
    case = draw_case(draw, 300 if engine.interpreted else 5000)
    name = draw.choice(list(LOSSES))
    yield from check_loss(case, [engine], name, **draw_options(draw, name))
    temperature = draw.choice([1, draw.uniform(0.5, 5)])
    if seed % 2:
        yield from check_softmax(case, [engine], temperature)
    else:
        yield from check_metrics(case, [engine], idk=draw.random() < 0.5, temperature=temperature)


@pytest.mark.parametrize("first", range(0, 120, 10))
def test_drawn_cases(backend, device, first):
    engine = Engine(backend, device)
    # On a GPU, each new pair of dtype and layout is a compilation.
    for seed in range(first, first + 10) if backend != "triton" else [first + first // 10 % 2]:
        assert not [finding for finding in findings_of(seed, engine) if not finding.passed], f"seed {seed}"
