"""`socrates-fast threshold` in Python: a selector fitted to a predictions file or a run."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from socrates_fast.predictions import Confidences, Predictions, Reading, Summary, stream_predictions
from socrates_fast.selection import VIEW_SCORES, Selector, UnreachableTarget, Views
from socrates_fast.selection.fits import Target
from socrates_fast.selection.outcomes import Outcomes
from socrates_fast.selection.scanning import voted_outcomes
from socrates_fast.selection.tuning import AUTO, tune
from socrates_fast.workflows.source import Chunks, Source, held_out, layout_of


@dataclass(frozen=True)
class Thresholding:
    """What `threshold` made.

    Attributes:
        selector: The selector. Its `fitted` has the figures that it reached.
        summary: What was read to fit it.
        out: The file that it was saved to, if any.
    """

    selector: Selector
    summary: Summary
    out: Path | None = None

    def to_dict(self) -> dict[str, Any]:
        """Return what `threshold --json` prints."""
        stored = self.selector.to_dict()
        return {
            "reachable": True,
            "score": self.selector.score,
            **{name: stored[name] for name in ("temperature", "threshold", "threshold_key")},
            **stored["fitted"],
            **{name: stored[name] for name in ("classes", "per_class")},
            "uncertified": self.selector.uncertified,
            "out": self.out and str(self.out),
            "reading": self.summary.to_dict(),
        }


class UnreachableOnSource(UnreachableTarget):
    """An unreachable target, with what was read: a column that was misread is a likely cause.

    Args:
        error: What fitting raised.
        summary: What was read.
    """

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
    """Fit a selector to held-out predictions, and save it. Give exactly one target.

    Args:
        source: A predictions file, or the folder of a finished run.
        risk: The error rate among accepted inputs to certify.
        coverage: The share of these rows to accept, with no certificate.
        delta: The chance that the certificate is wrong.
        score: What ranks the inputs, or "auto" for the best. A view score needs a run or a file of views.
        per_class: Meet the target in every predicted class.
        views: For a view score, the number of views of a run's images: 25 by default.
        temperature: What the logits are divided by.
        fit_temperature: Fit it on a fixed random quarter of the samples, and certify on the rest.
        split: The run's split: "val" by default.
        reading: The roles of a file's columns, where their names do not settle them.
        out: Where to save the selector. A run's goes to its selector.json by default, and a file's nowhere.

    Returns:
        The selector, what was read and where it was saved.

    Raises:
        UnreachableTarget: If these rows cannot certify the target. Nothing is saved.
        ValueError: If the input cannot be read, or the options do not go together. Nothing is saved.
    """
    reading = reading or Reading()
    if (risk is None) == (coverage is None):
        raise ValueError("give exactly one target: --risk or --coverage")
    target = Target.checked(risk, coverage, delta)
    if fit_temperature and temperature != 1:
        raise ValueError("give --temperature or --fit-temperature, not both")
    if out and Path(out).resolve() in [Path(path).resolve() for path in (source, reading.labels) if path]:
        raise ValueError(f"--out {out} would overwrite the input")
    if views is not None and score not in VIEW_SCORES:
        raise ValueError(f"--views goes with a --score of {', '.join(VIEW_SCORES)}")
    opened = Source.open(source, split, "val", views)
    options: dict[str, Any] = {"score": score, "per_class": per_class, "temperature": temperature}

    # Choosing a score or a temperature takes all the rows at once.
    chunked = opened.is_large_npy and reading.class_dim is not None and score != AUTO and not fit_temperature
    chunks = Chunks(
        stream_predictions(opened.path, reading=reading) if chunked else iter([opened.read(reading)])
    )
    data = chunks.latest
    try:
        if isinstance(data, Confidences):
            selector = _fit_confidences(data, reading, target, fit_temperature, options)
        else:
            options |= {"classes": data.classes, **layout_of(data)}
            if chunked:
                batches = ((chunk.values, chunk.labels) for chunk in chunks)
                selector = Selector.fit_batches(batches, **target._asdict(), **options)
            elif opened.run is not None and score in VIEW_SCORES:
                copies = Views(25 if views is None else views, flip=opened.run.config.flip)
                selector = _fit_run_views(data, opened, copies, target, fit_temperature, options)
            else:
                selector = _fit_outputs(data, fit_temperature=fit_temperature, **target._asdict(), **options)
    except UnreachableTarget as error:
        raise UnreachableOnSource(error, chunks.latest.summary) from None

    if opened.run is not None:
        selector.weights = opened.run.weights_checksum()
        out = out or opened.run.selector_path
    if out is not None:
        out = Path(out)
        out.parent.mkdir(parents=True, exist_ok=True)
        selector.save(out)
    return Thresholding(selector, chunks.latest.summary, out)


def _fit_outputs(data: Predictions, score: Any, **options: Any) -> Selector:
    if score in VIEW_SCORES and not data.has_views:
        raise ValueError(f"--score {score} needs a run, or logits of shape (views, n, columns)")
    outputs = data.values if score in VIEW_SCORES else data.originals
    return Selector.fit(outputs, data.labels, score=score, **options)


def _fit_run_views(
    data: Predictions, source: Source, views: Views, target: Target, fit_temperature: bool, options: dict
) -> Selector:
    """The views vote a batch at a time, so that their logits are never all in memory."""
    tuning = tune(held_out(data), options["score"], None if fit_temperature else options["temperature"])
    _, voted = source.score_views(views, idk=data.idk, temperature=tuning.temperature)
    outcomes = voted_outcomes(voted, options["score"], held_out(data), tuning.untouched)
    options = options | {"temperature": tuning.temperature, "views": views.count, "flip": views.flip}
    return Selector.from_outcomes(outcomes, target, columns=data.columns, **options)


def _fit_confidences(
    table: Confidences, reading: Reading, target: Target, fit_temperature: bool, options: dict
) -> Selector:
    file = table.summary.file
    if table.confidence is None or table.correct is None:
        raise ValueError(f"{file} has no confidence to set a threshold on; name its column with --confidence")
    if options["score"] != "confidence" or options["temperature"] != 1 or fit_temperature:
        raise ValueError(f"other scores and a temperature need every class's output, which {file} lacks")
    outcomes = replace(Outcomes.from_scores(table.confidence, table.correct), prediction=table.predicted)
    settings: dict[str, Any] = {"idk": bool(reading.idk), "kind": reading.kind or "logits"}
    if options["per_class"] and table.classes is not None:
        settings |= {"classes": table.classes, "columns": len(table.classes) + settings["idk"]}
    return Selector.from_outcomes(outcomes, target, **options, **settings)
