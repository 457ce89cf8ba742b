import math

import pytest
import torch
from torch.testing import assert_close

import socrates_fast as sf


@pytest.mark.parametrize("shape", [(5,), (2, 3, 5), (0, 5), (2, 0, 5), (4, 1)])
def test_any_leading_dimensions(backend, device, shape):
    logits, upstream = torch.randn(2, *shape, device=device)
    results = [sf.softmax(logits.requires_grad_(), temperature=2, backend=backend), (logits / 2).softmax(-1)]
    assert_close(*results)
    assert_close(*(torch.autograd.grad(p, logits, upstream) for p in results))


def test_masked_columns_are_exactly_0(backend, tensor):
    logits = tensor([[-math.inf, 1.0, -math.inf, 1.0], [3e38, -3e38, -math.inf, 0]], requires_grad=True)
    p = sf.softmax(logits, backend=backend)
    p.backward(tensor([[5.0, 1.0, 5.0, 3.0]] * 2))
    assert p.tolist() == [[0, 0.5, 0, 0.5], [1, 0, 0, 0]]
    assert logits.grad.tolist() == [[0, -0.5, 0, 0.5], [0, 0, 0, 0]]


def test_an_entropy_of_masked_columns_is_as_in_torch(backend, tensor):
    logits = tensor([[0.0, 1.0, -math.inf]], requires_grad=True)
    results = sf.softmax(logits, backend=backend), logits.softmax(1)
    assert_close(*(torch.autograd.grad(p[:, :2].log().sum(), logits) for p in results))


@pytest.mark.parametrize("width", [3, 259])
def test_a_row_with_no_softmax_is_nan_and_spares_the_others(backend, device, width):
    logits = torch.randn(5, width, device=device)
    logits[0, -1] = math.nan
    logits[2, 1] = math.inf
    logits[3] = -math.inf
    assert_close(sf.softmax(logits, backend=backend), logits.softmax(1), equal_nan=True)


@pytest.mark.parametrize(("temperature", "expected"), [(1e-12, [0, 1, 0]), (1e12, [0.5, 0.5, 0])])
def test_the_limits_of_the_temperature(backend, tensor, temperature, expected):
    p = sf.softmax(tensor([1000.0, 1001.0, -math.inf]), temperature=temperature, backend=backend)
    assert p.tolist() == pytest.approx(expected)


@pytest.mark.parametrize("temperature", [0, -1, math.inf, math.nan])
def test_a_bad_temperature(temperature):
    with pytest.raises(ValueError, match=f"temperature is {temperature}"):
        sf.softmax(torch.zeros(3), temperature=temperature)


def test_a_second_derivative_is_an_error(backend, row_a):
    (gradient,) = torch.autograd.grad(sf.softmax(row_a, backend=backend)[0, 0], row_a, create_graph=True)
    with pytest.raises(RuntimeError, match="second derivative"):
        gradient.square().sum().backward()
