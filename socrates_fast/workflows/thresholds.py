"""`socrates-fast threshold` in Python: a selector fitted to a predictions file or a run."""

import itertools
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from socrates_fast.predictions import Confidences, Predictions, Reading, Summary, stream_predictions
from socrates_fast.score_table import VIEW_SCORES
from socrates_fast.selection import Selector, UnreachableTarget, Views
from socrates_fast.selection.fits import Target
from socrates_fast.selection.outcomes import Outcomes
from socrates_fast.selection.scanning import voted_outcomes
from socrates_fast.selection.tuning import AUTO, tune
from socrates_fast.workflows.source import Source, held_out, layout_of


@dataclass(frozen=True)
class Thresholding:
    """The selector, what was read to fit it, and the file that it was saved to, if any."""

    selector: Selector
    summary: Summary
    out: Path | None = None

    def to_dict(self) -> dict[str, Any]:
        """What `threshold --json` prints."""
        stored = self.selector.to_dict()
        chosen = {name: stored[name] for name in ("score", "temperature", "threshold", "threshold_key")}
        by_class = {name: stored[name] for name in ("classes", "per_class")}
        by_class["uncertified"] = self.selector.uncertified
        rest = {"out": self.out and str(self.out), "reading": self.summary.to_dict()}
        return {"reachable": True, **chosen, **stored["fitted"], **by_class, **rest}


class UnreachableOnSource(UnreachableTarget):
    """An unreachable target, with what was read: a column that was misread is a likely cause."""

    def __init__(self, error: UnreachableTarget, summary: Summary) -> None:
        super().__init__(str(error), error.more, error.certifiable_risk)
        self.summary = summary


def threshold(
    source: str | Path,
    *,
    risk: float | None = None,
    coverage: float | None = None,
    delta: float = 0.05,
    score: str = "confidence",
    per_class: bool = False,
    views: int | None = None,
    temperature: float = 1.0,
    fit_temperature: bool = False,
    split: str | None = None,
    reading: Reading | None = None,
    out: str | Path | None = None,
) -> Thresholding:
    """Fit a selector to a file, or to a run's validation split. Each argument is the flag of that name.

    It is saved to `out`, and by default a run's is saved in its folder. A target that cannot be certified
    raises `UnreachableTarget`, and saves nothing.
    """
    reading = reading or Reading()
    if (risk is None) == (coverage is None):
        raise ValueError("give exactly one target: --risk or --coverage")
    target = Target.checked(risk, coverage, delta)
    if fit_temperature and temperature != 1:
        raise ValueError("give --temperature or --fit-temperature, not both")
    if out is not None and Path(out).resolve() in [
        Path(path).resolve() for path in (source, reading.labels) if path
    ]:
        raise ValueError(f"--out {out} would overwrite the input")
    if views is not None and score not in VIEW_SCORES:
        raise ValueError(f"--views goes with a --score of {', '.join(VIEW_SCORES)}")
    opened = Source.open(source, split, "val", views)
    request = _Request(target, score, per_class, temperature, fit_temperature)

    if opened.is_large_npy and reading.class_dim is not None and score != AUTO and not fit_temperature:
        fitted = _fit_chunks(opened, reading, request)
    else:
        predictions = opened.read(reading)
        try:
            fitted = Thresholding(_fit(predictions, opened, reading, request, views), predictions.summary)
        except UnreachableTarget as error:
            raise UnreachableOnSource(error, predictions.summary) from None

    if opened.run is not None:
        fitted.selector.weights = opened.run.weights_checksum()
        out = out or opened.run.selector_path
    if out is None:
        return fitted
    Path(out).parent.mkdir(parents=True, exist_ok=True)
    fitted.selector.save(out)
    return replace(fitted, out=Path(out))


@dataclass(frozen=True)
class _Request:
    target: Target
    score: Any
    per_class: bool
    temperature: float
    fit_temperature: bool

    def arguments(self, predictions: Predictions) -> dict[str, Any]:
        """Those that `Selector.fit` and `Selector.fit_batches` share."""
        asked = {"score": self.score, "per_class": self.per_class, "temperature": self.temperature}
        return self.target._asdict() | asked | layout_of(predictions) | {"classes": predictions.classes}


def _fit(
    predictions: Predictions | Confidences,
    source: Source,
    reading: Reading,
    request: _Request,
    views: int | None,
) -> Selector:
    if isinstance(predictions, Confidences):
        return _fit_confidences(predictions, source, reading, request)
    if source.run is not None and request.score in VIEW_SCORES:
        copies = Views(25 if views is None else views, flip=source.run.config.flip)
        return _fit_run_views(predictions, source, copies, request)
    return _fit_outputs(predictions, request)


def _fit_outputs(predictions: Predictions, request: _Request) -> Selector:
    over_views = request.score in VIEW_SCORES
    if over_views and not predictions.has_views:
        raise ValueError(f"--score {request.score} needs a run, or logits of shape (views, n, columns)")
    outputs = predictions.values if over_views else predictions.originals
    arguments = request.arguments(predictions)
    return Selector.fit(outputs, predictions.labels, fit_temperature=request.fit_temperature, **arguments)


def _fit_chunks(source: Source, reading: Reading, request: _Request) -> Thresholding:
    chunks = stream_predictions(source.path, reading=reading)
    last = next(chunks)
    batches = (((last := chunk).values, chunk.labels) for chunk in itertools.chain([last], chunks))
    try:
        selector = Selector.fit_batches(batches, **request.arguments(last))
    except UnreachableTarget as error:
        raise UnreachableOnSource(error, last.summary) from None
    return Thresholding(selector, last.summary)


def _fit_run_views(predictions: Predictions, source: Source, views: Views, request: _Request) -> Selector:
    originals = held_out(predictions)
    tuning = tune(originals, request.score, None if request.fit_temperature else request.temperature)
    _, voted = source.score_views(views, idk=predictions.idk, temperature=tuning.temperature)
    return Selector.from_outcomes(
        voted_outcomes(voted, request.score, originals, tuning.untouched),
        request.target,
        per_class=request.per_class,
        score=request.score,
        temperature=tuning.temperature,
        columns=predictions.columns,
        classes=predictions.classes,
        views=views.count,
        flip=views.flip,
        **layout_of(predictions),
    )


def _fit_confidences(table: Confidences, source: Source, reading: Reading, request: _Request) -> Selector:
    if table.confidence is None or table.correct is None:
        raise ValueError(
            f"{source.path} has no confidence to set a threshold on; name its column with --confidence"
        )
    if request.score != "confidence" or request.temperature != 1 or request.fit_temperature:
        raise ValueError(
            f"other scores and a temperature need every class's output, which {source.path} lacks"
        )
    outcomes = replace(Outcomes.from_scores(table.confidence, table.correct), prediction=table.predicted)
    settings: dict[str, Any] = {"idk": bool(reading.idk), "kind": reading.kind or "logits"}
    if request.per_class and table.classes is not None:
        settings |= {"classes": table.classes, "columns": len(table.classes) + settings["idk"]}
    return Selector.from_outcomes(outcomes, request.target, per_class=request.per_class, **settings)
