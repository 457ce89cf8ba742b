"""What every loss module does: the warm-up, the running targets and their state."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_compiling

from socrates_fast.backends import Backend, check_backend
from socrates_fast.loss_table import LOSSES
from socrates_fast.losses import specs
from socrates_fast.losses.dispatch import MeterSink, fused_loss
from socrates_fast.losses.head import head_loss
from socrates_fast.losses.prepare import check_logits
from socrates_fast.losses.targets import RunningTargets
from socrates_fast.reference.batch import Reduction
from socrates_fast.torch_private import ModuleWithOwnState
from socrates_kernels.interface import LossSpec


class Criterion(ModuleWithOwnState):
    """A subclass names its entry of the table in `_rule`, and sets that entry's options before this runs."""

    _SHOWN: tuple[str, ...]

    def __init__(
        self,
        running: RunningTargets | None,
        warmup_epochs: int,
        weight: Tensor | None,
        ignore_index: int,
        reduction: Reduction,
        backend: Backend,
        class_dim: int,
        label_smoothing: float,
        overwrite: bool,
    ) -> None:
        super().__init__()
        if not warmup_epochs >= 0:
            raise ValueError(f"warmup_epochs is {warmup_epochs}; it must be at least 0")
        check_backend(backend)
        self._running = running
        self.warmup_epochs = warmup_epochs
        self.weight = weight
        self.ignore_index = ignore_index
        self.reduction = reduction
        self.backend = backend
        self.class_dim = class_dim
        self.label_smoothing = label_smoothing
        self.overwrite = overwrite
        self._begin(None)

    def __setattr__(self, name: str, value: Any) -> None:
        """An option may change between steps. It is checked then, and not in every step."""
        super().__setattr__(name, value)
        if "warming_up" in self.__dict__ and name not in ("_learning", "_resting"):
            self._make_specs()

    def __setstate__(self, state: dict[str, Any]) -> None:
        """A module that an earlier release pickled lacks the later options."""
        super().__setstate__({"class_dim": 1, "label_smoothing": 0.0, "overwrite": False} | state)
        self._begin(self.epoch)

    def _rule(self) -> str:
        raise NotImplementedError

    @property
    def idk(self) -> bool:
        """Whether it takes the last column for an idk output."""
        return self._learning.idk

    def forward(
        self, logits: Tensor, labels: Tensor, index: Tensor | None = None, *, meter: MeterSink | None = None
    ) -> Tensor:
        """The loss of a batch. A `meter` is filled in the same pass, without ignored and non-finite rows.

        In `eval()` mode or with gradients disabled, t is 1, no target moves and no index is needed.
        """
        check_logits(logits)
        targets, spec = self._step(logits, index)
        return fused_loss(
            logits,
            labels,
            targets,
            index,
            self.weight,
            spec,
            self.backend,
            self.class_dim,
            self.overwrite,
            meter,
        )

    def linear(
        self,
        hidden: Tensor,
        weight: Tensor,
        labels: Tensor,
        index: Tensor | None = None,
        *,
        bias: Tensor | None = None,
        meter: MeterSink | None = None,
    ) -> Tensor:
        """`self(F.linear(hidden, weight, bias), labels, index)` with the classes last, a chunk at a time.

        >>> from socrates_fast import SocratesLoss
        >>> head = torch.nn.Linear(16, 1000 + 1)
        >>> tokens = torch.randint(1000, (2, 7))
        >>> SocratesLoss(None).linear(torch.randn(2, 7, 16), head.weight, tokens, bias=head.bias).backward()
        """
        if not isinstance(hidden, Tensor):
            raise TypeError(f"hidden must be a floating-point tensor, not {type(hidden).__name__}")
        targets, spec = self._step(hidden, index)
        return head_loss(hidden, weight, bias, labels, targets, index, self.weight, spec, self.backend, meter)

    def set_epoch(self, epoch: int) -> None:
        """Begin an epoch, counted from 0. It calls `sync`, so every rank must call it."""
        if not epoch >= 0:
            raise ValueError(f"epoch is {epoch}; epochs count from 0")
        self.sync()
        self._begin(int(epoch))

    def sync(self) -> None:
        """Merge the targets that each rank moved. This is a collective, and no other call communicates."""
        if self._running is not None:
            self._running.sync()

    def extra_repr(self) -> str:
        unusual = [name for name in ("label_smoothing", "overwrite") if getattr(self, name)]
        names = [*self._SHOWN, *["class_dim"] * (self.class_dim != 1), *unusual]
        return ", ".join(f"{name}={getattr(self, name)!r}" for name in names)

    def _step(self, inputs: Tensor, index: Tensor | None) -> tuple[Tensor | None, LossSpec]:
        """The targets that this step moves, and its spec."""
        if not (self.training and torch.is_grad_enabled()):
            return None, self._resting
        if self._awaits_epoch:
            raise ValueError("this loss has a warm-up: call criterion.set_epoch(epoch) before each epoch")
        running = self._running
        if running is not None and index is None:
            raise ValueError(
                "training needs each sample's index: wrap the dataset in WithIndex, and call "
                "criterion(logits, labels, index). To validate, use torch.no_grad() or criterion.eval(); "
                "for a stream or a single pass, make the loss with num_samples=None"
            )
        if self.warming_up:
            return None, self._resting
        if running is None:
            return None, self._learning
        if running.values.device != inputs.device:
            running.move_to(inputs.device)
        if isinstance(index, Tensor) and not is_compiling():
            running.count(index.numel())
        return running.values, self._learning

    def _make_specs(self) -> None:
        rule = self._rule()
        if self.warming_up:
            rule = LOSSES[rule].warm_up or rule
        options = {name: getattr(self, name) for name in LOSSES[rule].options}
        self._learning = specs.checked(
            rule, self.ignore_index, self.reduction, self.label_smoothing, **options
        )
        self._resting = specs.frozen(self._learning)

    def _begin(self, epoch: int | None) -> None:
        # A step reads these two and not the epoch, on which torch.compile would specialise.
        self.epoch = epoch
        self._awaits_epoch = epoch is None and self.warmup_epochs > 0
        self.warming_up = epoch is not None and epoch < self.warmup_epochs

    def _follow(self, device_of: Callable[[Tensor], torch.device]) -> None:
        if self._running is not None:
            self._running.move_to(device_of(self._running.values))
        if self.weight is not None:
            self.weight = self.weight.to(device_of(self.weight))

    def _own_state(self) -> dict[str, Tensor]:
        epoch = {"epoch": torch.tensor(-1 if self.epoch is None else self.epoch)}
        return epoch if self._running is None else {"targets": self._running.values, **epoch}

    def _before_saving(self) -> None:
        if self._running is not None:
            self._running.check_saveable()

    def _load_own_state(self, state: dict[str, Tensor]) -> None:
        if self._running is not None and "targets" in state:
            if state["targets"].shape != self._running.values.shape:
                raise ValueError(
                    f"the state has running targets for {state['targets'].numel()} samples, but this loss "
                    f"has {len(self._running.values)}"
                )
            self._running.load(state["targets"])
        if "epoch" in state:
            self._begin(None if state["epoch"] < 0 else int(state["epoch"]))


class CriterionWithTargets(Criterion):
    @property
    def targets(self) -> Tensor:
        """The float32 running targets, which follow the logits to their device. Empty if none are stored."""
        return torch.empty(0, dtype=torch.float32) if self._running is None else self._running.values

    @targets.setter
    def targets(self, values: Tensor) -> None:
        if self._running is None:
            raise ValueError("this loss stores no targets: it was made with num_samples=None")
        self._running.load(values)

    @property
    def num_samples(self) -> int | None:
        return None if self._running is None else len(self._running.values)
