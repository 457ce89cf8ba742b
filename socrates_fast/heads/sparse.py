"""Products with a sparse matrix that has the same number of entries in each row. None needs a host sync."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor


class Sparse(NamedTuple):
    """Row r has the entries from `starts[r]` to `starts[r + 1]`. Entries of one column add up."""

    starts: Tensor
    columns: Tensor
    values: Tensor

    @classmethod
    def of(cls, columns: Tensor, values: Tensor) -> "Sparse":
        """From two tensors of shape (rows, entries)."""
        rows, entries = columns.shape
        starts = entries * torch.arange(rows + 1, dtype=columns.dtype, device=columns.device)
        return cls(starts, columns.flatten(), values.flatten())

    def times(self, dense: Tensor) -> Tensor:
        values = self.values.to(dense.dtype)
        return F.embedding_bag(self.columns, dense, self.starts[:-1], mode="sum", per_sample_weights=values)


def transposed(columns: Tensor, values: Tensor, width: int) -> Sparse:
    """The transpose of `Sparse.of(columns, values)`, which has `width` columns."""
    in_order, places = columns.flatten().sort(stable=True)
    starts = torch.searchsorted(in_order, torch.arange(width + 1, dtype=columns.dtype, device=columns.device))
    values = values.flatten().index_select(0, places)
    return Sparse(starts, places.div_(columns.shape[1], rounding_mode="trunc"), values)
