"""Tell a table's class columns from other numbers beside them, such as features, a loss or a fold."""

import re
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from socrates_fast.class_names import canonical, folded
from socrates_fast.predictions import conventions
from socrates_fast.predictions.formats.cells import Categories, as_numbers, as_objects
from socrates_fast.predictions.formats.columns import Columns
from socrates_fast.predictions.limits import ENOUGH_ROWS, SUM_TOLERANCE
from socrates_fast.predictions.messages import flags, listed, warn
from socrates_fast.predictions.reading import Kind

_SAMPLE_ROWS = 1000


def _classes_flag(columns: Columns, chosen: Sequence[int]) -> str:
    """The flag that picks these columns, with a long run of neighbours as FIRST..LAST."""
    names = columns.named(chosen)
    is_run = len(chosen) > 6 and list(chosen) == list(range(chosen[0], chosen[-1] + 1))
    return flags(
        classes=[f"{names[0]}..{names[-1]}"] if is_run else names if len(names) <= 30 else "NAME,NAME,..."
    )


@dataclass
class Candidates:
    """Chooses the class columns from the `pool`: the columns of numbers that have no other role.

    A family is a set of headers of one pattern, and a series is a family that is numbered. `complete` says
    that the labels name every class.
    """

    columns: Columns
    pool: list[int]
    labels: Categories | None
    idk: bool | None
    complete: bool = False

    def choose(self, kind: Kind) -> list[int]:
        """The class columns, idk included: a family of headers, or else all that can be outputs."""
        families = self.families
        if kind == "probs":
            families = [family for family in families if self.sums_to_one(self._with_idk(family))]
        if not families:
            chosen = self._probabilities() if kind == "probs" else self._logits()
            # Where nothing sums to 1, the check should name the columns that look like outputs.
            failed = kind == "probs" and self.families and not self.sums_to_one(chosen)
            return self._with_idk(self.families[0]) if failed else chosen
        family = self._best(families, kind)
        chosen = self._with_idk(family)
        first, *_, last = self.columns.named(family)
        if len(chosen) > len(family) and not self._is_idk(chosen[-1]) and self._label_count < len(family):
            warn(f"column {self.names[chosen[-1]]!r} is read as idk, and {last!r} as a class")
        strays = [column for column in self._without(chosen) if not self._is_whole(column)]
        if (
            len(strays) > (self._highest_label or np.inf)
            and kind == "logits"
            and self._fits_better(strays, family)
        ):
            raise self._two_readings("the labels fit other columns better than its series", [strays, chosen])
        if strays and kind == "logits":
            warn(
                f"the classes are {first!r} to {last!r}, so {listed(self.columns.named(strays))} are not read"
            )
        return chosen

    def stated_kind(self) -> Kind | None:
        """The kind that the families' headers state, or with no family all headers, if they agree."""
        families = self.families or [self.pool]
        kinds = {conventions.stated_kind(self.names[column]) for family in families for column in family}
        return kinds.pop() if len(kinds) == 1 else None

    @property
    def are_counts(self) -> bool:
        """Whether the columns hold only 0 and 1, or only counts, and nothing names them as classes."""
        if self.named or self.families or not self.columns.headed:
            return False
        samples = np.array([self._sample(column) for column in self.pool])
        return bool(
            np.isin(samples, (0, 1)).all() or (all(map(self._is_whole, self.pool)) and samples.min() >= 0)
        )

    def sums_to_one(self, chosen: Sequence[int]) -> bool:
        return self._sum_error(chosen) <= SUM_TOLERANCE

    @property
    def names(self) -> list[str]:
        return self.columns.names

    @cached_property
    def families(self) -> list[list[int]]:
        """Headers that go together, and have a column for every label: p0, p1 or p(cat), p(dog)."""
        if not self.columns.headed:
            return []
        found = self._series() or self._around_labels()
        if self._highest_label is not None or self.labels is None:
            marked = defaultdict(list)
            for column in self._without([column for family in found for column in family]):
                marked[conventions.output_mark(self.names[column])].append(column)
            needed = max(2, (self._highest_label or 0) + 1)
            found += [family for mark, family in marked.items() if mark and len(family) >= needed]
        return found

    def _series(self) -> list[list[int]]:
        """Headers that are numbered from 0 or from 1, up to the highest label at least."""
        if self.labels is not None and self._highest_label is None:
            return []
        return [
            sorted(series)
            for series in numbered(self.names, self.pool).values()
            if sorted(series.values()) in ([*range(len(series))], [*range(1, len(series) + 1)])
            and (self._highest_label or 0) <= max(series.values())
        ]

    def _around_labels(self) -> list[list[int]]:
        """Headers that put the same text around each label. A few mistyped labels are left to the check."""
        if self.labels is None:
            return []
        headers = {column: folded(self.names[column]) for column in self.pool}
        known = set(headers.values())
        labels = [folded(name) for name in self.labels.names]
        rows = np.bincount(self.labels.codes, minlength=len(labels))
        around = re.compile(rf"(|.*[\W_]){re.escape(labels[rows.argmax()])}(|[\W_].*)", re.S)
        families = []
        for prefix, suffix in sorted(
            {match.groups() for header in known if (match := around.fullmatch(header))}
        ):
            named = rows[[prefix + label + suffix in known or label in known for label in labels]].sum()
            if (prefix or suffix) and named >= rows.sum() * (0.8 if self._highest_label is None else 1):
                families.append(
                    [
                        column
                        for column, header in headers.items()
                        if (header.startswith(prefix) and header.endswith(suffix))
                        or (column > 0 and conventions.NO_CLASS.fullmatch(header))
                        or header in labels
                    ]
                )
        # Beside `cat` and `dog`, `hot dog` is a class.
        bare = known.issuperset(labels)
        return [family for family in families if len(family) >= 2 and not bare]

    def _best(self, families: list[list[int]], kind: Kind) -> list[int]:
        """The one family that is left once each test in turn has narrowed them down."""
        tests: list[Callable[[list[int]], object]] = [
            lambda family: not all(map(self._is_whole, family)),
            lambda family: conventions.stated_kind(self.names[family[0]]) == kind,
            lambda family: self.sums_to_one(family) == (kind == "probs"),
            lambda family: self.names[family[0]].lower()[0] == kind[0],
        ]
        for test in tests:
            families = list(filter(test, families)) or families
        if len(families) > 1:
            raise self._two_readings("it has several series of columns", families)
        return families[0]

    def _with_idk(self, family: list[int]) -> list[int]:
        """A family and the column named idk, or with --idk the column after it."""
        if any(map(self._is_idk, family)):
            return family
        others = self._without(family)
        ends = [column for column in others if conventions.IDK.fullmatch(self.names[column])]
        if len(ends) > 1:
            stem = re.split(r"\d", self.names[family[0]])[0]
            ends = [column for column in ends if self.names[column].startswith(stem)]
        following = [column for column in others if column > family[-1] and not self._is_whole(column)][:1]
        spare = self._highest_label is None and len(family) > self._label_count
        if (
            self.idk
            and not ends
            and following
            and not spare
            and not conventions.series_of(self.names[following[0]])
        ):
            ends = following
        return sorted([*family, *ends])

    def _probabilities(self) -> list[int]:
        """All the columns, unless a run of them, or those that the labels name, sum to 1 far more closely."""
        means = np.nan_to_num([np.clip(self._sample(column), -2, 2).mean() for column in self.pool], nan=2)
        totals = np.concatenate([[0], np.where(means < 0, 2, means).cumsum()])
        # The ends at which a run's mean sum is nearest to 1, and beyond them any columns of zeros.
        stops = np.searchsorted(totals, totals[:-1] + 1 + 1e-9, "right") - 1
        runs = [
            (start, stop + more)
            for start, stop in enumerate(stops)
            for more in (0, 1)
            if stop + more < len(totals)
        ]
        runs.sort(key=lambda run: abs(totals[run[1]] - totals[run[0]] - 1))
        needed = max(2, 0 if self.named else (self._highest_label or 0) + 1)
        options = [self.named, *(self.pool[start:stop] for start, stop in runs[:8])]
        options = [each for each in options if len(each) >= needed and set(each) >= set(self.named)]
        options = [self.pool, *sorted(options, key=len, reverse=True)]
        errors = [self._sum_error(option) for option in options]
        if min(errors) > SUM_TOLERANCE:
            return [column for column in self.pool if column in self.named or not self._is_count(column)]
        bound = min(SUM_TOLERANCE, 3 * min(errors) + 1e-6)
        best, *others = [option for option, error in zip(options, errors, strict=True) if error <= bound]
        if rivals := [option for option in others if not set(option) & set(best)]:
            raise self._two_readings("several sets of columns sum to 1", [best, rivals[0]])
        return best

    def _logits(self) -> list[int]:
        """All the columns but counts. One that no label names gets a warning, or if odd a refusal."""
        named = set(self.named)
        counts = [column for column in self.pool if column not in named and self._is_count(column)]
        if all(map(self._is_whole, self.pool)):
            counts = []
        for column in counts:
            if len(np.unique(self._sample(column))) < len(self._sample(column)):
                warn(f"column {self.names[column]!r} holds only whole numbers, so it is left out")
        pool = self._without(counts)
        if self.labels is None or len(pool) <= 2 + bool(self.idk):
            return pool
        if named:
            certain = [column for column in pool if self.named[0] <= column <= self.named[-1]]
        else:
            certain = pool[: len(pool) if self._highest_label is None else self._highest_label + 1]
        doubtful = sorted(set(pool) - set(certain))
        ends = [column for column in doubtful if self._is_idk(column)][-1:]
        if self.idk and not ends and doubtful and doubtful[-1] > certain[-1]:
            ends = [next(column for column in doubtful if column > certain[-1])]
        doubtful = [column for column in doubtful if column not in ends]
        if not doubtful:
            return pool
        if self.complete and named:
            others = [column for column in pool if column not in named and column not in ends]
            unlike = self._unlike_logits(others, self.named)
            if rivals := [column for column in self._often_largest(others, pool) if column not in unlike]:
                raise ValueError(
                    f"{listed(self.columns.named(rivals))} may be logits of classes that the selector does "
                    f"not have; if not, pass {_classes_flag(self.columns, self.named + ends)}"
                )
            return self.named + ends
        fewer = [certain + ends] if named else [certain + ends, pool[len(doubtful) :]]
        # Labels that are positions do not say at which end the spare columns are.
        suspects = doubtful if named else pool[: len(doubtful)] + doubtful
        odd = self._unlike_logits(suspects, certain)
        odd += [
            column for column in doubtful if conventions.is_named(self.names[column], conventions.NOT_OUTPUT)
        ]
        odd += self._above_wrong_classes(self._often_largest(doubtful, doubtful + certain), certain)
        apart = pool[-1] - pool[0] >= len(pool) or (ends and ends[0] < doubtful[-1])
        if not odd and (apart or (not named and self._fits_better(fewer[1], certain))):
            odd = doubtful if apart else pool[: len(doubtful)]
        if odd := sorted(set(odd)):
            raise self._two_readings(
                f"it has more columns of numbers than labels, and {listed(self.columns.named(odd))} may be "
                "no logits",
                [*(each for each in fewer if len(each) > 1), pool],
            )
        # Among few rows, many classes are bound to be absent.
        if len(doubtful) <= 3 or len(self.labels.codes) >= 5 * len(pool):
            warn(
                f"no label names {listed(self.columns.named(doubtful))}, but each is read as a class; "
                f"to leave them out, pass {_classes_flag(self.columns, fewer[0])}"
            )
        return pool

    def _unlike_logits(self, suspects: list[int], classes: list[int]) -> list[int]:
        """The suspects whose level, spread or sign sets them apart. One far below the rest is harmless."""
        if len(self._sample(classes[0])) < ENOUGH_ROWS:
            return []
        outputs = np.ma.masked_invalid([self._sample(column) for column in classes])
        level = np.quantile(outputs.mean(1).filled(0), 0.5, method="lower")
        spread = np.quantile(outputs.std(1).filled(0), 0.5, method="lower")
        signed = np.median((outputs.data < 0).mean(1)) > 0.3 and outputs.shape[1] >= 5 * ENOUGH_ROWS
        odd = []
        for column in dict.fromkeys(suspects):
            values = self._sample(column)
            values = values[np.isfinite(values)]
            if len(values) and (values.max() > level - spread or values.min() >= 0 < values.max()):
                alike = spread / 5 <= values.std() <= 3 * spread and values.mean() <= level + 2 * spread
                if not alike or (signed and values.min() >= 0):
                    odd.append(column)
        return odd

    def _often_largest(self, suspects: list[int], among: list[int]) -> list[int]:
        """The suspects that, read as classes, would be the prediction in enough rows to move the figures."""
        largest = np.argmax([self._sample(column) for column in among], 0)
        wins = dict(zip(among, np.bincount(largest, minlength=len(among)), strict=True))
        return [column for column in suspects if wins[column] >= max(ENOUGH_ROWS, 0.03 * len(largest))]

    def _above_wrong_classes(self, suspects: list[int], classes: list[int]) -> list[int]:
        """The suspects that lie too high for a class that never occurs, and so is wrong in every row."""
        assert self.labels is not None
        if not suspects or len(self.labels.codes) != len(self.columns.numbers(classes[0])):
            return []
        keys = map(folded, self.columns.named(classes)) if self.named else map(str, range(len(classes)))
        labels = as_objects([folded(name) for name in self.labels.names])[_sampled(self.labels.codes)]
        right = np.array([labels == key for key in keys])
        outputs = np.ma.masked_invalid([self._sample(column) for column in classes])
        # Outputs that tell the labels apart no better than noise give no level to compare with.
        if not right.any() or not outputs[right].mean() > outputs[~right].mean() + outputs.std() / 2:
            return []
        wrong = outputs[~right]
        # Half the gap between wrong classes and all classes, and at least four standard errors.
        margin = max((outputs.mean() - wrong.mean()) / 2, 4 * wrong.std() / len(labels) ** 0.5)
        return [column for column in suspects if np.median(self._sample(column)) > wrong.mean() + margin]

    def _fits_better(self, these: list[int], those: list[int]) -> bool:
        """Whether labels that are positions are right far more often among `these` columns."""
        assert self.labels is not None
        if len(self.labels.codes) != len(self.columns.numbers(these[0])):
            return False
        labels = _sampled(np.nan_to_num(as_numbers(as_objects(self.labels.names)), nan=-1)[self.labels.codes])
        first, second = (
            (np.argmax([self._sample(column) for column in each], 0) == labels).mean()
            for each in (these, those)
        )
        return len(labels) >= ENOUGH_ROWS and first > second + 0.25

    def _two_readings(self, cause: str, options: list[list[int]]) -> ValueError:
        choices = dict.fromkeys(_classes_flag(self.columns, option) for option in options)
        return ValueError(f"{cause}; pass {' or '.join(choices)}")

    @cached_property
    def named(self) -> list[int]:
        """The columns whose headers are labels, provided that most rows have such a label."""
        if self.labels is None or not self.columns.headed:
            return []
        labels = [folded(name) for name in self.labels.names]
        headers = {column: folded(self.names[column]) for column in self.pool}
        known = set(headers.values())
        found = np.array([label in known for label in labels])[self.labels.codes].mean()
        wanted = set(labels) if found >= (0.8 if self._highest_label is None else 1) else set()
        return [column for column, header in headers.items() if header in wanted]

    @cached_property
    def _highest_label(self) -> int | None:
        """The highest label, if all of them could be positions."""
        names = [] if self.labels is None else [folded(name) for name in self.labels.names]
        names = [{"false": "0", "true": "1"}.get(name, canonical(name)) for name in names]
        return max(map(int, names)) if names and all(name.isdecimal() for name in names) else None

    @property
    def _label_count(self) -> int:
        return 0 if self.labels is None else len(self.labels.names)

    def _without(self, columns: Sequence[int]) -> list[int]:
        return sorted(set(self.pool) - set(columns))

    def _sample(self, column: int) -> np.ndarray:
        return _sampled(self.columns.numbers(column))

    def _sum_error(self, chosen: Sequence[int]) -> float:
        """How far most rows are from summing to 1. The worst are left for the check to name."""
        with np.errstate(invalid="ignore"):
            errors = abs(sum((self._sample(column).astype(float) for column in chosen), np.array(-1.0)))
        return float(np.quantile(np.nan_to_num(errors, nan=np.inf), 0.8, method="lower"))

    def _is_whole(self, column: int) -> bool:
        values = self._sample(column)
        return len(values) >= ENOUGH_ROWS and not (np.floor(values) < values).any()

    def _is_count(self, column: int) -> bool:
        """Whole and somewhere positive. A masked class, or one that is fixed at 0, is never positive."""
        return self._is_whole(column) and bool((self._sample(column) > 0).any())

    def _is_idk(self, column: int) -> bool:
        return conventions.NO_CLASS.fullmatch(self.names[column]) is not None


def _sampled(values: np.ndarray) -> np.ndarray:
    return values[:: -(-len(values) // _SAMPLE_ROWS)]


def numbered(names: Sequence[str], among: Sequence[int]) -> dict[tuple[str, str], dict[int, int]]:
    """Columns whose names differ only in a number: by the rest of the name, each one's number."""
    found: dict[tuple[str, str], dict[int, int]] = defaultdict(dict)
    for column in among:
        if series := conventions.series_of(names[column]):
            found[series[0]][column] = series[1]
    return {stem: members for stem, members in found.items() if len(members) > 1}
