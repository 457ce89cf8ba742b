"""From a model's outputs to the outcomes that a threshold is fitted to, or audited on."""

from typing import Any

import numpy as np
from torch import Tensor

from socrates_fast.backends import Backend
from socrates_fast.metrics.inputs import as_tensor
from socrates_fast.selection.heldout import HeldOut
from socrates_fast.selection.outcomes import Outcomes, Samples
from socrates_fast.selection.voting import Vote, vote


class OutcomeCollector:
    """Keeps about six bytes of each row, and no logits. Without labels, every row counts as right."""

    def __init__(self, score: Any, temperature: float, backend: Backend) -> None:
        self.score = score
        self.temperature = temperature
        self.backend: Backend = backend
        self.columns: int | None = None
        self.labelled = True
        # A bytearray grows in place, where joining the pieces would hold everything twice.
        self._buffers = (bytearray(), bytearray(), bytearray())
        self._dtypes: list[np.dtype] = []
        self._sizes: list[np.ndarray] = []
        self._positions = 0

    def add(self, held_out: HeldOut, samples: np.ndarray | None = None) -> None:
        """Add all samples, or those that the mask `samples` marks."""
        if self.columns is not None and (self.columns, bool(self._sizes)) != (
            held_out.columns,
            held_out.positional,
        ):
            raise ValueError(
                f"its shape {tuple(held_out.outputs.shape)} has other columns or dimensions than the first"
            )
        if self.columns is not None and self.labelled != (held_out.labels is not None):
            raise ValueError("either every batch has labels, or none has")
        self.columns = held_out.columns
        self.labelled = held_out.labels is not None
        sizes = np.zeros(len(held_out) if held_out.positional else 0, np.int64)
        for piece in held_out.pieces(samples):
            scanned = held_out.scores(piece, [self.score], self.temperature, self.backend)
            prediction = scanned.prediction.cpu().numpy()
            correct = prediction == (prediction if piece.labels is None else piece.labels)
            self._append(
                scanned.key(self.score).cpu().numpy(),
                correct,
                prediction.astype(np.min_scalar_type(self.columns)),
            )
            if held_out.positional:
                sample = piece.numbers // held_out.positions
                sizes[sample[0] : sample[-1] + 1] += np.bincount(sample - sample[0])
        if held_out.positional:
            self._sizes.append(sizes if samples is None else sizes[samples])
            self._positions = max(self._positions, held_out.positions)

    def outcomes(self) -> Outcomes:
        if not self._dtypes:
            raise ValueError(
                "there are no rows" if not self._positions else "there are no rows that are not ignored"
            )
        key, correct, prediction = map(np.frombuffer, self._buffers, self._dtypes)
        if not self._sizes:
            return Outcomes(key, correct, prediction)
        sizes = np.concatenate(self._sizes)
        return Outcomes(key, correct, prediction, Samples(len(sizes), self._positions, sizes[sizes > 0]))

    def _append(self, *fields: np.ndarray) -> None:
        self._dtypes = self._dtypes or [field.dtype for field in fields]
        for buffer, dtype, field in zip(self._buffers, self._dtypes, fields, strict=True):
            buffer.extend(field.astype(dtype, copy=False).tobytes())


def voted_outcomes(
    voted: Vote, score: str, originals: HeldOut, samples: np.ndarray | None = None
) -> Outcomes:
    """The outcomes of a vote over the views of `originals`: all, or those that the mask `samples` marks."""
    numbers = [piece.numbers for piece in originals.pieces(samples)]
    if not numbers:
        raise ValueError("there are no rows")
    rows = np.concatenate(numbers)
    prediction = voted.label.cpu().numpy()[rows]
    labels = (
        prediction if originals.labels is None else as_tensor(originals.labels, "labels").cpu().numpy()[rows]
    )
    return Outcomes(voted.key(score).cpu().numpy()[rows], prediction == labels, prediction)


def scan_outcomes(
    held_out: HeldOut,
    views: Tensor | None,
    score: str,
    temperature: float,
    backend: Backend,
    samples: np.ndarray | None,
) -> Outcomes:
    """The outcomes of `held_out`, or of a vote over its `views`: all, or those that `samples` marks."""
    if views is not None:
        voted = vote(views, idk=held_out.idk, kind=held_out.kind, temperature=temperature, backend=backend)
        return voted_outcomes(voted, score, held_out, samples)
    collector = OutcomeCollector(score, temperature, backend)
    collector.add(held_out, samples)
    return collector.outcomes()
