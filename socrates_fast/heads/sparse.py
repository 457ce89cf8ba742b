"""Products with a sparse matrix that has the same number of entries in each row. None needs a host sync."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor


class Sparse(NamedTuple):
    """Row r has the entries from `starts[r]` to the next start. Entries of one column add up."""

    columns: Tensor
    values: Tensor
    starts: Tensor

    @classmethod
    def of(cls, columns: Tensor, values: Tensor) -> "Sparse":
        """From two tensors of shape (rows, entries)."""
        starts = torch.arange(
            0, columns.numel(), columns.shape[1], dtype=columns.dtype, device=columns.device
        )
        return cls(columns.flatten(), values.flatten(), starts)

    def times(self, dense: Tensor) -> Tensor:
        values = self.values.to(dense.dtype)
        return F.embedding_bag(self.columns, dense, self.starts, mode="sum", per_sample_weights=values)


def transposed(columns: Tensor, values: Tensor, width: int) -> Sparse:
    """The transpose of `Sparse.of(columns, values)`, which has `width` columns."""
    in_order, places = columns.flatten().sort(stable=True)
    each = torch.arange(width, dtype=columns.dtype, device=columns.device)
    starts = torch.searchsorted(in_order, each)
    values = values.flatten().index_select(0, places)
    return Sparse(places.div_(columns.shape[1], rounding_mode="trunc"), values, starts)
