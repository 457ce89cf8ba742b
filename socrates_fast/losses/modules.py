"""The losses as modules, which add the warm-up and own the running targets."""

from typing import Any

from torch import Tensor

from socrates_fast.backends import Backend
from socrates_fast.losses import specs
from socrates_fast.losses.criterion import Criterion, CriterionWithTargets
from socrates_fast.losses.targets import RunningTargets
from socrates_fast.reference.batch import Reduction
from socrates_fast.reference.losses import Variant


class SocratesLoss(CriterionWithTargets):
    """`socrates_loss` with `num_samples` running targets. In a warm-up t stays 1.

    With `num_samples=None` none is stored and no index is needed: every row is a first visit.

    >>> import torch
    >>> criterion = SocratesLoss(3)
    >>> logits = torch.tensor([[0.0, 0.0, -30.0]], requires_grad=True)
    >>> criterion(logits, torch.tensor([0]), index=torch.tensor([1])).backward()
    >>> criterion.targets
    tensor([1.0000, 0.9500, 1.0000])
    """

    _SHOWN = ("num_samples", "gamma", "momentum", "variant", "warmup_epochs")

    def __init__(
        self,
        num_samples: int | None,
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
        class_dim: int = 1,
        label_smoothing: float = 0.0,
        overwrite: bool = False,
    ) -> None:
        self.gamma = gamma
        self.momentum = momentum
        self.variant = variant
        running = None if num_samples is None else RunningTargets(num_samples, process_group)
        super().__init__(
            running,
            warmup_epochs,
            weight,
            ignore_index,
            reduction,
            backend,
            class_dim,
            label_smoothing,
            overwrite,
        )

    def _rule(self) -> str:
        return specs.socrates_rule(self.variant)


class SATLoss(CriterionWithTargets):
    """`sat_loss` with `num_samples` running targets, or none. A warm-up is −ln q_y."""

    _SHOWN = ("num_samples", "momentum", "warmup_epochs")

    def __init__(
        self,
        num_samples: int | None,
        *,
        warmup_epochs: int = 0,
        process_group: Any = None,
        momentum: float = 0.9,
        weight: Tensor | None = None,
        ignore_index: int = -100,
        reduction: Reduction = "mean",
        backend: Backend = "auto",
        class_dim: int = 1,
        label_smoothing: float = 0.0,
        overwrite: bool = False,
    ) -> None:
        self.momentum = momentum
        running = None if num_samples is None else RunningTargets(num_samples, process_group)
        super().__init__(
            running,
            warmup_epochs,
            weight,
            ignore_index,
            reduction,
            backend,
            class_dim,
            label_smoothing,
            overwrite,
        )

    def _rule(self) -> str:
        return "sat"


class GamblersLoss(Criterion):
    """`gamblers_loss`. A warm-up is cross-entropy on the real classes."""

    _SHOWN = ("reward", "warmup_epochs")

    def __init__(
        self,
        *,
        warmup_epochs: int = 0,
        reward: float = 2.2,
        weight: Tensor | None = None,
        ignore_index: int = -100,
        reduction: Reduction = "mean",
        backend: Backend = "auto",
        class_dim: int = 1,
        label_smoothing: float = 0.0,
        overwrite: bool = False,
    ) -> None:
        self.reward = reward
        super().__init__(
            None,
            warmup_epochs,
            weight,
            ignore_index,
            reduction,
            backend,
            class_dim,
            label_smoothing,
            overwrite,
        )

    def _rule(self) -> str:
        return "gamblers"


class FocalLoss(Criterion):
    """`focal_loss`, for a model with no idk output. It has no state."""

    _SHOWN = ("gamma",)

    def __init__(
        self,
        *,
        gamma: float = 2.0,
        weight: Tensor | None = None,
        ignore_index: int = -100,
        reduction: Reduction = "mean",
        backend: Backend = "auto",
        class_dim: int = 1,
        label_smoothing: float = 0.0,
        overwrite: bool = False,
    ) -> None:
        self.gamma = gamma
        super().__init__(
            None, 0, weight, ignore_index, reduction, backend, class_dim, label_smoothing, overwrite
        )

    def _rule(self) -> str:
        return "focal"

    def _own_state(self) -> dict[str, Tensor]:
        return {}
