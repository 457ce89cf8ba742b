"""Matching named columns to a selector's classes."""

import re
from collections.abc import Sequence
from typing import Any

import numpy as np


def column_order(names: Sequence[str], classes: Sequence[str], idk: bool) -> list[int]:
    """The place in `names` of each class, and then of idk: the one name left over, or else the last column.

    A name is a class's own, or holds it as `prob_cat` and `p(cat)` do.

    >>> column_order(["unsure", "p(dog)", "p(cat)"], ["cat", "dog"], idk=True)
    [2, 1, 0]
    """
    places = _places(names, classes)
    left_over = sorted(set(range(len(names))) - set(places))
    if None in places or len(left_over) > idk:
        missing = [name for name, place in zip(classes, places, strict=True) if place is None]
        cause = (
            f"none is its class {missing[0]!r}" if missing else f"{names[left_over[0]]!r} is no class of it"
        )
        raise ValueError(f"the columns do not match the selector's {len(classes)} classes: {cause}")
    return [place for place in places if place is not None] + (left_over or [len(names)] * idk)


def in_class_order(outputs: Any, classes: Sequence[str] | None, idk: bool) -> Any:
    """A DataFrame's values, with the columns in the order of `classes`. Anything else stays as it is."""
    if classes is None or not hasattr(outputs, "columns") or len(outputs.columns) != len(classes) + idk:
        return outputs
    names = [str(name) for name in outputs.columns]
    # pandas numbers the columns that nobody named, and names that hold no class say nothing of the order.
    if list(outputs.columns) == list(range(len(names))) or set(_places(names, classes)) == {None}:
        return outputs
    return np.asarray(outputs)[:, column_order(names, classes, idk)]


def _places(names: Sequence[str], classes: Sequence[str]) -> list[int | None]:
    """Each class's column: by its very name, or else by the one name whose words end or start with it."""
    exact = {name: place for place, name in enumerate(names)}
    if exact.keys() >= set(classes) and len(set(classes)) == len(classes):
        return [exact[name] for name in classes]
    wanted = {_words(name): number for number, name in enumerate(classes)}
    found: dict[int, list[int]] = {}
    for place, words in enumerate(map(_words, names)):
        # The longest part first, so that `p_hot_dog` is not taken for `dog`.
        parts = (part for length in range(len(words), 0, -1) for part in (words[-length:], words[:length]))
        if (number := next((wanted[part] for part in parts if part in wanted), None)) is not None:
            found.setdefault(number, []).append(place)
    return [found[number][0] if len(found.get(number, ())) == 1 else None for number in range(len(classes))]


def _words(name: str) -> tuple[str, ...]:
    return tuple(re.findall(r"[^\W\d_]+|-?\d+", name.casefold()))
