"""Give each column its role: by the flags first, and then by convention."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from socrates_fast.class_names import folded
from socrates_fast.predictions import conventions
from socrates_fast.predictions.conventions import is_named, stated_kind
from socrates_fast.predictions.formats import cells
from socrates_fast.predictions.formats.cells import Categories
from socrates_fast.predictions.formats.columns import Columns
from socrates_fast.predictions.labels import Encoder, Labels
from socrates_fast.predictions.messages import either, flags, listed, warn
from socrates_fast.predictions.reading import Kind, Reading
from socrates_fast.predictions.roles import refusals
from socrates_fast.predictions.roles.class_columns import Candidates
from socrates_fast.predictions.roles.label_columns import read_names
from socrates_fast.predictions.roles.top_k import TopK, find_top_k

# A little room for a probability of one half that was rounded down.
_HALF = 0.499


@dataclass(frozen=True)
class Roles:
    """A reading's columns by position. There are `outputs`, or else a prediction, a confidence or both."""

    outputs: Sequence[int] = ()
    kind: Kind | None = None
    positive: str | None = None
    prediction: int | None = None
    confidence: int | None = None
    correct: int | None = None
    class_names: Sequence[str] | None = None

    @property
    def columns(self) -> set[int | None]:
        return {*self.outputs, self.prediction, self.confidence, self.correct}


@dataclass
class Chooser:
    """Chooses the columns of the outputs or confidences. Those in `taken` have a role already."""

    columns: Columns
    reading: Reading
    labels: Labels | None
    encoder: Encoder
    taken: Collection[int | None]

    def roles(self) -> Roles:
        reading = self.reading
        if reading.positive is not None:
            column = self._single()
            kind = reading.kind or stated_kind(self.columns.names[column]) or "probs"
            return Roles([column], kind, reading.positive, self._prediction)
        if self._flagged_outputs:
            return self._every_class(self._flagged_outputs, reading.kind)
        if reading.confidence is not None or reading.correct is not None:
            return self._top_one()
        if not self.columns.is_table and self._all_outputs is not None:
            return self._every_class([self._all_outputs], reading.kind)
        has_top_one = self._has_top_one()
        if reading.kind is None and (
            (has_top_one and not self._labels_from_model) or reading.prediction is not None
        ):
            return self._top_one()
        if self._all_outputs is not None:
            return self._every_class([self._all_outputs], reading.kind)
        if roles := self._class_columns(has_top_one and self._prediction is not None):
            return roles
        has_prediction = self._prediction is not None and (reading.prediction or not self._numbers)
        if has_top_one or self._top_k or has_prediction:
            return self._top_one()
        for column in self._numbers:
            if not self.columns.is_table or cells.has_fractions(self.columns.head(column)):
                raise self._one_column(column)
        raise refusals.no_outputs(self.columns, self._lists)

    def _has_top_one(self) -> bool:
        """Whether there is a confidence, with a predicted class or a mark of right and wrong."""
        if self._confidence is None:
            return False
        # With no labels to compare a prediction with, a column called `confidence` is enough.
        alone = self.labels is None and is_named(
            self.columns.names[self._confidence], conventions.CONFIDENCE[:1]
        )
        return alone or (self._prediction, self._correct) != (None, None)

    @property
    def _labels_from_model(self) -> bool:
        """Whether there are no labels, so that the model's classes stand in for them."""
        return self.labels is None and self.encoder.model.classes is not None

    def _class_columns(self, has_top_one: bool) -> Roles | None:
        numbers = set(self._numbers if self.columns.is_table else ())
        # A column named like a confidence is a class if a label names it, or it stands among the classes.
        pool = [
            column
            for column in sorted(numbers)
            if not is_named(self.columns.names[column], conventions.CONFIDENCE)
            or self._is_a_label(column)
            or (self._prediction is None and {column - 1, column + 1} <= numbers)
        ]
        if len(pool) < 2:
            return None
        candidates = Candidates(
            self.columns, pool, self._known_labels, self.reading.idk, self._labels_from_model
        )
        unasked = has_top_one and self.reading.kind is None and not candidates.named
        if (self._top_k or unasked) and not candidates.families:
            return None
        kind = self.reading.kind or candidates.stated_kind() or self.encoder.model.kind
        if kind is None:
            raise refusals.no_kind(
                self.columns, [*candidates.families, pool][0], self._prediction, self._confidence
            )
        if kind == "logits" and candidates.are_counts:
            return None
        outputs = candidates.choose(kind)
        # Features beside a prediction and its confidence.
        if len(outputs) < 2 or (has_top_one and kind == "probs" and not candidates.sums_to_one(outputs)):
            return None
        return self._every_class(outputs, kind)

    def _every_class(self, outputs: list[int], kind: Kind | None) -> Roles:
        names = self.columns.named(outputs)
        if len(outputs) == 1 and not cells.is_list(self.columns.head(outputs[0])):
            raise self._one_column(outputs[0])
        stated = set(map(stated_kind, names))
        if len(outputs) == 1 and not self._flagged_outputs and kind and stated - {None, kind}:
            raise ValueError(f"it holds {stated.pop()}, but --kind says {kind}")
        kind = kind or (stated.pop() if len(stated) == 1 else None) or self.encoder.model.kind
        if kind is None and names != [""]:
            raise refusals.no_kind(self.columns, outputs)
        class_names = None if self._flagged_outputs else self.reading.classes
        return Roles(outputs, kind or "logits", None, self._prediction, class_names=class_names)

    def _top_one(self) -> Roles:
        """A predicted class, or whether it was right, and its confidence if there is one."""
        reading = self.reading
        prediction = self._prediction
        confidence = self._confidence
        if (prediction is None or confidence is None) and (top := self._top_k):
            prediction = top.classes[0] if prediction is None else prediction
            confidence = self._top_k_confidence(top) if confidence is None else confidence
        elif reading.kind == "logits" and confidence is not None:
            raise ValueError("it holds confidences, but --kind says logits")
        compares = (
            reading.correct is None
            and prediction is not None
            and (self.labels is not None or self._labels_from_model)
        )
        if not compares and self._correct is not None:
            return Roles(confidence=confidence, correct=self._correct)
        if prediction is None and self.labels is not None:
            raise ValueError(
                "a confidence needs --prediction NAME or --correct NAME, or else --positive CLASS"
            )
        if (
            prediction is not None
            and confidence is not None
            and (name := self._positive_class(prediction, confidence))
        ):
            return Roles([confidence], "probs", name, prediction)
        return Roles(prediction=prediction, confidence=confidence)

    def _top_k_confidence(self, top: TopK) -> int | None:
        """The best class's output if a flag or its name says that it is a probability. Otherwise none."""
        reading = self.reading
        if top.outputs and (
            reading.kind == "probs" or (not reading.kind and top.kind == "probs" and top.in_range)
        ):
            return top.outputs[0]
        held = f"{listed(self.columns.named(top.outputs or top.classes))} are the best few of each row"
        if reading.kind and reading.prediction is None:
            choice = flags(prediction=self.columns.names[top.classes[0]])
            raise ValueError(f"{held}, not an output for each class; for accuracy alone, pass {choice}")
        if top.kind == "probs" and not reading.kind:
            warn(f"{held}, but are negative or sum to more than 1, so they give accuracy alone")
        elif top.outputs and not (top.kind or reading.kind or reading.prediction):
            warn(f"{held}, and give accuracy alone; if they are probabilities, pass --kind probs")
        return None

    def _positive_class(self, prediction: int, confidence: int) -> str | None:
        """The class whose probability a confidence column really holds, seen from values below one half."""
        values = self.columns.numbers(confidence)
        if not (low := values < _HALF).any() or not (values >= 0).all():
            return None
        predicted = read_names(self.columns, prediction)
        spelled = {folded(name): name for name in (*predicted.names, *self._label_names)}
        if len(spelled) != 2 or len(predicted.codes) != len(values):
            return None
        name = self.columns.names[confidence]
        cause = f"there are two classes, but row {low.argmax()} has a confidence below 0.5"
        # In a few rows of many classes, only two may occur.
        trusted = self.reading.confidence or (is_named(name, conventions.CONFIDENCE[:1]) and len(values) < 20)
        for key, positive in () if trusted else spelled.items():
            chosen = np.array([folded(each) == key for each in predicted.names])[predicted.codes]
            lowest = values[chosen].min(initial=1)
            highest = values[~chosen].max(initial=0)
            if lowest >= _HALF and highest <= 1 - _HALF:
                warn(f"{cause}, so {name!r} is read as the probability of {positive!r}")
                return positive
            if lowest >= highest and chosen.any() and not chosen.all():
                raise ValueError(
                    f"{cause}; if {name!r} is the probability of {positive!r}, pass "
                    f"{flags(positive=positive)}, and if of the predicted class, {flags(confidence=name)}"
                )
        warn(
            f"{cause}; it must be the probability of the predicted class, and for that of the positive one "
            "pass --positive CLASS"
        )
        return None

    def _single(self) -> int:
        """The one column of numbers that --positive refers to."""
        names = self.columns.names
        options = self._flagged_outputs or self._flagged("confidence") or self._numbers or self._lists
        if not self._flagged_outputs:
            options = [column for column in options if is_named(names[column], conventions.SINGLE)] or options
            own = conventions.plain(self.reading.positive or "")
            options = [
                column for column in options if conventions.plain(names[column]).endswith(own)
            ] or options
        if len(options) != 1:
            choices = either("classes", self.columns.named(options[:4]) or ["NAME"])
            raise ValueError(f"--positive needs one {self.columns.noun} of numbers; pass {choices}")
        return options[0]

    def _one_column(self, column: int) -> ValueError:
        likely = (each for each in self._free if each != column and self._holds_labels(each))
        if self._labels_from_model:
            likely = (each for each in likely if not is_named(self.columns.names[each], conventions.LABEL))
        prediction = next(likely, None) if self._prediction is None else self._prediction
        return refusals.one_column(self.columns, column, self._label_names, prediction)

    def _flagged(self, flag: str) -> list[int]:
        name = getattr(self.reading, flag)
        return [] if name is None else self.columns.find([name], f"--{flag}")

    @cached_property
    def _flagged_outputs(self) -> list[int]:
        """The columns that --classes names. Where the file names no class, it may give their names."""
        columns = self.columns
        names = self.reading.classes or ()
        if len(names) > 1 and not set(columns.names) & set(names):
            heads = map(columns.head, range(len(columns.names)))
            if not (columns.is_table and columns.headed) or any(map(cells.is_list, heads)):
                return []
        found = columns.find_ranges(names, "--classes")
        if len(set(found)) < len(found) or set(found) & set(self.taken):
            raise ValueError("--classes must name each column once, and none that has another role")
        return found

    @cached_property
    def _free(self) -> list[int]:
        """The columns without a role. Of arrays, only those of a usual name are opened."""
        columns = self.columns
        taken = {*self.taken, *self._flagged_outputs}
        taken.update(*map(self._flagged, ("prediction", "confidence", "correct")))
        free = [column for column in range(len(columns.names)) if column not in taken]
        if columns.is_table or len(columns.names) == 1:
            return free
        usual = (*conventions.ROLES, *conventions.TOP_CLASSES, *conventions.TOP_OUTPUTS)
        return [
            column
            for column in free
            if columns.names[column] in ("logits", "probs")
            or (
                is_named(columns.names[column], (*usual, *conventions.OUTPUTS))
                and columns.is_readable(column)
            )
        ]

    def _role(self, flag: str, patterns: tuple[str, ...]) -> int | None:
        """The column that a flag names, or the free one with a usual name that is not itself a class."""
        columns = self.columns
        if flagged := self._flagged(flag):
            return flagged[0]
        fitting = []
        for column in self._free:
            if is_named(columns.names[column], patterns) and not self._is_a_label(column):
                head = columns.head(column)
                # A fraction is a prediction only where classes have names such as 0.5.
                is_output = (
                    cells.is_numeric(head) and cells.has_fractions(head) and not self._holds_labels(column)
                )
                if not cells.is_list(head) and (flag == "confidence" or not is_output):
                    fitting.append(column)
        best = conventions.best_named(columns.names, fitting, patterns)
        has_outputs = self.reading.classes or self.reading.positive or (not columns.is_table and self._lists)
        if len(best) > 1 and not has_outputs:
            names = columns.named(best)
            raise ValueError(f"the {columns.noun}s {names} mean the same; pass {either(flag, names)}")
        return best[0] if len(best) == 1 else None

    @cached_property
    def _prediction(self) -> int | None:
        column = self._role("prediction", conventions.PREDICTION)
        if column is not None or self.labels is None or self.reading.labels or self._confidence is None:
            return column
        # Transformers' pipelines and PyCaret 2 call their prediction `label`.
        for column in self._free:
            if conventions.plain(self.columns.names[column]) == "label" and self._holds_labels(column):
                head = map(folded, cells.as_text(self.columns.head(column)))
                assert self._known_labels is not None
                if any(
                    text != folded(self._known_labels.names[code])
                    for text, code in zip(head, self._known_labels.codes, strict=False)
                ):
                    return column
        return None

    @cached_property
    def _confidence(self) -> int | None:
        return self._role("confidence", conventions.CONFIDENCE)

    @cached_property
    def _correct(self) -> int | None:
        return self._role("correct", conventions.CORRECT)

    @cached_property
    def _lists(self) -> list[int]:
        return [column for column in self._free if cells.is_list(self.columns.head(column))]

    @cached_property
    def _top_k(self) -> TopK | None:
        flagged = [*self._flagged("prediction"), *self._flagged("confidence")]
        return find_top_k(self.columns, sorted([*self._free, *flagged]), self._prediction)

    @cached_property
    def _top_k_columns(self) -> set[int]:
        return {*self._top_k.classes, *self._top_k.outputs} if self._top_k else set()

    @cached_property
    def _all_outputs(self) -> int | None:
        """The array, or the column of lists, that holds every output."""
        names = self.columns.names
        lists = [column for column in self._lists if column not in self._top_k_columns]
        named = [column for column in lists if is_named(names[column], conventions.OUTPUTS)]
        if kind := self.reading.kind:
            named = [column for column in named if stated_kind(names[column]) in (kind, None)] or named
        exact = [column for name in ("logits", "probs") for column in named if names[column] == name]
        best = exact[:1] or conventions.best_named(names, named, conventions.OUTPUTS)
        is_alone = not self.columns.headed or (len(names) == 1 and not self.columns.is_table)
        if not best and is_alone and len(self._free) == 1:
            best = lists
        if len(best) > 1:
            found = self.columns.named(best)
            raise ValueError(f"{listed(found)} could each be the outputs; pass {either('classes', found)}")
        return best[0] if best else None

    @cached_property
    def _numbers(self) -> list[int]:
        """The free columns of numbers, but for labels, predictions and ids, which are whole."""
        columns = self.columns
        found = []
        for column in self._free:
            name = columns.names[column]
            head = columns.head(column)
            if column in self._top_k_columns or column == self._prediction or cells.is_list(head):
                continue
            if cells.is_numeric(head):
                has_other_role = columns.headed and conventions.is_label_or_id(name)
                if (
                    not has_other_role
                    or self._is_a_label(column)
                    or cells.has_fractions(columns.numbers(column))
                ):
                    found.append(column)
            elif self._is_a_label(column) and not any(cells.as_text(head)):
                found.append(column)  # A class with no values, for the check to name.
        return found

    @cached_property
    def _known_labels(self) -> Categories | None:
        if self.labels is None and (classes := self.encoder.model.classes) is not None:
            return Categories(list(classes), np.arange(len(classes)))
        return self.encoder.counted(self.labels)

    @property
    def _label_names(self) -> list[str]:
        return self._known_labels.names if self._known_labels else []

    @cached_property
    def _folded_labels(self) -> set[str]:
        return set(map(folded, self._label_names))

    def _is_a_label(self, column: int) -> bool:
        """Whether a label has this column's name: a class may be called `id` or `score`."""
        return self.columns.is_table and folded(self.columns.names[column]) in self._folded_labels

    def _holds_labels(self, column: int) -> bool:
        """Whether most of a column's values also occur as labels."""
        head = cells.as_text(self.columns.head(column))
        return 2 * sum(folded(text) in self._folded_labels for text in head) > len(head)
