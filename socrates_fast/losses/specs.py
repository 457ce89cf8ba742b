"""From a loss's options, checked, to the rule and the numbers that the kernels take."""

from math import inf

from socrates_kernels.interface import FOCAL, GAMBLERS, SAT, SOCRATES_AUTHORS, SOCRATES_PAPER, LossSpec

REDUCTIONS = ("mean", "sum", "none")  # in the order of the kernels' codes


def socrates(gamma: float, momentum: float, variant: str, ignore_index: int, reduction: str) -> LossSpec:
    if variant not in ("paper", "authors"):
        raise ValueError(f"variant is {variant!r}; it must be 'paper' or 'authors'")
    rule = SOCRATES_PAPER if variant == "paper" else SOCRATES_AUTHORS
    return _checked(rule, True, reduction, ignore_index, gamma, momentum)


def sat(momentum: float, ignore_index: int, reduction: str) -> LossSpec:
    return _checked(SAT, True, reduction, ignore_index, momentum=momentum)


def gamblers(reward: float, ignore_index: int, reduction: str) -> LossSpec:
    return _checked(GAMBLERS, True, reduction, ignore_index, reward=reward)


def focal(gamma: float, ignore_index: int, reduction: str) -> LossSpec:
    return _checked(FOCAL, False, reduction, ignore_index, gamma)


def real_cross_entropy(ignore_index: int, reduction: str) -> LossSpec:
    """−ln q_y, the warm-up of SAT and Deep Gamblers."""
    return _checked(FOCAL, True, reduction, ignore_index)


def _checked(
    rule: int,
    idk: bool,
    reduction: str,
    ignore_index: int,
    gamma: float = 0.0,
    momentum: float = 1.0,
    reward: float = 1.0,
) -> LossSpec:
    if reduction not in REDUCTIONS:
        raise ValueError(f"reduction is {reduction!r}; it must be 'mean', 'sum' or 'none'")
    if not isinstance(ignore_index, int):
        raise TypeError(f"ignore_index is {ignore_index!r}; it must be an int")
    if not 0 <= gamma < inf:
        raise ValueError(f"gamma is {gamma}; it must be finite and at least 0")
    if not 0 < momentum <= 1:
        raise ValueError(f"momentum is {momentum}; it must be in (0, 1]")
    if not 0 < reward < inf:
        raise ValueError(f"reward is {reward}; it must be positive and finite")
    code = REDUCTIONS.index(reduction)
    return LossSpec(rule, idk, code, ignore_index, float(gamma), float(momentum), float(reward))
