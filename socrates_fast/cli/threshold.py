"""`socrates-fast threshold`: the score above which a model may answer."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

import typer

from socrates_fast.cli import source as inputs
from socrates_fast.cli.display import note, print_json
from socrates_fast.cli.flags import Split, flag, switch
from socrates_fast.score_table import ROW_SCORES, VIEW_SCORES, Score, ViewScore

if TYPE_CHECKING:
    from socrates_fast.predictions import Reading
    from socrates_fast.selection import Fit, Selector

ScoreName = Literal[Score, ViewScore, "auto"]
_SCORES = f"{', '.join(ROW_SCORES)}, or auto for the best; over views, {', '.join(VIEW_SCORES)}."


@inputs.with_input_flags
def threshold(
    source: inputs.Source,
    reading: "Reading",
    risk: Annotated[float | None, flag("Certify this error rate among accepted inputs.")] = None,
    coverage: Annotated[float | None, flag("Or accept this fraction of the inputs.")] = None,
    delta: Annotated[float, flag("The chance that the certificate is wrong.")] = 0.05,
    score: Annotated[ScoreName, flag(_SCORES, "NAME")] = "confidence",
    per_class: Annotated[bool, switch("--per-class", "Meet the target in every predicted class.")] = False,
    views: Annotated[int | None, flag("Views of a run's images: 25.", "N")] = None,
    fit_temperature: Annotated[bool, switch("--fit-temperature", "Fit it on a quarter of the rows.")] = False,
    out: Annotated[Path | None, flag("Save the selector here: for a run, RUN/selector.json.", "FILE")] = None,
    as_json: inputs.Json = False,
    temperature: inputs.Temperature = 1.0,
    split: Split = None,
) -> None:
    """Fit the threshold that meets a target risk or coverage on held-out predictions."""
    from socrates_fast.workflows import thresholds

    try:
        found = thresholds.threshold(
            source,
            risk=risk,
            coverage=coverage,
            delta=delta,
            score=score,
            per_class=per_class,
            views=views,
            temperature=temperature,
            fit_temperature=fit_temperature,
            split=split,
            reading=reading,
            out=out,
        )
    except thresholds.UnreachableOnSource as error:
        note(error.summary)
        if as_json:
            why = {"reason": str(error), "more": error.more, "certifiable_risk": error.certifiable_risk}
            print_json({"reachable": False, **why, "reading": error.summary.to_dict()})
        note(error)
        raise typer.Exit(1) from error
    note(found.summary)
    if as_json:
        print_json(found.to_dict())
        return
    assert found.selector.fitted is not None
    print(_describe(found.selector, found.selector.fitted))
    note("add --out FILE to save the selector" if found.out is None else f"saved to {found.out}")


def _describe(selector: "Selector", fit: "Fit") -> str:
    rule = f"{selector.score} >= {selector.threshold:.9g} (log-odds {selector.threshold_key:.6g})"
    rule = "none: every input is accepted" if fit.accepted == fit.n else rule
    test = "exact binomial" if fit.samples is None else f"over {fit.samples:,} samples"
    test = "the largest of the classes'" if selector.per_class else f"{test}, at level {fit.level:.3g}"
    lines = [
        f"threshold    {f'on {selector.score}, by class' if selector.per_class else rule}",
        f"temperature  {selector.temperature:.6g}",
        f"coverage     {fit.coverage:.2%} ({fit.accepted:,} of {fit.n:,} rows)",
        f"risk         {fit.risk:.2%} ({fit.errors:,} wrong)",
        f"bound        {fit.bound:.2%} ({test})",
        "",
    ]
    if selector.per_class:
        lines += [*_class_lines(selector), ""]
    if fit.target_risk is None:
        return "\n".join([*lines, "The coverage is met on these rows. Use --risk for a guarantee."])
    lines.append(
        f"With {100 * (1 - fit.delta):g}% confidence, at most {100 * fit.target_risk:g}% of accepted inputs "
        f"are wrong{' in every predicted class' if selector.per_class else ''},\n"
        "if new inputs come from the same distribution as these rows."
    )
    return "\n".join(lines)


def _class_lines(selector: "Selector") -> list[str]:
    from socrates_fast.metrics.table import class_table, percent

    entries = [
        {"label": label, "name": selector.class_name(label), **entry, **(entry["fitted"] or {})}
        for label, entry in enumerate(selector.to_dict()["per_class"])
    ]
    cells: dict[str, Any] = {
        "Threshold": lambda entry: "never" if entry["threshold"] is None else f"{entry['threshold']:.6g}",
        "Coverage": lambda entry: percent(entry.get("coverage", 0)),
        "Risk": lambda entry: percent(entry.get("risk")),
        "Bound": lambda entry: percent(entry.get("bound")),
    }
    return class_table("Predicted class", entries, cells, lambda entry: entry.get("coverage", 0))
