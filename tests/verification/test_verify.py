"""`sf.verify` on the user's own tensors."""

import numpy as np
import pytest
import torch

import socrates_fast as sf
from socrates_fast import losses
from socrates_fast.verification import verdict
from socrates_fast.verification.engines import Engine
from socrates_kernels.cpu import CpuKernels


@pytest.fixture(autouse=True)
def one_engine(monkeypatch):
    """The command's tests go through every backend."""
    monkeypatch.setattr(verdict, "find_engines", lambda: ([Engine("cpu")], {"triton": "no card"}))


LAYOUTS = {
    "transposed": lambda: (torch.randn(5, 12).T, 1),
    "sliced bfloat16": lambda: (torch.randn(12, 9).bfloat16()[1:, 1:6], 1),
    "expanded float16": lambda: (torch.randn(1, 5).half().expand(12, 5), 1),
    "pixels": lambda: (torch.randn(2, 5, 3, 4), 1),
    "channels-last": lambda: (
        torch.randn(2, 5, 3, 4).half().contiguous(memory_format=torch.channels_last),
        1,
    ),
    "shifted tokens": lambda: (torch.randn(3, 4, 5).bfloat16()[:, 1:], -1),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_tensor_is_checked_as_it_lies_and_left_alone(layout):
    logits, class_dim = LAYOUTS[layout]()
    labels = torch.randint(4, logits.select(class_dim, 0).shape)
    labels.view(-1)[1] = -100
    before = logits.clone()
    seen = []
    result = sf.verify(logits.requires_grad_(), labels, idk=True, class_dim=class_dim, progress=seen.append)
    assert result.passed, str(result)
    assert {case.logits.dtype for case in seen} == {logits.dtype}
    assert seen[-1].tensor.stride() == logits.stride()
    assert seen[-1].tensor.storage_offset() == logits.storage_offset()
    assert torch.equal(seen[-1].tensor, before)
    assert torch.equal(logits, before)
    assert logits.grad is None
    shapes = {finding.rows for finding in result.findings if finding.check == "sat, as laid out"}
    assert shapes == {"x".join(map(str, logits.shape))}


def test_a_fault_that_only_strided_logits_show_is_caught(monkeypatch):
    sound = CpuKernels.softmax_forward

    def wrong(self, logits, *arguments):
        return sound(self, logits, *arguments) * (1 if logits.stride(1) == 1 else 1.001)

    monkeypatch.setattr(CpuKernels, "softmax_forward", wrong)
    logits = torch.randn(5, 12).T
    assert sf.verify(logits.contiguous())
    result = sf.verify(logits)
    assert not result
    assert not result.passed
    assert "cpu, softmax: the output of 12x5 in float32 is off by 1.0e-03" in str(result)
    assert str(result).endswith("checks FAILED, on 12 of the 12 rows.")


def test_a_fault_that_only_the_tensors_own_rank_shows_is_caught(monkeypatch):
    sound = losses.focal_loss
    monkeypatch.setattr(
        losses, "focal_loss", lambda z, *rest, **named: sound(z * (1 + (z.ndim == 4)), *rest, **named)
    )
    misses = sf.verify(torch.randn(2, 5, 3, 4)).misses
    assert {(miss.check, miss.rows) for miss in misses} == {("focal, as laid out", "2x5x3x4")}


def test_a_large_tensor_gives_its_corner():
    seen = []
    logits = torch.randn(3, 5, 4, 6)
    assert sf.verify(logits, rows=15, progress=seen.append).checked == "15 of the 72 rows"
    assert torch.equal(seen[-1].tensor, logits[:1, :, :2])
    assert seen[-1].tensor.stride() == logits.stride()


def test_a_validation_loop_can_call_it_on_masked_logits():
    with torch.inference_mode(), torch.autocast("cpu"):
        logits = torch.randn(4, 6).T
        logits[2, -1] = -torch.inf
        result = sf.verify(logits)
    assert result.passed, str(result)
    assert "gradient" in {finding.quantity for finding in result.findings}
    assert logits[2, -1] == -torch.inf


def test_an_array_is_checked_in_every_dtype():
    result = sf.verify(np.random.default_rng(0).standard_normal((4, 3, 5)), class_dim=-1, rows=7)
    assert {finding.dtype for finding in result.findings} == {"float32", "float16", "bfloat16"}
    assert (result.passed, result.checked) == (True, "7 of the 12 rows")


@pytest.mark.parametrize(
    ("arguments", "options", "message"),
    [
        ((None, torch.zeros(3)), {}, "none were given"),
        ((torch.zeros(3),), {}, r"shape \(3,\)"),
        ((torch.zeros(0, 3),), {}, "need a row"),
        ((torch.zeros(2, 7, 5), torch.zeros(2, 7)), {}, "class_dim=-1"),
        ((torch.zeros(2, 3), [0, 2]), {"idk": True}, "label 2 in row 1"),
        ((torch.zeros(2, 3), [0, 0.5]), {}, "not an integer"),
        ((torch.tensor([[0, 1], [0, torch.nan]]),), {}, "row 1 has a NaN"),
        ((torch.zeros(2, 3),), {"dtypes": [torch.float64]}, "dtypes is"),
    ],
)
def test_mistakes_are_named(arguments, options, message):
    with pytest.raises(ValueError, match=message):
        sf.verify(*arguments, **options)
