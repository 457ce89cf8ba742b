"""The losses as modules, which add the warm-up and own the running targets."""

from collections.abc import Callable
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.compiler import is_compiling

from socrates_fast.backends import Backend, check_backend
from socrates_fast.losses import specs
from socrates_fast.losses.checks import check_logits
from socrates_fast.losses.dispatch import Fillable, row_loss
from socrates_fast.losses.targets import RunningTargets
from socrates_fast.reference.batch import Reduction
from socrates_fast.reference.losses import Variant
from socrates_kernels.interface import LossSpec


class _Loss(nn.Module):
    """A subclass gives its rule in `_spec`, and sets its own options before it calls this constructor."""

    _OPTIONS: tuple[str, ...]

    def __init__(
        self,
        running: RunningTargets | None,
        warmup_epochs: int,
        weight: Tensor | None,
        ignore_index: int,
        reduction: Reduction,
        backend: Backend,
    ) -> None:
        super().__init__()
        if not warmup_epochs >= 0:
            raise ValueError(f"warmup_epochs is {warmup_epochs}; it must be at least 0")
        self._running, self.warmup_epochs, self.weight = running, warmup_epochs, weight
        self.ignore_index, self.reduction, self.backend = ignore_index, reduction, backend
        check_backend(backend)
        self._begin(None)

    def __setattr__(self, name: str, value: Any) -> None:
        """An option may change between steps. It is checked then, and not in every step."""
        super().__setattr__(name, value)
        if "warming_up" in self.__dict__ and name != "_current":
            self._current = self._spec()

    def _spec(self) -> LossSpec:
        raise NotImplementedError

    def forward(
        self, logits: Tensor, labels: Tensor, index: Tensor | None = None, *, meter: Fillable | None = None
    ) -> Tensor:
        """The loss of a batch. A `meter` is filled in the same pass, without ignored and non-finite rows.

        In `eval()` mode or with gradients disabled, t is 1, no target moves and no index is needed.
        """
        check_logits(logits)
        running, targets, warming_up = self._running, None, self.warming_up
        if self.training and torch.is_grad_enabled():
            if warming_up is None:
                raise ValueError("this loss has a warm-up: call criterion.set_epoch(epoch) before each epoch")
            if running is not None and index is None:
                raise ValueError(
                    "training needs each sample's index: wrap the dataset in WithIndex, and call "
                    "criterion(logits, labels, index). To validate, use torch.no_grad() or criterion.eval()"
                )
            if running is not None and not warming_up:
                if running.values.device != logits.device:
                    running.move_to(logits.device)
                if not is_compiling():
                    running.count(logits.shape[0])
                targets = running.values
        return row_loss(logits, labels, targets, index, self.weight, self._current, self.backend, meter)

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
        return ", ".join(f"{name}={getattr(self, name)!r}" for name in self._OPTIONS)

    def _begin(self, epoch: int | None) -> None:
        self.epoch = epoch
        # `forward` reads this and not the epoch, on which torch.compile would specialise.
        self.warming_up = self.warmup_epochs > 0 and (None if epoch is None else epoch < self.warmup_epochs)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """Follow `.to(device)`, but no cast."""
        if self._running is not None:
            self._running.move_to(fn(self._running.values[:0]).device)
        if self.weight is not None:
            self.weight = self.weight.to(fn(self.weight[:0]).device)
        return super()._apply(fn, recurse)

    def _state(self) -> dict[str, Tensor]:
        epoch = {"epoch": torch.tensor(-1 if self.epoch is None else self.epoch)}
        return epoch if self._running is None else {"targets": self._running.values, **epoch}

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        if self._running is not None:
            self._running.check_saveable()
        destination.update({prefix + name: value for name, value in self._state().items()})

    def _load_from_state_dict(
        self,
        state: dict[str, Any],
        prefix: str,
        metadata: Any,
        strict: bool,
        missing: list[str],
        unexpected: list[str],
        errors: list[str],
    ) -> None:
        own = self._state()
        given = {key.removeprefix(prefix): value for key, value in state.items() if key.startswith(prefix)}
        missing += [prefix + name for name in own if name not in given]
        unexpected += [prefix + name for name in given if name not in own]
        if self._running is not None and "targets" in given:
            if given["targets"].shape != own["targets"].shape:
                sizes = given["targets"].numel(), own["targets"].numel()
                errors.append(
                    "the state has running targets for {} samples, but this loss has {}".format(*sizes)
                )
                return
            self._running.load(given["targets"])
        if "epoch" in own and "epoch" in given:
            self._begin(None if given["epoch"] < 0 else int(given["epoch"]))


class _LossWithTargets(_Loss):
    _running: RunningTargets

    @property
    def targets(self) -> Tensor:
        """The float32 running targets, one for each sample. They follow the logits to their device."""
        return self._running.values

    @targets.setter
    def targets(self, values: Tensor) -> None:
        self._running.load(values)

    @property
    def num_samples(self) -> int:
        return len(self.targets)


class SocratesLoss(_LossWithTargets):
    """`socrates_loss` with a running target for each of `num_samples` samples. In a warm-up t stays 1.

    >>> criterion = SocratesLoss(len(train_set))
    >>> for images, labels, index in DataLoader(WithIndex(train_set), batch_size=128, shuffle=True):
    ...     criterion(model(images), labels, index).backward()
    """

    _OPTIONS = ("num_samples", "gamma", "momentum", "variant", "warmup_epochs")

    def __init__(
        self,
        num_samples: int,
        *,
        warmup_epochs: int = 0,
        process_group: Any = None,
        gamma: float = 2.0,
        momentum: float = 0.9,
        variant: Variant = "paper",
        weight: Tensor | None = None,
        ignore_index: int = -100,
        reduction: Reduction = "mean",
        backend: Backend = "auto",
    ) -> None:
        self.gamma, self.momentum, self.variant = gamma, momentum, variant
        running = RunningTargets(num_samples, process_group)
        super().__init__(running, warmup_epochs, weight, ignore_index, reduction, backend)

    def _spec(self) -> LossSpec:
        return specs.socrates(self.gamma, self.momentum, self.variant, self.ignore_index, self.reduction)


class SATLoss(_LossWithTargets):
    """`sat_loss` with a running target for each sample. A warm-up is cross-entropy on the real classes."""

    _OPTIONS = ("num_samples", "momentum", "warmup_epochs")

    def __init__(
        self,
        num_samples: int,
        *,
        warmup_epochs: int = 0,
        process_group: Any = None,
        momentum: float = 0.9,
        weight: Tensor | None = None,
        ignore_index: int = -100,
        reduction: Reduction = "mean",
        backend: Backend = "auto",
    ) -> None:
        self.momentum = momentum
        running = RunningTargets(num_samples, process_group)
        super().__init__(running, warmup_epochs, weight, ignore_index, reduction, backend)

    def _spec(self) -> LossSpec:
        if self.warming_up:
            return specs.real_cross_entropy(self.ignore_index, self.reduction)
        return specs.sat(self.momentum, self.ignore_index, self.reduction)


class GamblersLoss(_Loss):
    """`gamblers_loss`. A warm-up is cross-entropy on the real classes."""

    _OPTIONS = ("reward", "warmup_epochs")

    def __init__(
        self,
        *,
        warmup_epochs: int = 0,
        reward: float = 2.2,
        weight: Tensor | None = None,
        ignore_index: int = -100,
        reduction: Reduction = "mean",
        backend: Backend = "auto",
    ) -> None:
        self.reward = reward
        super().__init__(None, warmup_epochs, weight, ignore_index, reduction, backend)

    def _spec(self) -> LossSpec:
        if self.warming_up:
            return specs.real_cross_entropy(self.ignore_index, self.reduction)
        return specs.gamblers(self.reward, self.ignore_index, self.reduction)


class FocalLoss(_Loss):
    """`focal_loss`, for a model with no idk output. It has no state."""

    _OPTIONS = ("gamma",)

    def __init__(
        self,
        *,
        gamma: float = 2.0,
        weight: Tensor | None = None,
        ignore_index: int = -100,
        reduction: Reduction = "mean",
        backend: Backend = "auto",
    ) -> None:
        self.gamma = gamma
        super().__init__(None, 0, weight, ignore_index, reduction, backend)

    def _spec(self) -> LossSpec:
        return specs.focal(self.gamma, self.ignore_index, self.reduction)

    def _state(self) -> dict[str, Tensor]:
        return {}
