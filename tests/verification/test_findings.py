"""The error measures cannot be passed by a result that is wrong."""

import math

import pytest
import torch

from socrates_fast.verification import Finding, relative_error
from socrates_fast.verification.findings import largest_error, worst

INF = math.inf
NAN = math.nan


@pytest.mark.parametrize(
    ("actual", "expected", "error"),
    [
        ([[3.0, 4.5]], [[3.0, 4.0]], 0.1),
        ([[3e-20, 4.5e-20]], [[3e-20, 4e-20]], 0.1),
        ([[0.0]], [[1e-39]], 0),
        ([[1e-30]], [[0.0]], INF),
        ([[NAN, 1.0]], [[1.0, 1.0]], INF),
        ([[1.0, 1.0]], [[INF, 1.0]], INF),
        ([[NAN, 7.0], [1.1, 0.0]], [[INF, 1.0], [1.0, 0.0]], 0.1),
        ([1.0, 1.0], [[1.0, 1.0]], INF),
    ],
)
def test_relative_error(actual, expected, error):
    found = relative_error(torch.tensor(actual), torch.tensor(expected, dtype=torch.float64))
    assert found == pytest.approx(error, rel=1e-5)


@pytest.mark.parametrize(
    ("actual", "expected", "error"),
    [(0.25, 0.5, 0.25), (110, 100, 0.1), (INF, INF, 0), (-INF, INF, INF), (1, INF, INF), (NAN, 1, INF)],
)
def test_largest_error(actual, expected, error):
    assert largest_error(torch.tensor([0.0, actual]), torch.tensor([0.0, expected])) == pytest.approx(error)


def test_the_worst_finding_is_kept():
    findings = [Finding("cpu", "sat", "loss", "float32", str(error), error, 1) for error in (0.1, INF, 0.5)]
    assert worst(findings) == [findings[1]]
