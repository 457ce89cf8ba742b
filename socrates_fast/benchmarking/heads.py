"""A linear head and its loss together, forward plus backward, by this package and by its rivals."""

from collections.abc import Callable
from typing import ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor

from socrates_fast.backends import Backend
from socrates_fast.benchmarking.cases import Case
from socrates_fast.benchmarking.checks import check_head
from socrates_fast.benchmarking.formulas import FORMULAS, cross_entropy
from socrates_fast.benchmarking.inputs import head_inputs, shuffled
from socrates_fast.benchmarking.job import Job, Unavailable
from socrates_fast.benchmarking.timing import Call


class HeadJob(Job):
    """A linear layer and its loss. Both the hidden states and the weight get a gradient."""

    TITLE = "{} loss and its head"
    TITLES: ClassVar = {
        "fused": "Fused head",
        "unfused": "F.linear, fused loss",
        "eager": "F.linear, the formula",
        "cross_entropy": "F.linear, F.cross_entropy",
        "chunked": "F.linear_cross_entropy",
        "liger": "Liger-Kernel",
        "products": "Three bare products",
    }
    USUAL = tuple(TITLES)

    def __init__(self, case: Case, device: torch.device, backend: Backend = "auto") -> None:
        super().__init__(case, device, backend)
        self.hidden, self.weight, self.labels = head_inputs(case, device)
        self.hidden.requires_grad_()
        self.weight.requires_grad_()
        self.index = shuffled(case.shape[0], device)

    @staticmethod
    def bytes_needed(case: Case) -> int:
        # The check holds the inputs and their gradients several times over in float64.
        inputs = (case.rows + case.columns) * case.sizes[-2]
        return case.elements * (2 * case.dtype.itemsize + 4 * 4) + inputs * (2 * case.dtype.itemsize + 6 * 8)

    def fused(self) -> Call:
        criterion, index = self._criterion(self.index)
        inputs = (self.hidden, self.weight, self.labels, index)
        self.errors.append(check_head(self.case.loss, criterion, *inputs))
        return self._step(lambda: criterion.linear(*inputs))

    def unfused(self) -> Call:
        criterion, index = self._criterion(self.index, class_dim=-1, overwrite=True)
        return self._step(lambda: criterion(self._logits(), self.labels, index))

    def eager(self) -> Call:
        targets = torch.ones(len(self.index), device=self.device)
        return self._step(
            lambda: FORMULAS[self.case.loss](self._logits(), self.labels, -1, targets, self.index)
        )

    def cross_entropy(self) -> Call:
        return self._step(lambda: cross_entropy(self._logits(), self.labels, -1))

    def chunked(self) -> Call:
        if not hasattr(torch.nn, "LinearCrossEntropyOptions"):
            raise Unavailable("it needs torch 2.13")
        options = torch.nn.LinearCrossEntropyOptions()  # Without them it does not chunk.
        return self._step(lambda: F.linear_cross_entropy(*self._as_rows(), options=options))

    def liger(self) -> Call:
        self._require_liger()
        from liger_kernel.transformers.functional import liger_fused_linear_cross_entropy

        return self._step(lambda: liger_fused_linear_cross_entropy(*self._as_rows()))

    def products(self) -> Call:
        """The limit of an exact head: its three matrix products, into memory that is already there."""
        hidden = self.hidden.detach().flatten(0, -2)
        weight = self.weight.detach()
        logits = hidden.new_zeros(len(hidden), len(weight))
        of_hidden = torch.zeros_like(hidden)
        of_weight = torch.zeros_like(weight)

        def run() -> None:
            torch.mm(hidden, weight.T, out=logits)
            torch.mm(logits, weight, out=of_hidden)
            torch.mm(logits.T, hidden, out=of_weight)

        return run

    def _logits(self) -> Tensor:
        return F.linear(self.hidden, self.weight)

    def _as_rows(self) -> tuple[Tensor, Tensor, Tensor]:
        return self.hidden.flatten(0, -2), self.weight, self.labels.flatten()

    def _step(self, loss: Callable[[], Tensor]) -> Call:
        def run() -> None:
            loss().backward()
            self.hidden.grad = None
            self.weight.grad = None

        return run
