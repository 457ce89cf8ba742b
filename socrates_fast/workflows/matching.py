"""A saved selector, checked on a predictions file or a run."""

import copy
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from socrates_fast.predictions import Confidences, Predictions, Reading, conventions
from socrates_fast.predictions.reading import KnownModel, listed
from socrates_fast.score_table import VIEW_SCORES
from socrates_fast.selection import Audit, Selector
from socrates_fast.selection.columns import column_order
from socrates_fast.selection.outcomes import Outcomes
from socrates_fast.selection.scanning import scan_outcomes, voted_outcomes
from socrates_fast.workflows.source import Source, held_out


def reading_for(selector: Selector, reading: Reading) -> Reading:
    """`reading`, with what it leaves open taken from the outputs that the selector was fitted on."""
    known: dict[str, Any] = {"idk": selector.idk or None}
    if selector.fitted is not None and selector.fitted.samples is not None and selector.columns is not None:
        known |= {"class_dim": selector.class_dim, "ignore_index": selector.ignore_index}
    return replace(
        reading, **{name: value for name, value in known.items() if getattr(reading, name) is None}
    )


def matched(selector: Selector, predictions: Predictions | Confidences) -> Selector:
    """The selector for these predictions: their kind and layout, and their order of the classes."""
    if isinstance(predictions, Confidences):
        return _matched_to_confidences(selector, predictions)
    if selector.columns is not None and (selector.columns, selector.idk) != (
        predictions.columns,
        predictions.idk,
    ):
        raise ValueError(
            f"the selector was fitted on {selector.columns} columns with idk={selector.idk}, "
            f"and these are {predictions.columns} with idk={predictions.idk}"
        )
    adapted = selector.with_kind(predictions.kind)
    adapted.idk = predictions.idk
    adapted.class_dim = predictions.class_dim
    adapted.ignore_index = predictions.ignore_index
    own = class_names(selector)
    found = predictions.classes
    numbers = _numbers_of(found)
    if found is None or (
        own and numbers == [*range(len(found))] and not any(map(conventions.series_of, own))
    ):
        # Outputs without names, or merely numbered, are the selector's classes in its order.
        adapted.classes = own
    elif own is None:
        is_table = len(predictions.reading.classes or ()) > 1
        if selector.per_class and is_table and numbers != sorted(numbers):
            raise ValueError(
                f"the selector's thresholds go by position, and the columns {listed(found)} are out of "
                "order; put them in order with --classes, or fit it with the names of its classes"
            )
        are_headers = is_table and predictions.known_labels is None
        adapted.classes = conventions.undecorated(found) if are_headers else found
    else:
        places = column_order(found, own, selector.idk)
        order = np.argsort(places[: len(own)])
        adapted.classes = [own[number] for number in order]
        if selector.class_keys is not None:
            adapted.class_keys = [selector.class_keys[number] for number in order]
    return adapted


def known_model(selector: Selector) -> KnownModel:
    """A selector that was fitted on confidences alone knows nothing of the outputs."""
    if selector.columns is None:
        return KnownModel(class_names(selector))
    numbers = [str(number) for number in range(selector.columns - selector.idk)]
    return KnownModel(class_names(selector) or numbers, selector.kind)


def class_names(selector: Selector) -> list[str] | None:
    return None if selector.classes is None else _bare(selector.classes)


def _bare(names: Sequence[str]) -> list[str]:
    """`cat` for `prob_cat`, which is all that names a class where the labels are numbers."""
    marked = all(conventions.output_mark(name) and conventions.stated_kind(name) for name in names)
    return conventions.undecorated(names) if marked else list(names)


def _numbers_of(names: Sequence[str] | None) -> list[int]:
    """Of names numbered from 0 or from 1, in any order, the position that each stands for. Otherwise none."""
    numbers = [series[1] for series in map(conventions.series_of, names or ()) if series]
    first = min(numbers, default=0)
    is_series = first <= 1 and sorted(numbers) == [*range(first, first + len(names or ()))]
    return [number - first for number in numbers] if is_series else []


def audit_of(selector: Selector, predictions: Predictions | Confidences) -> Audit:
    """The audit of a file's predictions, by a selector that is `matched` to them."""
    if isinstance(predictions, Confidences):
        assert predictions.confidence is not None
        return selector.audit_scores(predictions.confidence, predictions.correct, predictions.predicted)
    outputs = predictions.values if selector.score in VIEW_SCORES else predictions.originals
    return selector.audit(outputs, predictions.known_labels)


def run_outcomes(selector: Selector, source: Source, predictions: Predictions) -> Outcomes:
    """The selector's keys on a run's images. For a view score, the model runs on their views."""
    if selector.score not in VIEW_SCORES:
        return scan_outcomes(held_out(predictions), None, selector.score, selector.temperature, "auto", None)
    _, voted = source.score_views(selector.make_views(), idk=selector.idk, temperature=selector.temperature)
    return voted_outcomes(voted, selector.score, held_out(predictions))


def _matched_to_confidences(selector: Selector, table: Confidences) -> Selector:
    if table.confidence is None or selector.temperature != 1:
        needs = "a confidence" if table.confidence is None else "every class's output, for its temperature"
        raise ValueError(f"the selector needs {needs}, which {table.summary.file} lacks")
    adapted = copy.deepcopy(selector)
    adapted.columns = None
    adapted.classes = table.classes
    if selector.class_keys is not None and table.classes is not None and table.predicted is not None:
        keys = dict(
            zip(
                class_names(selector) or map(str, range(len(selector.class_keys))),
                selector.class_keys,
                strict=True,
            )
        )
        if unknown := sorted({table.classes[label] for label in set(table.predicted.tolist())} - keys.keys()):
            raise ValueError(f"the predicted class {unknown[0]!r} is none of the selector's")
        adapted.classes = [*dict.fromkeys([*table.classes, *keys])]
        adapted.class_keys = [keys.get(name) for name in adapted.classes]
    return adapted
