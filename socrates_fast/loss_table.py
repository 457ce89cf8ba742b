"""Every loss, in one table. Its name there is the name of its rule in each kernel backend."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from socrates_fast.reference import formulas


class LossEntry(NamedTuple):
    oracle: formulas.Formula
    options: tuple[str, ...]  # Those of `formulas.Options` that it reads.
    function: str | None  # Its public name, in the package and in `reference`.
    arguments: Mapping[str, Any] = {}  # What picks it there.
    warm_up: str | None = None  # The loss that stands in for it at first. Without one, t stays 1.

    @property
    def idk(self) -> bool:
        return self.oracle.idk

    @property
    def has_targets(self) -> bool:
        return self.oracle.source is not None


LOSSES = {
    "socrates": LossEntry(formulas.SOCRATES, ("gamma", "momentum"), "socrates_loss"),
    "socrates authors": LossEntry(
        formulas.SOCRATES_AUTHORS, ("gamma", "momentum"), "socrates_loss", {"variant": "authors"}
    ),
    "sat": LossEntry(formulas.SAT, ("momentum",), "sat_loss", warm_up="warm-up"),
    "gamblers": LossEntry(formulas.GAMBLERS, ("reward",), "gamblers_loss", warm_up="warm-up"),
    "focal": LossEntry(formulas.FOCAL, ("gamma",), "focal_loss"),
    "warm-up": LossEntry(formulas.WARM_UP, (), None),
}
