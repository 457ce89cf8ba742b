"""What the jobs share."""

from importlib.util import find_spec
from typing import Any, ClassVar

import torch
from torch import Tensor

from socrates_fast.backends import Backend
from socrates_fast.benchmarking.cases import Case
from socrates_fast.benchmarking.formulas import FORMULAS


class Unavailable(Exception):
    """A rival cannot run here. The message says why."""


class Job:
    """One case's inputs, and a method for each contender that returns the call to time.

    A method for one of this package's own first checks its result, and notes the error in `errors`.
    """

    TITLES: ClassVar[dict[str, str]]
    USUAL: ClassVar[tuple[str, ...]]

    def __init__(self, case: Case, device: torch.device, backend: Backend = "auto") -> None:
        self.case = case
        self.device = device
        self.backend = backend
        self.formula = FORMULAS[case.loss]
        self.errors: list[float] = []

    @staticmethod
    def bytes_needed(case: Case) -> int:
        """About the most that the usual contenders and the check hold at once."""
        raise NotImplementedError

    def _criterion(self, index: Tensor | None, **options: Any) -> tuple[Any, Tensor | None]:
        """The case's loss with a target for each entry of `index`, and the index if that loss takes one."""
        size = [None if index is None else index.numel()] if self.formula.entry.has_targets else []
        criterion = self.formula.module(*size, backend=self.backend, **options).to(self.device)
        return criterion, index if self.formula.entry.has_targets else None

    def _require_liger(self) -> None:
        if self.device.type != "cuda":
            raise Unavailable("it needs a GPU")
        if not find_spec("liger_kernel"):
            raise Unavailable("it is not installed")
