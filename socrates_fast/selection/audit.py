"""Whether a certificate still holds on new rows."""

from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass
from typing import Any

from socrates_fast.metrics.table import class_table, class_title, line, percent


@dataclass(frozen=True)
class ClassAudit:
    """The rows predicted as one class. `violated` is None unless the class has a certificate of its own."""

    label: int
    name: str | None
    n: int = 0
    accepted: int = 0
    errors: int | None = None
    coverage: float | None = None
    risk: float | None = None
    violated: bool | None = None


@dataclass(frozen=True)
class Audit:
    """A selector on new rows. What needs labels is None without them.

    `risk` is the error rate among the accepted rows, `interval` its 95% interval, and `error_rate` that among
    all rows. `violated` says that the risk is above `target_risk`, and is None where there is no such target.
    `shifted` says that the coverage is not `fitted_coverage`. Each is a test at 1%.
    """

    n: int
    samples: int | None
    accepted: int
    errors: int | None
    coverage: float
    risk: float | None
    interval: tuple[float, float] | None
    error_rate: float | None
    target_risk: float | None
    fitted_coverage: float | None
    violated: bool | None
    shifted: bool | None
    classes: Sequence[ClassAudit] | None

    def to_dict(self) -> dict[str, Any]:
        return asdict(self)

    @property
    def verdict(self) -> str:
        """What the test of the risk found, in a sentence."""
        if self.target_risk is None:
            return "The selector has no target risk to test."
        if self.violated is None:
            return "The certificate is not tested: that takes labels."
        if not self.accepted:
            return "The certificate is not tested: no row is accepted."
        target = f"{100 * self.target_risk:g}%"
        if not self.violated:
            return f"The certificate stands: no evidence that the risk is above {target}."
        names = [class_title(each.label, each.name) for each in self.classes or () if each.violated]
        where = f" for the predicted class {', '.join(names)}" if names else ""
        return f"The certificate is violated: the risk is above {target}{where}."

    def __str__(self) -> str:
        lines = [*self._class_lines(), ""] if self.classes else []
        lines.append(self.verdict)
        if self.shifted:
            lines.append("Coverage has shifted, so these inputs differ from the fitting rows.")
        fitted = "" if self.fitted_coverage is None else f"; {self.fitted_coverage:.2%} when fitted"
        lines.append(
            f"{line('Coverage', [percent(self.coverage)])}   ({self.accepted:,} of {self.n:,} rows{fitted})"
        )
        if self.error_rate is not None:
            ends = "" if self.interval is None else f"   [{', '.join(map(percent, self.interval))}]"
            lines.append(line("Error, no threshold", [percent(self.error_rate)]))
            lines.append(line("Error, with threshold", [percent(self.risk)]) + ends)
        return "\n".join(lines)

    def _class_lines(self) -> list[str]:
        cells: dict[str, Callable[[dict[str, Any]], str]] = {
            "Rows": lambda entry: f"{entry['n']:,}",
            "Coverage": lambda entry: percent(entry["coverage"]),
            "Risk": lambda entry: percent(entry["risk"]),
        }
        return class_table(
            "Predicted class",
            [vars(each) for each in self.classes or ()],
            cells,
            lambda entry: (
                not entry["violated"],
                not entry["n"],
                -(entry["risk"] or 0),
                entry["coverage"] or 0,
            ),
        )
