"""The tests of an audit."""

from collections.abc import Sequence

import numpy as np
from scipy import stats

from socrates_fast.selection import betting, limits
from socrates_fast.selection.audit import Audit, ClassAudit
from socrates_fast.selection.fits import Fit
from socrates_fast.selection.limits import AUDIT_LEVEL
from socrates_fast.selection.outcomes import ACCEPTED, Outcomes, Samples

_INTERVAL_TAIL = 0.025


def audit_decisions(
    decided: Outcomes, fitted: Fit | None, names: Sequence[str | None], *, labelled: bool, per_class: bool
) -> Audit:
    """Audit rows whose key is 1 if they are accepted, or else 0. `names` has an entry for each class."""
    accepted, errors = decided.counts_at(ACCEPTED)
    samples = decided.samples
    target = None if fitted is None else fitted.target_risk
    tested = target if labelled else None
    classes = None
    if decided.prediction is not None:
        classes = _audit_classes(decided, names, labelled, tested if per_class else None)
    violated = None
    if tested is not None and per_class:
        violated = any(each.violated for each in classes or ())
    elif tested is not None:
        violated = _exceeds(accepted, errors, samples, tested, AUDIT_LEVEL)
    has_risk = labelled and accepted.any()
    return Audit(
        n=len(decided),
        samples=samples.total if samples else None,
        accepted=int(accepted.sum()),
        errors=int(errors.sum()) if labelled else None,
        coverage=float(accepted.sum() / len(decided)),
        risk=float(errors.sum() / accepted.sum()) if has_risk else None,
        interval=limits.interval(accepted, errors, samples, _INTERVAL_TAIL) if has_risk else None,
        error_rate=int(np.count_nonzero(~decided.correct)) / len(decided) if labelled else None,
        target_risk=target,
        fitted_coverage=None if fitted is None else fitted.coverage,
        violated=violated,
        shifted=None if fitted is None else _shifted(decided, accepted, fitted),
        classes=classes,
    )


def _audit_classes(
    decided: Outcomes, names: Sequence[str | None], labelled: bool, target: float | None
) -> list[ClassAudit]:
    classes = [ClassAudit(label, name, errors=0 if labelled else None) for label, name in enumerate(names)]
    for label, group in decided.by_class().items():
        accepted, errors = group.counts_at(ACCEPTED)
        level = AUDIT_LEVEL / len(names)
        classes[label] = ClassAudit(
            label,
            names[label],
            n=len(group),
            accepted=int(accepted.sum()),
            errors=int(errors.sum()) if labelled else None,
            coverage=float(accepted.sum() / len(group)),
            risk=float(errors.sum() / accepted.sum()) if labelled and accepted.any() else None,
            violated=None if target is None else _exceeds(accepted, errors, group.samples, target, level),
        )
    return classes


def _exceeds(
    accepted: np.ndarray, errors: np.ndarray, samples: Samples | None, risk: float, level: float
) -> bool:
    if samples is None:
        return bool(stats.binom.sf(errors.sum() - 1, accepted.sum(), risk) <= level)
    return betting.shows_lower(accepted, accepted - errors, 1 - risk, samples, level)


def _shifted(decided: Outcomes, accepted: np.ndarray, fitted: Fit) -> bool:
    """The fitted coverage is an estimate too, so both tests compare two samples."""
    samples = decided.samples
    if samples is None and fitted.coverage_interval is None:
        now = [accepted.sum(), len(decided) - accepted.sum()]
        return bool(
            stats.fisher_exact([now, [fitted.accepted, fitted.n - fitted.accepted]]).pvalue <= AUDIT_LEVEL
        )
    level = limits.COVERAGE_LEVEL
    low, high = limits.interval(
        samples.sizes if samples else np.array([len(decided)]), accepted, samples, level
    )
    fitted_low, fitted_high = fitted.coverage_interval or limits.interval(
        np.array([fitted.n]), np.array([fitted.accepted]), None, level
    )
    return low > fitted_high or high < fitted_low
