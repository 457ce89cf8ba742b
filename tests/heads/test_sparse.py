"""Sparse products and transposes equal dense ones: in float32 by the C++ kernels, in float64 by torch."""

import pytest
import torch
from torch.testing import assert_close

from socrates_fast.heads.sparse import Sparse


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize(
    ("rows", "entries", "width"),
    [(7, 5, 3), (3, 2, 50), (900, 40, 2000), (0, 4, 6)],
    ids=["repeated columns", "empty columns", "several threads", "no rows"],
)
def test_it_multiplies_as_the_dense_matrix_does(rows, entries, width, dtype):
    columns = torch.randint(width, (rows, entries))
    values = torch.randint(-2, 3, (rows, entries)).to(dtype)
    dense = values.new_zeros(rows, width).scatter_add_(1, columns, values)
    right = torch.randint(9, (width, 3)).to(dtype)
    left = torch.randint(9, (rows, 3)).to(dtype)
    matrix = Sparse.of(columns, values)
    for each in (matrix, matrix.with_zeros_spread(width)):
        assert_close(each.times(right), dense @ right, rtol=0, atol=0)
        assert_close(each.transposed(width).times(left), dense.T @ left, rtol=0, atol=0)


def test_spread_zeros_leave_no_long_column():
    matrix = Sparse.of(torch.zeros(10, 6, dtype=torch.int32), torch.zeros(10, 6))
    assert matrix.with_zeros_spread(20).columns.bincount().tolist() == [3] * 20
