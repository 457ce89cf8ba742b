"""From a loss's options, checked, to the rule and the numbers that the kernels take."""

from math import inf
from typing import Any

from socrates_fast.loss_table import LOSSES
from socrates_kernels.interface import LossSpec

REDUCTIONS = ("mean", "sum", "none")  # in the order of the kernels' codes
_FIELDS = LossSpec._fields


def socrates_rule(variant: str) -> str:
    if variant not in ("paper", "authors"):
        raise ValueError(f"variant is {variant!r}; it must be 'paper' or 'authors'")
    return "socrates" if variant == "paper" else "socrates authors"


def checked(
    rule: str,
    ignore_index: int = -100,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
    *,
    gamma: float = 0.0,
    momentum: float = 1.0,
    reward: float = 1.0,
) -> LossSpec:
    if reduction not in REDUCTIONS:
        raise ValueError(f"reduction is {reduction!r}; it must be 'mean', 'sum' or 'none'")
    if not isinstance(ignore_index, int):
        raise TypeError(f"ignore_index is {ignore_index!r}; it must be an int")
    if not 0 <= label_smoothing <= 1:
        raise ValueError(f"label_smoothing is {label_smoothing}; it must be in [0, 1]")
    if not 0 <= gamma < inf:
        raise ValueError(f"gamma is {gamma}; it must be finite and at least 0")
    if not 0 < momentum <= 1:
        raise ValueError(f"momentum is {momentum}; it must be in (0, 1]")
    if not 0 < reward < inf:
        raise ValueError(f"reward is {reward}; it must be positive and finite")
    return LossSpec(
        rule=rule,
        idk=LOSSES[rule].oracle.idk,
        reduction=REDUCTIONS.index(reduction),
        ignore_index=ignore_index,
        gamma=float(gamma),
        momentum=float(momentum),
        reward=float(reward),
        smoothing=float(label_smoothing),
    )


def frozen(spec: LossSpec) -> LossSpec:
    """With t held where it is."""
    return _with(spec, momentum=1.0)


def for_mixed_labels(spec: LossSpec, classes: int) -> LossSpec:
    if spec.smoothing:
        raise ValueError("label_smoothing does not go with mixed labels; have the mixer smooth them instead")
    if 0 <= spec.ignore_index < classes:
        raise ValueError(f"ignore_index {spec.ignore_index} is a class, which mixed labels cannot leave out")
    # The label −1 marks a row that is no mixed label, and must not pass as ignored.
    return _with(spec, mixed=True, ignore_index=-100)


def _with(spec: LossSpec, **changes: Any) -> LossSpec:
    """Not `_replace`, of which torch.compile 2.11 makes a tuple that is too short."""
    return LossSpec(*[changes.get(name, spec[place]) for place, name in enumerate(_FIELDS)])
