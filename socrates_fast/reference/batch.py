"""What the oracle's losses share: ignored rows, running targets, class weights and the reduction."""

from typing import Literal

import torch
from torch import Tensor

Reduction = Literal["mean", "sum", "none"]


def widened(logits: Tensor) -> Tensor:
    """Half precision is computed in float32."""
    return logits.to(torch.promote_types(logits.dtype, torch.float32))


def weighted(weight: Tensor, log_p: Tensor) -> Tensor:
    """weight · log_p, where a zero weight times ln 0 is 0, in the gradient too."""
    impossible = log_p == -torch.inf
    return (weight * log_p.masked_fill(impossible, 0)).masked_fill(impossible & (weight != 0), -torch.inf)


class Batch:
    """Logits `z`, with the columns `y` of the labels and `u` of idk. An ignored row holds harmless values."""

    def __init__(
        self,
        logits: Tensor,
        labels: Tensor,
        ignore_index: int,
        targets: Tensor | None = None,
        index: Tensor | None = None,
    ) -> None:
        self.ignored = labels.long() == ignore_index
        self.z = widened(logits).masked_fill(self.ignored[:, None], 0)
        self.y = labels.long().masked_fill(self.ignored, 0)
        self.u = torch.full_like(self.y, logits.shape[1] - 1)
        self.rows = torch.arange(len(logits), device=logits.device)
        self.targets = targets
        self.slots = self.rows if index is None else index.long().masked_fill(self.ignored, 0)

    def moved_targets(self, source: Tensor, not_source: Tensor, momentum: float) -> tuple[Tensor, Tensor]:
        """t ← m·t + (1 − m)·source, and 1 − t by the same rule, because subtracting would cancel."""
        if self.targets is None:
            return torch.ones_like(source), torch.zeros_like(source)
        t = self.targets[self.slots].to(source.dtype)
        return t.lerp(source.detach(), 1 - momentum), (1 - t).lerp(not_source.detach(), 1 - momentum)

    def keep_targets(self, t: Tensor, loss: Tensor) -> None:
        """Store t for the rows that count and have a finite loss. Of equal indices, the last wins."""
        if self.targets is None:
            return
        candidates = self.rows.masked_fill(self.ignored | ~loss.isfinite(), -1)
        nobody = torch.full_like(self.targets, -1, dtype=torch.int64)
        winner = nobody.scatter_reduce(0, self.slots, candidates, "amax")[self.slots]
        kept = torch.where(winner >= 0, t[winner].to(self.targets.dtype), self.targets[self.slots])
        self.targets[self.slots] = kept

    def reduce(self, loss: Tensor, weight: Tensor | None, reduction: Reduction) -> Tensor:
        scale = torch.ones_like(loss) if weight is None else weight.to(loss.dtype)[self.y]
        scale = scale.masked_fill(self.ignored, 0)
        loss = 0 - weighted(scale, -loss)
        # A non-finite loss must reach the gradient, so that a gradient scaler skips the step. The masks above
        # would stop it, so it goes by way of a term that is 0.
        zero = (0 * self.z[:, 0]).nan_to_num()
        loss = (loss + zero) * torch.ones_like(loss).masked_fill(~loss.isfinite(), torch.inf)
        if reduction == "mean":
            total = scale.sum()
            loss = loss / total.masked_fill(total == 0, torch.inf)
        return loss if reduction == "none" else loss.sum()
