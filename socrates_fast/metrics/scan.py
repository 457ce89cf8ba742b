"""The one read of the logits that every metric starts from."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from numbers import Integral
from typing import NamedTuple

import torch
from torch import Tensor

from socrates_fast.backends import Backend, check_backend, kernels, resolve_rows
from socrates_fast.metrics import inputs
from socrates_fast.metrics.inputs import Array, Kind
from socrates_fast.rows import as_rows, positions_of, row_at
from socrates_fast.torch_private import compiler_is_loaded
from socrates_kernels.interface import LAST_ROW, ScoreSpec, Tally, check_temperature

_untraced: dict[Callable, Callable] = {}  # Making a wrapper costs as much as scanning a small batch.


class Prepared(NamedTuple):
    """A model's outputs as rows, their flat labels if any, and the labels' own shape."""

    outputs: Tensor
    labels: Tensor | None
    positions: tuple[int, ...]


@dataclass(frozen=True)
class Scanner:
    """How a model's outputs are to be read."""

    idk: bool
    kind: Kind
    temperature: float
    backend: Backend
    class_dim: int = 1
    ignore_index: int | None = None

    def __post_init__(self) -> None:
        inputs.check_options(self.idk, self.kind)
        check_temperature(self.temperature)
        check_backend(self.backend)
        if self.ignore_index is not None and not isinstance(self.ignore_index, Integral):
            raise ValueError(f"ignore_index is {self.ignore_index!r}; it must be a whole number, or None")

    def scan(
        self,
        values: Array,
        labels: Array,
        *,
        bins: int = 0,
        resolution: int = 0,
        full: bool = False,
        keep: Collection[str] = (),
    ) -> tuple[Tally, dict[str, Tensor]]:
        """A fresh tally, on the CPU, and the flat fields to `keep` of the rows that are not ignored."""
        prepared = self.prepare(values, labels)
        if not prepared.outputs.numel():
            raise ValueError("there are no rows")
        tally = Tally.zeros(tally_device(prepared.outputs.device), int(bins), int(resolution), full)
        tally, fields = self._checked(prepared, tally, keep)
        if self.ignore_index is None or prepared.labels is None:
            return tally, fields
        counted = prepared.labels != self.ignore_index
        if not counted.any():
            raise ValueError(f"there are no rows: every label is ignore_index, {self.ignore_index}")
        return tally, {name: field[counted] for name, field in fields.items()}

    def fields(
        self, values: Array, labels: Array | None, keep: Collection[str], first_row: int = 0
    ) -> dict[str, Tensor]:
        """The fields to `keep`, in the labels' shape. Those of an ignored row are arbitrary."""
        prepared = self._unlabelled(values) if labels is None else self.prepare(values, labels)
        tally = Tally.zeros(tally_device(prepared.outputs.device), 0, 0, False)
        _, fields = self._checked(prepared, tally, keep, first_row)
        return {name: field.view(prepared.positions) for name, field in fields.items()}

    def prepare(self, values: Array, labels: Array) -> Prepared:
        outputs = inputs.as_outputs(values, self.kind, self.class_dim)
        flat = inputs.flat_labels(labels, outputs.shape, self.class_dim).to(outputs.device)
        return Prepared(as_rows(outputs, self.class_dim), flat, positions_of(outputs.shape, self.class_dim))

    def add(
        self, prepared: Prepared, tally: Tally, first_row: int, keep: Collection[str] = ()
    ) -> dict[str, Tensor]:
        """Add the rows to `tally`, with no host sync."""
        logits = inputs.to_logits(prepared.outputs, self.kind)
        score_rows = kernels(resolve_rows(self.backend, logits)).score_rows
        if compiler_is_loaded():
            # A launcher works on addresses, which cannot be traced. `is_compiling` would miss the frames that
            # torch.compile runs as they are, and whose callees it still traces.
            if score_rows not in _untraced:
                _untraced[score_rows] = torch.compiler.disable(score_rows)
            score_rows = _untraced[score_rows]
        ignore_index = None if self.ignore_index is None else int(self.ignore_index)
        spec = ScoreSpec(bool(self.idk), float(self.temperature), ignore_index, first_row)
        return score_rows(
            logits, prepared.labels, spec, self._with_slack(tally, prepared.outputs.dtype), keep
        )

    def suspect(self, prepared: Prepared) -> Tensor | None:
        """Return whether the first rows are probabilities that are read as logits, with no host sync."""
        rows = prepared.outputs[:64]
        return inputs.are_probabilities(rows) if self.kind == "logits" and rows.numel() else None

    def raise_fault(self, tally: Tally, prepared: Prepared, first_row: int) -> None:
        """Name the first faulty one of these rows, if the tally marks one."""
        if mark := max(tally.faults.tolist()):
            own = LAST_ROW - mark - first_row
            # A position is named within its batch, and a row within all batches.
            number = own if len(prepared.positions) > 1 else first_row + own
            raise self.fault_in(tally, prepared, own, number, prepared.positions)

    def fault_in(
        self, tally: Tally, prepared: Prepared, own: int, number: int, positions: Sequence[int]
    ) -> ValueError:
        """The error for row `own` of these, which the caller knows as `number` among `positions`."""
        no_softmax, bad_label = tally.faults.tolist()
        if prepared.labels is not None and bad_label >= no_softmax:
            classes = prepared.outputs.shape[1] - self.idk
            return inputs.label_error(int(prepared.labels[own]), number, classes, positions)
        return inputs.row_error(row_at(prepared.outputs, own), number, self.kind, positions)

    def _unlabelled(self, values: Array) -> Prepared:
        outputs = inputs.as_outputs(values, self.kind, self.class_dim)
        return Prepared(as_rows(outputs, self.class_dim), None, positions_of(outputs.shape, self.class_dim))

    def _checked(
        self, prepared: Prepared, tally: Tally, keep: Collection[str], first_row: int = 0
    ) -> tuple[Tally, dict[str, Tensor]]:
        fields = self.add(prepared, tally, first_row, keep)
        # A few entries rule out probabilities for nearly all logits. A GPU sends them with the tally.
        glimpse = (
            row_at(prepared.outputs, 0)[:16].to("cpu", non_blocking=tally.words.is_cuda)
            if prepared.outputs.numel()
            else None
        )
        tally = tally.to("cpu")
        self.raise_fault(tally, prepared, first_row)
        entries = [] if glimpse is None or self.kind == "probs" else glimpse.tolist()
        if (
            entries
            and min(entries) >= 0
            and sum(entries) < 1.1
            and inputs.are_probabilities(prepared.outputs)
        ):
            inputs.warn_of_probabilities()
        return self._with_slack(tally, prepared.outputs.dtype), fields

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
