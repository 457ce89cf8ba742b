"""The one read of the logits that every metric starts from."""

import sys
from collections.abc import Callable, Collection
from dataclasses import dataclass

import torch
from torch import Tensor

from socrates_fast.backends import Backend, check_backend, kernels, resolve
from socrates_fast.metrics import inputs, oracle
from socrates_fast.metrics.inputs import Array, Kind
from socrates_kernels.interface import LAST_ROW, Field, Tally, check_temperature

_untraced: dict[Callable, Callable] = {}  # Making a wrapper costs as much as scanning a small batch.


@dataclass(frozen=True)
class Scanner:
    """How a model's outputs are to be read."""

    idk: bool
    kind: Kind
    temperature: float
    backend: Backend

    def __post_init__(self) -> None:
        inputs.check_options(self.idk, self.kind)
        check_temperature(self.temperature)
        check_backend(self.backend)

    def scan(
        self,
        values: Array,
        labels: Array,
        *,
        bins: int = 0,
        resolution: int = 0,
        full: bool = False,
        keep: Collection[Field] = (),
    ) -> tuple[Tally, dict[Field, Tensor]]:
        """A fresh tally, on the CPU, and the per-row fields to `keep`. A faulty row is an error."""
        outputs, given = self.prepare(values, labels)
        if not len(outputs):
            raise ValueError("there are no rows")
        tally = Tally.zeros(tally_device(outputs.device), int(bins), int(resolution), full)
        return self._checked(outputs, given, tally, keep)

    def scan_unlabelled(self, values: Array, keep: Collection[Field]) -> dict[Field, Tensor]:
        """The per-row fields to `keep`, of those that need no label."""
        outputs = inputs.as_outputs(values, self.kind)
        return self._checked(outputs, None, Tally.zeros(tally_device(outputs.device), 0, 0, False), keep)[1]

    def prepare(self, values: Array, labels: Array) -> tuple[Tensor, Tensor]:
        outputs = inputs.as_outputs(values, self.kind)
        return outputs, inputs.as_integers(labels, len(outputs)).to(outputs.device)

    def add(
        self,
        outputs: Tensor,
        labels: Tensor | None,
        tally: Tally,
        first_row: int,
        keep: Collection[Field] = (),
    ) -> dict[Field, Tensor]:
        """Add prepared rows to `tally`, with no host sync."""
        logits = inputs.to_logits(outputs, self.kind)
        idk, temperature = bool(self.idk), float(self.temperature)
        name = resolve(self.backend, logits)
        if not len(logits):
            none = logits.new_zeros(0, dtype=torch.int64)
            return oracle.add_rows(logits, none, idk, temperature, tally, none.bool(), keep)
        tally = self._with_slack(tally, outputs.dtype)
        score_rows = oracle.score_rows if name == "reference" else kernels(name).score_rows
        if "torch._dynamo" in sys.modules:
            # A launcher works on addresses, which cannot be traced. `is_compiling` would miss the frames that
            # torch.compile runs as they are, and whose callees it still traces.
            if score_rows not in _untraced:
                _untraced[score_rows] = torch.compiler.disable(score_rows)
            score_rows = _untraced[score_rows]
        return score_rows(logits, labels, idk, temperature, tally, first_row, keep)

    def raise_fault(self, tally: Tally, outputs: Tensor, labels: Tensor | None, first_row: int) -> None:
        """Name the first faulty row among `outputs`, if the tally marks one."""
        no_softmax, bad_label = tally.faults.tolist()
        row = LAST_ROW - max(no_softmax, bad_label)
        if labels is not None and bad_label and bad_label >= no_softmax:
            raise inputs.label_error(int(labels[row - first_row]), row, outputs.shape[1] - self.idk)
        if no_softmax:
            raise inputs.row_error(outputs[row - first_row], row, self.kind)

    def _checked(
        self, outputs: Tensor, labels: Tensor | None, tally: Tally, keep: Collection[Field]
    ) -> tuple[Tally, dict[Field, Tensor]]:
        fields = self.add(outputs, labels, tally, 0, keep)
        tally = tally.to("cpu")
        self.raise_fault(tally, outputs, labels, 0)
        return self._with_slack(tally, outputs.dtype), fields

    def _with_slack(self, tally: Tally, dtype: torch.dtype) -> Tally:
        """A probability on a bin's edge must stay there through its rounding, the log and the softmax."""
        if self.kind == "logits":
            return tally
        computed = torch.promote_types(dtype, torch.float32)
        slack = max(8 * torch.finfo(computed).eps, torch.finfo(dtype).eps / 2)
        # Not `_replace`, of which torch.compile 2.11 makes a tuple that is too short.
        return Tally(tally.words, tally.bins, tally.resolution, tally.full, slack)


def tally_device(device: torch.device) -> torch.device:
    """A tally needs float64, which some devices lack."""
    return device if device.type == "cuda" else torch.device("cpu")
