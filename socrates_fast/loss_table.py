"""Every loss, in one table. Its name there is the name of its rule in each kernel backend."""

from collections.abc import Callable, Mapping
from math import inf
from typing import Any, NamedTuple

from socrates_fast.reference import formulas


class LossEntry(NamedTuple):
    """A loss's formula, and how the public interface reaches it."""

    oracle: formulas.Formula
    options: tuple[str, ...]  # The numbers that its rule reads, of those in `RANGES`.
    function: str | None  # Its public name, in the package and in `reference`.
    module: str | None  # The public name of its class.
    arguments: Mapping[str, Any] = {}  # The arguments that make that function use this rule.
    warm_up: str | None = None  # The loss that stands in for it at first. Without one, t stays 1.

    @property
    def idk(self) -> bool:
        return self.oracle.idk

    @property
    def has_targets(self) -> bool:
        return self.oracle.source is not None


# The numbers that a rule can read: the test of a valid value, and that test in words.
RANGES: dict[str, tuple[Callable[[float], bool], str]] = {
    "gamma": (lambda value: 0 <= value < inf, "finite and at least 0"),
    "momentum": (lambda value: 0 < value <= 1, "in (0, 1]"),
    "reward": (lambda value: 0 < value < inf, "positive and finite"),
}

LOSSES = {
    "socrates": LossEntry(formulas.SOCRATES, ("gamma", "momentum"), "socrates_loss", "SocratesLoss"),
    "socrates authors": LossEntry(
        formulas.SOCRATES_AUTHORS,
        ("gamma", "momentum"),
        "socrates_loss",
        "SocratesLoss",
        {"variant": "authors"},
    ),
    "sat": LossEntry(formulas.SAT, ("momentum",), "sat_loss", "SATLoss", warm_up="warm-up"),
    "gamblers": LossEntry(formulas.GAMBLERS, ("reward",), "gamblers_loss", "GamblersLoss", warm_up="warm-up"),
    "focal": LossEntry(formulas.FOCAL, ("gamma",), "focal_loss", "FocalLoss"),
    "warm-up": LossEntry(formulas.WARM_UP, (), None, None),
}
