"""Products with a sparse matrix, none of which needs a host sync."""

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

    def transposed(self, width: int) -> "Sparse":
        """The transpose, if this one has `width` columns."""
        in_order, places = self.columns.sort(stable=True)
        starts = torch.searchsorted(
            in_order, torch.arange(width + 1, dtype=in_order.dtype, device=places.device)
        )
        rows = torch.repeat_interleave(self.starts.diff().long(), output_size=len(places))
        return Sparse(starts, rows.index_select(0, places), self.values.index_select(0, places))

    def with_cheap_zeros(self, width: int) -> "Sparse":
        """The same matrix, for one with many entries that are 0 and share a column."""
        used = self.values != 0
        if used.is_cpu:
            places = used.nonzero()[:, 0]
            starts = torch.searchsorted(places, self.starts.long()).to(self.columns.dtype)
            return Sparse(starts, self.columns.index_select(0, places), self.values.index_select(0, places))
        # Dropping them would be a host sync. A GPU sums a column's entries in turn, so they are spread out.
        spread = torch.arange(len(used), dtype=self.columns.dtype, device=used.device) % width
        return self._replace(columns=torch.where(used, self.columns, spread))
