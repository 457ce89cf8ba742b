"""Metrics over a stream of batches, in constant memory."""

from typing import Any, Self

import torch
import torch.distributed as dist
from torch import Tensor

from socrates_fast import ranks
from socrates_fast.backends import Backend
from socrates_fast.metrics import oracle
from socrates_fast.metrics.calibration import MAX_BINS
from socrates_fast.metrics.curves import MAX_RESOLUTION, RiskCoverage
from socrates_fast.metrics.inputs import Array, Kind, check_count, has_softmax
from socrates_fast.metrics.report import Report
from socrates_fast.metrics.scan import Scanner, tally_device
from socrates_fast.metrics.scores import score_names
from socrates_kernels.interface import LAST_ROW, Tally


class Meter:
    """Counts rows into calibration bins, and into `resolution` bins of each score's key.

    On a GPU `update` causes no host sync, so a faulty row is reported by `compute`. On the CPU `update`
    reports it, and leaves the meter as it was.
    """

    def __init__(
        self,
        *,
        idk: bool,
        bins: int = 15,
        resolution: int = 4096,
        kind: Kind = "logits",
        temperature: float = 1.0,
        backend: Backend = "auto",
        process_group: Any = None,
    ) -> None:
        check_count("bins", bins, 1, MAX_BINS)
        check_count("resolution", resolution, 1, MAX_RESOLUTION)
        self._scanner = Scanner(idk, kind, temperature, backend)
        self.idk, self.bins, self.resolution = bool(idk), int(bins), int(resolution)
        self._group = process_group
        # Rows that all ranks already have stay apart, so that a second sync does not count them again.
        self._own: Tally | None = None
        self._synced = self._zeros(torch.device("cpu"))
        self._rows = 0

    def update(self, logits: Array, labels: Array) -> None:
        """Add a batch."""
        outputs, given = self._scanner.prepare(logits, labels)
        tally = self._tally_on(outputs.device)
        if tally.words.is_cpu:
            # Triton's interpreter adds the sound rows of a faulty batch, as a GPU does.
            before = tally.words.clone() if self._scanner.backend == "triton" else None
            self._scanner.add(outputs, given, tally, self._rows)
            try:
                self._scanner.raise_fault(tally, outputs, given, self._rows)
            except ValueError:
                tally.faults.zero_() if before is None else tally.words.copy_(before)
                raise
        else:
            self._scanner.add(outputs, given, tally, self._rows)
        self._rows += len(outputs)

    def merge(self, other: "Meter") -> Self:
        """Add the rows of a meter with the same settings."""
        if self._settings() != other._settings():
            raise ValueError(
                f"cannot merge a meter with {other._settings()} into one with {self._settings()}"
            )
        if other._own is not None:
            self._tally_on((self._own or other._own).words.device).add(other._own)
        self._synced.add(other._synced)
        self._rows += other._rows
        return self

    def reset(self) -> None:
        """Forget every row. The bins stay where they are, so a captured CUDA graph goes on filling them."""
        if self._own is not None:
            self._own.words.zero_()
        self._synced.words.zero_()
        self._rows = 0

    def sync(self) -> None:
        """Give every rank the rows of all. This is a collective, and no other call communicates."""
        if (world := ranks.world_size(self._group)) == 1:
            return
        own = self._own or self._zeros(torch.device("cpu"))
        sent = ranks.sendable(own.words, self._group)
        received = [torch.empty_like(sent) for _ in range(world)]
        dist.all_gather(received, sent, self._group)
        for words in received:
            self._synced.add(own._replace(words=words))
        own.words.zero_()

    def compute(self) -> Report:
        """The report so far. It is marked as binned, and has None for what needs every row."""
        tally = self._synced._replace(words=self._synced.words.clone())
        if self._own is not None:
            tally.add(self._own)
        no_softmax, bad_label = tally.faults.tolist()
        if bad_label:
            raise ValueError(f"the label in row {LAST_ROW - bad_label} is out of range")
        if no_softmax:
            other = "is not probabilities" if self._scanner.kind == "probs" else "has no finite largest logit"
            raise ValueError(f"row {LAST_ROW - no_softmax} has a NaN or {other}")
        if not tally.counts.any():
            raise ValueError("the meter has seen no rows")
        curves: dict[str, RiskCoverage] = {
            x: RiskCoverage.from_tally(tally, x) for x in score_names(self.idk)
        }
        return Report.from_tally(tally, curves, self._scanner)

    def tally_for_loss(self, device: torch.device, idk: bool) -> Tally:
        """The bins that a loss's forward kernel fills."""
        scanner = self._scanner
        if idk != self.idk or scanner.kind != "logits" or scanner.temperature != 1:
            raise ValueError(
                f"this loss fills a Meter(idk={idk}) of logits at temperature 1, not {self._settings()}"
            )
        return self._tally_on(device)

    def update_by_oracle(self, logits: Tensor, labels: Tensor, ignore_index: int) -> None:
        """What a loss on the reference backend does in place of filling the bins itself."""
        logits = logits.detach()
        counted = (labels != ignore_index) & has_softmax(logits, self.idk)
        oracle.add_rows(logits, labels, self.idk, 1.0, self._tally_on(logits.device), counted)

    def _settings(self) -> str:
        scanner = self._scanner
        return (
            f"idk={self.idk}, bins={self.bins}, resolution={self.resolution}, kind={scanner.kind!r}, "
            f"temperature={float(scanner.temperature)}"
        )

    def _tally_on(self, device: torch.device) -> Tally:
        if self._own is None or self._own.words.device != device:
            self._own = self._moved(tally_device(device))
        return self._own

    def _moved(self, device: torch.device) -> Tally:
        tally = self._zeros(device)
        if self._own is not None:
            tally.add(self._own)
        return tally

    def _zeros(self, device: torch.device) -> Tally:
        if torch.compiler.is_compiling():
            return Tally.zeros(device, self.bins, self.resolution, True)
        # Made in inference mode, the bins could not be changed outside it.
        with torch.inference_mode(False):
            return Tally.zeros(device, self.bins, self.resolution, True)
