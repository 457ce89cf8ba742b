"""selector.json: a selector's constructor arguments, as strict JSON."""

import math
from dataclasses import asdict, replace
from typing import Any

from socrates_fast.selection.fits import Fit
from socrates_fast.storage import Content, Format

_ADDED_IN_2 = {"class_dim": 1, "ignore_index": None, "weights": None, "per_class": None}
FORMAT = Format("socrates-fast selector", (lambda old: old | _ADDED_IN_2,))
SETTINGS = (
    "idk",
    "score",
    "kind",
    "temperature",
    "columns",
    "views",
    "flip",
    "classes",
    "class_dim",
    "ignore_index",
    "weights",
)


def threshold_entry(key: float | None, fitted: Fit | None) -> Content:
    """One threshold, of all rows or of a class. JSON has no infinity, so such a key is "inf" or "-inf"."""
    return {
        "threshold": None if key is None else as_score(key),
        "threshold_key": key if key is None or math.isfinite(key) else str(key),
        "fitted": None if fitted is None else asdict(fitted),
    }


def as_score(key: float) -> float:
    return 1 / (1 + math.exp(-key)) if key > -700 else 0.0


def arguments_from(content: Content) -> dict[str, Any]:
    """The constructor's arguments. It checks what this does not."""
    if not (isinstance(content["idk"], bool) and isinstance(content["flip"], bool)):
        raise ValueError("idk and flip must be true or false")
    names = [] if content["classes"] is None else content["classes"]
    if not (isinstance(names, list) and all(isinstance(name, str) for name in names)):
        raise ValueError("classes must be a list of names, or null")
    arguments = {name: content[name] for name in SETTINGS}
    arguments |= {"threshold_key": _key(content), "fitted": _fit(content)}
    if (entries := content["per_class"]) is not None:
        arguments["class_keys"] = [None if each["threshold_key"] is None else _key(each) for each in entries]
        arguments["class_fits"] = [_fit(each) for each in entries]
    return arguments


def _key(entry: Content) -> float:
    key = float(entry["threshold_key"])
    if not math.isnan(key) and not math.isclose(entry["threshold"], as_score(key), abs_tol=1e-9):
        raise ValueError("threshold is not the sigmoid of threshold_key; change both or neither")
    return key


def _fit(entry: Content) -> Fit | None:
    if entry["fitted"] is None:
        return None
    fit = Fit(**entry["fitted"])
    if fit.coverage_interval is None:
        return fit
    low, high = fit.coverage_interval
    return replace(fit, coverage_interval=(float(low), float(high)))
