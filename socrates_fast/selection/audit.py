"""The result of checking a certificate on new rows, and its text."""

from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass
from typing import Any, Literal

from socrates_fast.metrics.table import class_table, class_title, line, percent

Status = Literal["holds", "inconclusive", "violated"]
_LISTED = 10


@dataclass(frozen=True)
class ClassAudit:
    """An audit's figures for the rows predicted as one class. What needs labels is None without them.

    Attributes:
        label: The class's number.
        name: Its name, if the selector knows it.
        n: The number of its rows.
        accepted: How many of them are accepted.
        errors: How many of the accepted ones are wrong.
        coverage: `accepted / n`, or None without rows.
        risk: `errors / accepted`, or None if no row is accepted.
        violated: Whether `status` is "violated", or None where that is None.
        status: As `Audit.status`, or None unless the class has a `target`.
        target: The class's own certified target, or None if it has none.
    """

    label: int
    name: str | None
    n: int = 0
    accepted: int = 0
    errors: int | None = None
    coverage: float | None = None
    risk: float | None = None
    violated: bool | None = None
    status: Status | None = None
    target: float | None = None


@dataclass(frozen=True)
class Audit:
    """How a selector does on new rows. `print` shows it. What needs labels is None without them.

    Attributes:
        n: The number of rows, tokens or pixels.
        samples: For tokens or pixels, the number of independent samples.
        accepted: How many rows are accepted.
        errors: How many of the accepted rows are wrong.
        coverage: `accepted / n`.
        risk: `errors / accepted`, or None if no row is accepted.
        interval: The 95% interval of `risk`.
        error_rate: The error rate among all rows, accepted or not.
        target_risk: The certified risk, or None if the selector has none. Of targets by class, the largest.
        fitted_coverage: The coverage on the fitting rows.
        violated: Whether `status` is "violated", or None where that is None.
        shifted: Whether a two-sided test at 1% finds that coverage is not `fitted_coverage`.
        classes: A `ClassAudit` for each class, or None if the predicted classes are not known.
        status: "violated" if a one-sided test at 1% finds the target exceeded, "holds" if one at 5% finds it
            met, and otherwise "inconclusive". With thresholds for c classes, one class violates it at 1% / c,
            and it holds if it does in every certified class. None without labels or a certified target.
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
    status: Status | None = None

    def to_dict(self) -> dict[str, Any]:
        """Return the fields as plain values, ready for JSON."""
        return asdict(self)

    @property
    def verdict(self) -> str:
        """What the audit found of the certificate, in plain words."""
        if self.target_risk is None:
            return "The selector has no target risk to test."
        if self.status is None:
            return "The certificate is not tested: that takes labels."
        # With thresholds by class, the classes that gave the audit its status stand for it.
        classes = [each for each in self.classes or () if each.status == self.status]
        targets = {each.target for each in classes} or {self.target_risk}
        target = f"{100 * (targets.pop() or 0):g}%" if len(targets) == 1 else "its target"
        if self.status == "holds":
            return f"The certificate holds: the risk is within {target}{' in every class' * bool(classes)}."
        if self.status == "violated":
            return f"The certificate is violated: the risk is above {target}{_naming(classes)}."
        if self.risk is None:
            return "The audit is inconclusive: no row is accepted."
        above = [each for each in classes if (each.risk or 0) > (each.target or 0)]
        if above or (not classes and self.risk > self.target_risk):
            finding = f"the observed risk is above the target{_naming(above) or f' of {target}'}"
            return f"The audit is inconclusive: {finding}, but on so few rows that may be chance."
        finding = f"too few rows to show that the risk is within {target}{_naming(classes)}"
        return f"The audit is inconclusive: {finding}."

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
            lines.append(line("Error, no threshold", [percent(self.error_rate)]))
            lines.append(line("Error, with threshold", [percent(self.risk)]) + _ends(self.interval))
        return "\n".join(lines)

    def _class_lines(self) -> list[str]:
        cells: dict[str, Callable[[dict[str, Any]], str]] = {
            "Rows": lambda entry: f"{entry['n']:,}",
            "Coverage": lambda entry: percent(entry["coverage"]),
            "Risk": lambda entry: percent(entry["risk"]),
        }
        return class_table("Predicted class", [*map(vars, self.classes or ())], cells, _worst_first)


def list_classes(classes: Sequence[tuple[int, str | None]]) -> str:
    """Return the first few of these (number, name) pairs as text for a message."""
    return ", ".join([*(class_title(*each) for each in classes[:_LISTED]), *["…"] * (len(classes) > _LISTED)])


def _naming(classes: Sequence[ClassAudit]) -> str:
    names = list_classes([(each.label, each.name) for each in classes])
    return names and f" for the predicted class {names}"


def _ends(interval: tuple[float, float] | None) -> str:
    return "" if interval is None else f"   [{', '.join(map(percent, interval))}]"


def _worst_first(entry: dict[str, Any]) -> tuple:
    return not entry["violated"], not entry["n"], -(entry["risk"] or 0), entry["coverage"] or 0
