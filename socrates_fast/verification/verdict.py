"""`verify`: every backend that runs here, on hard cases or on the user's own tensors."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from socrates_fast.metrics.inputs import Array, Kind
from socrates_fast.verification import cases
from socrates_fast.verification.engines import find_engines
from socrates_fast.verification.findings import Finding, worst
from socrates_fast.verification.layouts import LaidOut, check_layout
from socrates_fast.verification.outputs import Outputs
from socrates_fast.verification.suite import check_all
from socrates_kernels.interface import DTYPES

# How many logits are checked by default. Triton's interpreter is slow.
_LOGITS = 1 << 20
_INTERPRETED_LOGITS = 1 << 10


@dataclass(frozen=True)
class Verdict:
    """The worst finding of each backend, check, quantity and dtype. It is true if all of them passed.

    `checked` says on what, and `skipped` why a backend could not run.
    """

    findings: tuple[Finding, ...]
    checked: str
    skipped: dict[str, str]

    @property
    def misses(self) -> list[Finding]:
        return [finding for finding in self.findings if not finding.passed]

    @property
    def passed(self) -> bool:
        return not self.misses

    def __bool__(self) -> bool:
        return self.passed

    def __str__(self) -> str:
        lines = [
            f"{miss.backend}, {miss.check}: the {miss.quantity} of {miss.rows} in {miss.dtype} is off by "
            f"{miss.error:.1e}, and the tolerance is {miss.tolerance:.0e}."
            for miss in self.misses
        ]
        return "\n".join([*lines, *self.summary()])

    def summary(self) -> list[str]:
        total = len(self.findings)
        outcome = f"All {total} checks passed" if self else f"{len(self.misses)} of {total} checks FAILED"
        skipped = [f"Skipped {backend}: {obstacle}." for backend, obstacle in self.skipped.items()]
        return [*skipped, f"{outcome}, on {self.checked}."]

    def to_dict(self) -> dict[str, Any]:
        checks = [
            each._asdict()
            | {"error": each.error if math.isfinite(each.error) else None, "passed": each.passed}
            for each in self.findings
        ]
        return {"passed": self.passed, "input": self.checked, "skipped": self.skipped, "checks": checks}


def verify(
    logits: Array | None = None,
    labels: Array | None = None,
    *,
    idk: bool = False,
    class_dim: int = 1,
    ignore_index: int | None = -100,
    kind: Kind = "logits",
    rows: int | None = None,
    dtypes: Sequence[torch.dtype] | None = None,
    progress: Callable[[cases.Case], object] = lambda case: None,
) -> Verdict:
    """Check every loss and metric of every backend against the float64 oracle. By default, on hard cases.

    A tensor is checked in its own dtype and with its own strides, and is left as it was. Anything else is
    checked in all the kernels' `dtypes`. `rows` evenly spaced rows are taken, by default a million logits.
    The last column is tried both as idk and as a class, so `idk` only says which labels are valid.

    >>> logits = torch.randn(3, 8, dtype=torch.bfloat16).T
    >>> verify(logits, torch.zeros(8, dtype=torch.long), idk=True).passed
    True
    """
    if rows is not None and rows < 1:
        raise ValueError(f"rows is {rows}; it must be at least 1")
    if dtypes is not None and not (dtypes and set(dtypes) <= set(DTYPES)):
        raise ValueError(f"dtypes is {dtypes}; it must be some of {DTYPES}")
    engines, skipped = find_engines()
    compiled = [engine for engine in engines if not engine.interpreted]
    interpreted = [engine for engine in engines if engine.interpreted]
    if logits is None:
        if any(option is not None for option in (labels, rows, dtypes)):
            raise ValueError("labels, rows and dtypes describe your own logits, and none were given")
        work = [(cases.built_in_cases(), compiled), (cases.brief_cases(), interpreted)]
        checked = "the built-in hard cases"
    else:
        outputs = Outputs(logits, labels, idk=idk, kind=kind, class_dim=class_dim, ignore_index=ignore_index)
        many, few = (
            min(rows or math.ceil(count / outputs.columns), outputs.rows)
            for count in (_LOGITS, _INTERPRETED_LOGITS)
        )
        work = [
            (_own_cases(outputs, many, dtypes), compiled),
            (_own_cases(outputs, few, dtypes), interpreted),
        ]
        checked = f"{many:,} of the {outputs.rows:,} rows"
        if interpreted and few < many:
            checked += f" ({few:,} in Triton's interpreter)"

    findings: list[Finding] = []
    # Users call this from their validation loops, which keep no gradient and may round every product.
    with (
        torch.inference_mode(False),
        torch.enable_grad(),
        torch.autocast("cpu", enabled=False),
        torch.autocast("cuda", enabled=False),
    ):
        for listed, group in work:
            for case in listed if group else ():
                progress(case)
                findings += check_all(case, group)
                if isinstance(case, LaidOut):
                    findings += check_layout(case, group)
                findings = worst(findings)
    return Verdict(tuple(findings), checked, skipped)


def _own_cases(outputs: Outputs, rows: int, dtypes: Sequence[torch.dtype] | None) -> Iterator[cases.Case]:
    yield from outputs.spaced(rows, dtypes or ([outputs.dtype] if outputs.dtype else DTYPES))
    yield from outputs.as_laid_out(rows)
