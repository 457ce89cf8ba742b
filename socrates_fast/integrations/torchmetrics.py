"""A `Meter` as a torchmetrics metric."""

import zlib
from typing import Any

import torch
from torch import Tensor
from torchmetrics import Metric

from socrates_fast.backends import Backend
from socrates_fast.metrics import Kind, Meter, Report
from socrates_fast.metrics.scan import tally_device
from socrates_kernels.interface import Tally

FIGURES = ("accuracy", "ece", "mce", "nll", "brier", "aurc", "excess_aurc", "augrc")
IDK_FIGURES = ("mean_idk", "accuracy_with_idk", "ece_with_idk", "mce_with_idk")
_CPU = torch.device("cpu")


class MeterMetric(Metric):
    """Accuracy, calibration and risk-coverage over batches and ranks, in constant memory.

    `compute` gives a dictionary of figures, or only the one that `figure` names, which is what Lightning's
    `self.log` takes. Figures are NaN before any row. The other arguments are `Meter`'s, and `Metric`'s.

    >>> metric = MeterMetric(idk=False, figure="accuracy")
    >>> metric(torch.tensor([[2.0, 0], [0, 2]]), torch.tensor([0, 0]))
    tensor(0.5000)
    """

    is_differentiable = False
    full_state_update = False
    words: Tensor

    def __init__(
        self,
        *,
        idk: bool,
        figure: str | None = None,
        bins: int = 15,
        resolution: int = 4096,
        kind: Kind = "logits",
        temperature: float = 1.0,
        class_dim: int = 1,
        ignore_index: int | None = None,
        backend: Backend = "auto",
        **options: Any,
    ) -> None:
        super().__init__(**options)
        self._figures = FIGURES + IDK_FIGURES * bool(idk)
        if figure is not None and figure not in self._figures:
            raise ValueError(f"figure is {figure!r}; it must be one of {', '.join(self._figures)}")
        self.figure = figure
        settings: dict[str, Any] = {"idk": bool(idk), "bins": bins, "resolution": resolution, "kind": kind}
        settings |= {"temperature": float(temperature), "class_dim": class_dim, "ignore_index": ignore_index}
        self._meter = _Borrowing(**settings, backend=backend)
        # Whole numbers, so that no cast of the module can round them.
        self.add_state("words", self._meter.empty().words, dist_reduce_fx=self._meter.total)
        # A MetricCollection lets metrics share their state if it is equal after one batch. This tells apart
        # those that only a later batch would.
        checksum = zlib.crc32(repr(settings).encode()).to_bytes(4)
        self.add_state("settings", torch.tensor(list(checksum)), dist_reduce_fx="max")

    def update(self, preds: Tensor, target: Tensor) -> None:
        """Add a batch of logits, or of probabilities, and its labels."""
        words = self.words.to(tally_device(preds.device))
        self._meter.over(words).update(preds, target)
        self.words = words.to(self.words.device)

    def compute(self) -> dict[str, Tensor] | Tensor:
        report = self._meter.over(self.words.cpu()).compute() if self.words.any() else None
        values = {
            name: torch.tensor(torch.nan if report is None else getattr(report, name), device=self.device)
            for name in ([self.figure] if self.figure else self._figures)
        }
        return values[self.figure] if self.figure else values

    def report(self) -> Report:
        """The whole report, of every rank's rows. Like `compute`, it is a collective."""
        with self.sync_context(self.dist_sync_fn, should_sync=self.sync_on_compute):
            return self._meter.over(self.words.cpu().clone()).compute()


class _Borrowing(Meter):
    """A meter whose bins belong to torchmetrics, which resets, copies and gathers them."""

    def empty(self) -> Tally:
        return self._zeros(_CPU)

    def over(self, words: Tensor) -> Meter:
        self._own = {words.device: self._synced._replace(words=words)}
        self._rows = 0
        return self

    def total(self, stacked: Tensor) -> Tensor:
        tallies = (self._synced._replace(words=words) for words in stacked.cpu())
        return self._sum(tallies).words.to(stacked.device)
