"""The counts behind the page's tables."""

from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from socrates_fast.metrics.confusion import Confusion
from socrates_fast.selection.audit import ClassAudit

if TYPE_CHECKING:
    from socrates_fast.workflows.evaluation import Evaluation

_MATRIX_CLASSES = 16  # So many fit across a printed page.


class Outcome(NamedTuple):
    """Of `n` rows, how many were `answered`, and how many of those are `wrong`: None without labels."""

    n: int
    answered: int
    wrong: int | None

    @property
    def coverage(self) -> float:
        """The share of the rows that is answered."""
        return self.answered / self.n


class Answers(NamedTuple):
    """The `confusion` of the answered rows, and how many rows of each class were `abstained` on.

    With a selector both have one class more than there are `names`, which stands for all unseen classes.
    """

    confusion: Confusion
    abstained: np.ndarray
    names: list[str]

    def name(self, label: int) -> str | None:
        """Return the name of a class, or None for the unseen ones."""
        return self.names[label] if label < len(self.names) else None

    def outcomes(self) -> list[Outcome]:
        """Return what became of each class's rows."""
        answered = self.confusion.support
        counts = np.column_stack([answered + self.abstained, answered, answered - self.confusion.right])
        return [Outcome(*row) for row in counts.tolist()]


class TrueClass(NamedTuple):
    """What became of one class's rows, and the `precision` of the answers that name it."""

    name: str | None
    outcome: Outcome
    precision: float | None


class MatrixRow(NamedTuple):
    """What became of a true class's rows, and how many `answers` name each shown class, or any `other`."""

    name: str | None
    outcome: Outcome
    answers: list[int]
    other: int


class Matrix(NamedTuple):
    """A confusion matrix over the shown classes, `names`, of `total`. Unseen classes share a last row."""

    names: list[str]
    rows: list[MatrixRow]
    total: int


def outcome_of(evaluation: "Evaluation") -> Outcome:
    """Return what became of all the rows. With no selector, every one is answered."""
    if (audit := evaluation.audit) is not None:
        return Outcome(audit.n, audit.accepted, audit.errors)
    report = evaluation.report
    assert report is not None
    return Outcome(report.n, report.n, round(report.n * (1 - report.accuracy)))


def count_answers(evaluation: "Evaluation") -> Answers | None:
    """Return the answers by true class, or None where that or the answered class is not known."""
    decided = evaluation.decided
    confusion = None if evaluation.report is None else evaluation.report.confusion
    if evaluation.selector is None and confusion is not None:
        names = confusion.names or [*map(str, range(len(confusion.support)))]
        return Answers(confusion, np.zeros_like(confusion.support), names)
    if evaluation.audit is None or decided is None or decided.truth is None:
        return None
    names = evaluation.classes or [*map(str, range(len(evaluation.audit.classes or ())))]
    truth = np.minimum(decided.truth.astype(np.int64), len(names))
    accepted = decided.accepted
    confusion = Confusion.of(decided.label[accepted].astype(np.int64), truth[accepted], len(names) + 1)
    return Answers(confusion, np.bincount(truth[~accepted], minlength=len(names) + 1), names)


def matrix_of(answers: Answers) -> Matrix:
    """Return the confusion matrix of the most confused classes."""
    confusion, _, names = answers
    shown = confusion.most_confused(_MATRIX_CLASSES + 1 if len(names) <= _MATRIX_CLASSES else _MATRIX_CLASSES)
    shown = shown[shown < len(names)]
    outcomes = answers.outcomes()
    has_unseen = any(outcome.n for outcome in outcomes[len(names) :])
    down = np.append(shown, len(names)) if has_unseen else shown
    rows = []
    for label, counts in zip(down, confusion.matrix(down)[:, : len(shown)], strict=True):
        outcome = outcomes[label]
        rows.append(MatrixRow(answers.name(label), outcome, counts.tolist(), outcome.answered - counts.sum()))
    return Matrix([names[label] for label in shown], rows, len(names))


def true_classes(answers: Answers) -> list[TrueClass]:
    """Return each class that has rows, those with the largest share of wrong answers first."""
    precision = np.ma.masked_invalid(answers.confusion.precision).tolist()
    outcomes = enumerate(answers.outcomes())
    found = [TrueClass(answers.name(label), each, precision[label]) for label, each in outcomes if each.n]
    return sorted(
        found, key=lambda each: (-(each.outcome.wrong or 0) / each.outcome.n, each.outcome.coverage)
    )


def weakest_class(classes: list[TrueClass]) -> TrueClass | None:
    """Return the first known class that is mistaken so much more often than the rest that it needs saying."""
    known = [each for each in classes if each.name is not None]
    n = sum(each.outcome.n for each in known)
    wrong = sum(each.outcome.wrong or 0 for each in known)
    for each in known:
        own = each.outcome.wrong or 0
        elsewhere = (wrong - own) / max(n - each.outcome.n, 1)
        if own >= 10 and each.outcome.n < n and own / each.outcome.n >= max(0.1, 3 * elsewhere):
            return each
    return None


def audited_classes(evaluation: "Evaluation") -> list[ClassAudit]:
    """Return the audit's classes that have rows or a target: any violated first, then by their errors."""
    classes = () if evaluation.audit is None else evaluation.audit.classes or ()
    return sorted(
        (each for each in classes if each.n or each.target is not None),
        key=lambda each: (not each.violated, -((each.risk if each.miss is None else each.miss) or 0)),
    )
