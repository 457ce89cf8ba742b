"""Strides, offsets and integer types change no result."""

import pytest
import torch
from torch.testing import assert_close

import socrates_fast as sf
from socrates_fast.verification import relative_error
from socrates_fast.verification.findings import TOLERANCES

# Each takes (rows, columns) values, and gives a view that is surrounded by NaN where it can be.
LAYOUTS = {
    "transposed": lambda z: z.T.contiguous().T,
    "columns sliced": lambda z: padded(z, 3, 2, 0, 0)[:, 3:-2],
    "rows sliced": lambda z: padded(z, 0, 0, 1, 1)[1:-1],
    "every other column": lambda z: padded(z[..., None], 0, 1, 0, 0)[..., 0],
    "every other row": lambda z: padded(z[:, None], 0, 0, 1, 0)[:, 1],
    "one row expanded": lambda z: z[:1].expand_as(z),
    "one column expanded": lambda z: z[:, :1].expand_as(z),
    "overlapping rows": lambda z: z.as_strided(z.shape, (1, 1)),
    "lazily negated": lambda z: torch.complex(z.float(), z.float()).conj().imag,
}


def padded(values, *sides):
    return torch.nn.functional.pad(values, sides, value=torch.nan)


def assert_same(actual, expected):
    for one, other in zip(actual, expected, strict=True):
        assert relative_error(one, other) <= TOLERANCES[one.dtype]


@pytest.mark.parametrize(("width", "dtype"), [(11, torch.float32), (259, torch.bfloat16)], ids=str)
@pytest.mark.parametrize("layout", LAYOUTS)
def test_strided_logits(backend, device, tensor, layout, width, dtype):
    view = LAYOUTS[layout](torch.randn(3, width, device=device).mul(3).to(dtype))
    upstream = torch.randn(width, 3, device=device).to(view.dtype).T

    def results(logits):
        logits = logits.detach().requires_grad_()
        t = tensor([0.5, 0.7, 1.0])
        loss = sf.socrates_loss(logits, tensor([0, 9, 4]), t, variant="authors", backend=backend)
        p = sf.softmax(logits, backend=backend)
        keys = sf.scores(logits, idk=True, backend=backend).idk_key
        return loss, t, *torch.autograd.grad(loss, logits), p, *torch.autograd.grad(p, logits, upstream), keys

    assert_same(results(view), results(view.clone(memory_format=torch.contiguous_format)))


@pytest.mark.parametrize("strides", [(2**30 + 3, 1), (1, 2**31 // 257)], ids=["rows", "columns"])
def test_offsets_beyond_32_bits(backend, device, tensor, strides):
    """Only the view's own pages are ever touched, so on a CPU the 4 GB are never there."""
    view = torch.empty_strided((3, 259), strides, dtype=torch.bfloat16, device=device)
    view.copy_(3 * torch.randn(3, 259))

    def results(logits):
        loss = sf.socrates_loss(logits.requires_grad_(), tensor([0, 9, 257]), None, backend=backend)
        return loss, *torch.autograd.grad(loss, logits), sf.scores(logits, idk=True, backend=backend).idk_key

    assert_same(results(view), results(view.detach().contiguous()))


@pytest.mark.parametrize("dtype", [torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8], ids=str)
def test_strided_labels_index_and_targets_of_any_integer_type(backend, device, tensor, dtype):
    logits = torch.randn(3, 11, device=device, requires_grad=True)
    pairs = tensor([[9, 3], [0, 0], [5, 2]], dtype=dtype)
    table = torch.rand(4, 2, device=device)
    plain_t = table[:, 1].clone()
    untouched = table[:, 0].clone()
    plain = sf.sat_loss(logits, tensor([9, 0, 5]), plain_t, tensor([3, 0, 2]), backend=backend)
    strided = sf.sat_loss(logits, pairs[:, 0], table[:, 1], pairs[:, 1], backend=backend)
    assert torch.equal(strided, plain)
    assert torch.equal(*(torch.autograd.grad(loss, logits)[0] for loss in (strided, plain)))
    assert torch.equal(table, torch.stack([untouched, plain_t], 1))


def test_uint8_label_156_is_not_the_ignored_minus_100(backend, device, tensor):
    logits = torch.randn(1, 200, device=device)
    loss = sf.focal_loss(logits, tensor([156], dtype=torch.uint8), gamma=0, backend=backend)
    assert_close(loss, -logits.log_softmax(1)[0, 156])


def test_expanded_labels(backend, device, tensor):
    logits = torch.randn(5, 11, device=device)
    loss = sf.focal_loss(logits, tensor(4).expand(5), gamma=0, backend=backend)
    assert_close(loss, -logits.log_softmax(1)[:, 4].mean())


def test_the_default_dtype_and_device_change_nothing(backend, tensor, step_s):
    torch.set_default_dtype(torch.float64)
    try:
        with torch.device("meta"):
            criterion = sf.SocratesLoss(1, backend=backend)
            loss = criterion(*step_s)
            loss.backward()
    finally:
        torch.set_default_dtype(torch.float32)
    assert (loss.dtype, loss.device) == (torch.float32, step_s[0].device)
    assert criterion.targets.item() == pytest.approx(0.95)


@pytest.mark.gpu
@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_tensors_on_another_gpu_than_the_current():
    logits = torch.tensor([[0.0, 0.0, -30.0]], device="cuda:1", requires_grad=True)
    zero = torch.tensor([0], device="cuda:1")
    criterion = sf.SocratesLoss(1)
    with torch.cuda.device(0):
        criterion(logits, zero, zero).backward()
        assert sf.calibration(logits, zero, idk=True).ece == pytest.approx(0.5)
        assert sf.softmax(logits)[0, 0].item() == pytest.approx(0.5)
    assert criterion.targets.item() == pytest.approx(0.95)
    assert logits.grad.any()
