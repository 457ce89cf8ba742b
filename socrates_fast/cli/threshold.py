"""`socrates-fast threshold`: the score above which a model may answer."""

import json
import sys
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

import typer

from socrates_fast.cli import source as inputs

if TYPE_CHECKING:
    import numpy as np

    from socrates_fast.predictions import Confidences, Predictions
    from socrates_fast.runs.run import Run
    from socrates_fast.selection import Fit, Selector

    # Each certifying row's key, whether it is right, and the settings of the selector.
    Ranked = tuple[np.ndarray, np.ndarray, dict[str, Any]]

ScoreName = Literal["confidence", "gap", "idk", "pnorm", "min_confidence", "min_gap", "gap_at_min_confidence"]


def threshold(
    source: inputs.Source,
    risk: Annotated[float | None, typer.Option(help="Certify this error rate among accepted inputs.")] = None,
    coverage: Annotated[float | None, typer.Option(help="Or accept this fraction of the inputs.")] = None,
    delta: Annotated[float, typer.Option(help="The chance that the certificate is wrong.")] = 0.05,
    score: Annotated[
        ScoreName,
        typer.Option(
            metavar="NAME",
            help="confidence, idk or gap; over views, min_confidence, min_gap or gap_at_min_confidence.",
        ),
    ] = "confidence",
    views: Annotated[int | None, typer.Option(metavar="N", help="Views of a run's images: 25.")] = None,
    fit_temperature: Annotated[
        bool,
        typer.Option("--fit-temperature", help="Fit it on a quarter of the rows, which then do not certify."),
    ] = False,
    out: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="Save the selector here: for a run, RUN/selector.json."),
    ] = None,
    as_json: inputs.Json = False,
    idk: inputs.Idk = None,
    kind: inputs.Kind = None,
    labels: inputs.Labels = None,
    temperature: inputs.Temperature = 1.0,
    split: Annotated[
        str | None, typer.Option(help="A run's split: val by default.", rich_help_panel="Input")
    ] = None,
) -> None:
    """Fit the threshold that meets a target risk or coverage on held-out predictions."""
    if (risk is None) == (coverage is None):
        raise ValueError("give exactly one target: --risk or --coverage")
    if fit_temperature and temperature != 1:
        raise ValueError("give --temperature or --fit-temperature, not both")
    if out is not None and out.resolve() in [path.resolve() for path in (source, labels) if path]:
        raise ValueError(f"--out {out} would overwrite the input")
    from socrates_fast.predictions import Confidences
    from socrates_fast.selection import VIEW_SCORES, Selector, UnreachableTarget
    from socrates_fast.selection.fits import Target

    Target.checked(risk, coverage, delta)
    if views is not None and score not in VIEW_SCORES:
        raise ValueError(f"--views goes with a --score of {', '.join(VIEW_SCORES)}")
    run, split = inputs.open_run(source, split, views), split or "val"
    data = inputs.read(source, run, split, labels, idk, kind)
    if isinstance(data, Confidences):
        if score != "confidence" or temperature != 1 or fit_temperature:
            raise ValueError(
                f"other scores and a temperature need every class's output, which {source} lacks"
            )
        key, correct, settings = _rank_confidences(data, bool(idk), kind)
    else:
        given = None if fit_temperature else temperature
        key, correct, settings = _rank(data, run, split, score, 25 if views is None else views, given)

    try:
        selector = Selector.from_keys(key, correct, risk=risk, coverage=coverage, delta=delta, **settings)
    except UnreachableTarget as error:
        if as_json:
            print(json.dumps({"reachable": False, "reason": str(error)}, indent=2))
        print(error, file=sys.stderr)
        raise typer.Exit(1) from error
    fitted = selector.fitted
    assert fitted is not None
    out = out or (None if run is None else run.selector_path)
    if out is not None:
        out.parent.mkdir(parents=True, exist_ok=True)
        selector.save(out)
    if as_json:
        stored = selector.to_dict()
        chosen = {name: stored[name] for name in ("score", "temperature", "threshold", "threshold_key")}
        print(json.dumps({"reachable": True, **chosen, **asdict(fitted), "out": out and str(out)}, indent=2))
    else:
        print(_describe(selector, fitted))
        print("add --out FILE to save the selector" if out is None else f"saved to {out}", file=sys.stderr)


def _rank_confidences(data: "Confidences", idk: bool, kind: inputs.KindName | None) -> "Ranked":
    from scipy.special import logit

    return (
        logit(data.confidence),
        data.correct,
        {"idk": idk, "kind": kind or "logits"},
    )


def _rank(
    data: "Predictions", run: "Run | None", split: str, score: Any, views: int, temperature: float | None
) -> "Ranked":
    """Score the rows that certify. With no `temperature`, a seeded quarter fits one and is left out."""
    import numpy as np

    from socrates_fast.metrics import scores
    from socrates_fast.score_table import check_score
    from socrates_fast.selection import VIEW_SCORES, fit_temperature, vote

    check_score(score, data.idk, views=True)
    tunes = np.zeros(len(data.labels), dtype=bool)
    if temperature is None:
        # A bad row is named here, by its number in the whole file.
        scores(data.originals, idk=data.idk, kind=data.kind)
        tunes[np.random.default_rng(0).permutation(len(tunes))[: len(tunes) // 4]] = True
        temperature = fit_temperature(data.originals[tunes], data.labels[tunes], idk=data.idk, kind=data.kind)

    settings: dict[str, Any] = {"idk": data.idk, "kind": data.kind, "temperature": temperature}
    if score not in VIEW_SCORES:
        scanned = scores(data.originals, **settings)
        prediction, key = scanned.prediction, scanned.key(score)
    else:
        if run is not None:
            _, voted = inputs.run_views(run, split, views, idk=data.idk, temperature=temperature)
            settings |= {"views": views, "flip": run.config.flip}
        elif data.values.ndim == 3:
            voted = vote(data.values, **settings)
            settings |= {"views": len(data.values)}
        else:
            raise ValueError(f"--score {score} needs a run, or logits of shape (views, n, columns)")
        prediction, key = voted.label, voted.key(score)
    settings |= {"score": score, "columns": data.values.shape[-1], "classes": data.classes}
    return key.cpu().numpy()[~tunes], (prediction.cpu().numpy() == data.labels)[~tunes], settings


def _describe(selector: "Selector", fit: "Fit") -> str:
    rule = f"{selector.score} >= {selector.threshold:.9g} (log-odds {selector.threshold_key:.6g})"
    lines = [
        f"threshold    {'none: every input is accepted' if fit.accepted == fit.n else rule}",
        f"temperature  {selector.temperature:.6g}",
        f"coverage     {fit.coverage:.2%} ({fit.accepted:,} of {fit.n:,} rows)",
        f"risk         {fit.risk:.2%} ({fit.errors:,} wrong)",
        f"bound        {fit.bound:.2%} (exact binomial, at level {fit.level:.3g})",
        "",
    ]
    if fit.target_risk is None:
        return "\n".join([*lines, "The coverage is met on these rows. Use --risk for a guarantee."])
    lines.append(
        f"With {100 * (1 - fit.delta):g}% confidence, at most {100 * fit.target_risk:g}% of accepted inputs "
        "are wrong,\nif new inputs come from the same distribution as these rows."
    )
    return "\n".join(lines)
