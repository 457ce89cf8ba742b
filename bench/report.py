"""Write the tables and the chart of docs/performance.md, and the README's headline, from bench/results.

python -m bench.report
"""

import json
import re
from collections.abc import Iterable
from pathlib import Path

import numpy as np

from bench.cases import HOST_BOUND
from socrates_fast.plots import style

ROOT = Path(__file__).parents[1]
_BACKING = {"facecolor": "white", "edgecolor": "none", "pad": 0.5}
RIVALS = {
    "eager": "The formula, eager",
    "compiled": "Under torch.compile",
    "cross_entropy": "F.cross_entropy",
}


def table(header: list[str], rows: Iterable[list[str]]) -> str:
    lines = [header, ["---", *["--:"] * (len(header) - 1)], *rows]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def shape(case: dict) -> str:
    return f"{case['rows']}×{case['columns']}"


def duration(seconds: float) -> str:
    return f"{seconds * 1e6:.3g} µs" if seconds < 1e-3 else f"{seconds * 1e3:.3g} ms"


def times(case: dict, name: str, against: str = "fused") -> str:
    seconds = case["seconds"]
    if name not in seconds:
        return "–"
    ratio = seconds[name] / seconds[against]
    return f"{ratio:.2f}×" if ratio < 2 else f"{ratio:.1f}×"


def hardware(results: dict) -> str:
    machine = results["machine"]
    versions = ", ".join(f"{name} {version}" for name, version in machine["versions"].items())
    host = "{processor} with {instructions}, {threads} threads".format_map(machine)
    return f"{machine['card'] or host}; {versions}; medians of at least {results['rounds']} rounds."


def of_job(results: dict, *jobs: str) -> list[dict]:
    return [case for case in results["cases"] if case["job"] in jobs]


def losses_in_first_dtype(results: dict) -> list[dict]:
    return [case for case in of_job(results, "loss") if case["dtype"] == results["cases"][0]["dtype"]]


def extra_memory(case: dict) -> str:
    """Small blocks reuse pages that the process already has, so only large ones show."""
    return (
        f"{case['extra_bytes'] / case['bytes']:.2f}×"
        if case["extra_bytes"] and case["bytes"] > 1 << 25
        else "–"
    )


def metric_table(results: dict) -> str:
    header = ["Job", "Logits", "Fused", "torchmetrics", "Plain PyTorch", "A plain read"]
    rows = (
        [
            {"ece": "ECE", "curve": "Exact risk-coverage"}[case["job"]],
            f"{shape(case)} {case['dtype']}",
            duration(case["seconds"]["fused"]),
            *(times(case, name) for name in ("torchmetrics", "eager", "read")),
        ]
        for case in of_job(results, "ece", "curve")
    )
    return table(header, rows)


def scaling(results: dict) -> str:
    def one(case: dict) -> str:
        few, many = case["seconds"]
        job = case["job"].replace("ece", "ECE")
        return f"{times(case, many, few)} for the {job} from {few}×{case['columns']}"

    return f"Ten times the rows take this much longer: {', '.join(map(one, results['scaling']))}."


def cpu_tables(results: dict) -> str:
    others = {
        **RIVALS,
        "copy": "A plain copy",
        "metered": "Fused, with a meter",
        "bfloat16": "Fused, bfloat16",
    }
    rows = (
        [
            shape(case),
            duration(case["seconds"]["fused"]),
            *(times(case, x) for x in others),
            extra_memory(case),
        ]
        for case in of_job(results, "loss")
    )
    losses = table(["Logits", "Fused", *others.values(), "Peak memory / logits"], rows)
    return "\n\n".join([hardware(results), losses, metric_table(results), scaling(results)])


def gpu_tables(results: dict) -> str:
    others, small, large = {**RIVALS, "liger": "Liger-Kernel", "metered": "Fused, with a meter"}, [], []
    for case in of_job(results, "loss"):
        seconds = case["seconds"]
        row = [
            f"{shape(case)} {case['dtype']}",
            duration(seconds["fused"]),
            *(times(case, x) for x in others),
        ]
        if case["rows"] * case["columns"] < HOST_BOUND:
            replays = (seconds.get(f"{name}_graph") for name in ("fused", "eager", "cross_entropy"))
            small.append([*row, ", ".join(duration(time) if time else "–" for time in replays)])
        else:
            # A copy moves the logits' bytes twice, and the loss three times.
            large.append([*row, f"{1.5 * seconds['copy'] / seconds['fused']:.0%}", extra_memory(case)])
    header = ["Logits", "Fused", *others.values()]
    return "\n\n".join(
        [
            hardware(results),
            table([*header, "Of copy bandwidth", "Peak memory / logits"], large),
            table([*header, "Graph replay: fused, formula, cross-entropy"], small),
            metric_table(results),
        ]
    )


def headline(measured: dict[str, dict]) -> str:
    rows = []
    for name, results in measured.items():
        losses = losses_in_first_dtype(results)
        for case in losses[0], losses[-3], losses[-1]:
            rows.append([name, f"{shape(case)} {case['dtype']}", *(times(case, rival) for rival in RIVALS)])
    return table(["Hardware", "Logits", *RIVALS.values()], rows)


def chart(measured: dict[str, dict], path: Path) -> None:
    figure = style.new_figure(7.5, 3.2 * len(measured))
    for axes, (title, results) in zip(
        figure.subplots(len(measured), squeeze=False)[:, 0], measured.items(), strict=True
    ):
        losses = losses_in_first_dtype(results)
        places, bars = np.arange(len(losses)), []
        for number, (name, colour) in enumerate(
            zip(RIVALS, (style.GREY, style.ORANGE, style.BLUE), strict=True)
        ):
            ratios = [case["seconds"].get(name, np.nan) / case["seconds"]["fused"] for case in losses]
            bars.append(axes.bar(places + 0.27 * (number - 1), ratios, 0.27, color=colour))
            axes.bar_label(bars[-1], fmt="%.1f", fontsize=7, padding=2, bbox=_BACKING)
        axes.axhline(1, color="black", linewidth=0.8)
        axes.set_xticks(places, list(map(shape, losses)))
        style.dress(axes, "Logits", "Time / time of the fused loss", f"{title}, {losses[0]['dtype']}")
        style.legend(axes, bars, list(RIVALS.values()), loc="upper left")
    style.save(figure, path)


def fill(page: Path, name: str, text: str) -> None:
    marked = rf"(<!-- {name} -->\n).*?(<!-- /{name} -->)"
    content, found = re.subn(marked, lambda part: f"{part[1]}{text}\n{part[2]}", page.read_text(), flags=re.S)
    if not found:
        raise SystemExit(f"{page} has no <!-- {name} --> block")
    page.write_text(content)


def main() -> None:
    page, measured = ROOT / "docs/performance.md", {}
    for name, tables in (("cpu", cpu_tables), ("gpu", gpu_tables)):
        if (path := ROOT / f"bench/results/{name}.json").exists():
            results = json.loads(path.read_text())
            machine = results["machine"]
            measured[machine["card"] or f"{machine['processor']}, {machine['threads']} threads"] = results
            fill(page, name, tables(results))
    fill(ROOT / "README.md", "headline", headline(measured))
    chart(measured, ROOT / "docs/images/speed.png")


if __name__ == "__main__":
    main()
