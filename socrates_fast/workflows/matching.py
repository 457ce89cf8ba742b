"""Match a selector to predictions whose kind, layout or order of classes is not what it was fitted on."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from socrates_fast.class_names import column_order
from socrates_fast.predictions import Confidences, KnownModel, Predictions, Reading, conventions, listed
from socrates_fast.selection import Selector

if TYPE_CHECKING:
    from socrates_fast.runs.run import Run


def opened(selector: Selector | str | Path, run: "Run | None" = None) -> Selector:
    """Return the selector, loaded if it is a file. With `run`, it must be that run's model's."""
    loaded = Selector.load(selector) if isinstance(selector, str | Path) else selector
    if run is not None:
        run.check_selector(loaded, selector if isinstance(selector, str | Path) else "the selector")
    return loaded


def reading_for(selector: Selector, reading: Reading) -> Reading:
    """Fill what `reading` leaves open from the outputs that the selector was fitted on."""
    known: dict[str, Any] = {"idk": selector.idk or None}
    if selector.fitted is not None and selector.fitted.samples is not None and selector.columns is not None:
        known |= {"class_dim": selector.class_dim, "ignore_index": selector.ignore_index}
    return replace(reading, **{name: known[name] for name in known if getattr(reading, name) is None})


def known_model(selector: Selector) -> KnownModel:
    """Return what the selector knows of the model. One fitted on confidences knows nothing of the outputs."""
    if selector.columns is None:
        return KnownModel(_class_names(selector))
    numbers = [str(number) for number in range(selector.columns - selector.idk)]
    return KnownModel(_class_names(selector) or numbers, selector.kind)


def matched(selector: Selector, data: Predictions | Confidences) -> Selector:
    """Return a copy of the selector for these predictions: their kind, layout and order of classes."""
    if isinstance(data, Confidences):
        return _matched_to_confidences(selector, data)
    if selector.columns is not None and (selector.columns, selector.idk) != (data.columns, data.idk):
        raise ValueError(
            f"the selector was fitted on {selector.columns} columns with idk={selector.idk}, "
            f"and these are {data.columns} with idk={data.idk}"
        )
    adapted = selector.with_kind(data.kind)
    adapted.idk = data.idk
    adapted.class_dim = data.class_dim
    adapted.ignore_index = data.ignore_index
    adapted.classes = own = _class_names(selector)
    found = data.classes
    numbers = _series_positions(found or ())
    # Outputs without names, or merely numbered, are the selector's classes in its order.
    if found is None or (
        own and numbers == [*range(len(found))] and not any(map(conventions.series_of, own))
    ):
        return adapted
    if own is not None:
        order = np.argsort(column_order(found, own, selector.idk)[: len(own)])
        adapted.classes = [own[number] for number in order]
        if selector.class_keys is not None:
            adapted.class_keys = [selector.class_keys[number] for number in order]
        return adapted
    is_table = len(data.reading.classes or ()) > 1
    if selector.per_class and is_table and numbers != sorted(numbers):
        raise ValueError(
            f"the selector's thresholds go by position, and the columns {listed(found)} are out of "
            "order; put them in order with --classes, or fit it with the names of its classes"
        )
    # With no labels to name the classes, the names are headers such as `prob_cat`.
    adapted.classes = conventions.undecorated(found) if is_table and data.known_labels is None else found
    return adapted


def _class_names(selector: Selector) -> list[str] | None:
    """Return its classes, as `cat` for `prob_cat`: where the labels were numbers, headers named them."""
    names = selector.classes
    if names and all(conventions.output_mark(name) and conventions.stated_kind(name) for name in names):
        return conventions.undecorated(names)
    return names


def _series_positions(names: Sequence[str]) -> list[int]:
    """Return [1, 0] for names such as `p2`, `p1`, which count from 0 or 1. For other names, return []."""
    numbers = [series[1] for series in map(conventions.series_of, names) if series]
    first = min(numbers, default=0)
    is_series = first <= 1 and sorted(numbers) == [*range(first, first + len(names))]
    return [number - first for number in numbers] if is_series else []


def _matched_to_confidences(selector: Selector, table: Confidences) -> Selector:
    if table.confidence is None or selector.temperature != 1:
        needs = "a confidence" if table.confidence is None else "every class's output, for its temperature"
        raise ValueError(f"the selector needs {needs}, which {table.summary.file} lacks")
    adapted = selector.with_kind(selector.kind)
    adapted.columns = None
    adapted.classes = table.classes
    if selector.class_keys is not None and table.classes is not None and table.predicted is not None:
        own = _class_names(selector) or map(str, range(len(selector.class_keys)))
        keys = dict(zip(own, selector.class_keys, strict=True))
        if unknown := sorted({table.classes[label] for label in set(table.predicted.tolist())} - keys.keys()):
            raise ValueError(f"the predicted class {unknown[0]!r} is none of the selector's")
        adapted.classes = [*dict.fromkeys([*table.classes, *keys])]
        adapted.class_keys = [keys.get(name) for name in adapted.classes]
    return adapted
