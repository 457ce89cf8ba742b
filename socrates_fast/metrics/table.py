"""A report as plain text."""

from typing import Any

_FIGURES = {
    "accuracy": ("Accuracy", ".2%"),
    "ece": ("ECE", ".2%"),
    "mce": ("MCE", ".2%"),
    "adaptive_ece": ("Adaptive ECE", ".2%"),
    "nll": ("NLL", ".4f"),
    "brier": ("Brier score", ".4f"),
    "mean_idk": ("Mean idk probability", ".2%"),
    "accuracy_with_idk": ("Accuracy, idk competing", ".2%"),
    "ece_with_idk": ("ECE, idk competing", ".2%"),
    "mce_with_idk": ("MCE, idk competing", ".2%"),
}
_AREAS = {"aurc": "AURC", "excess_aurc": "Excess AURC", "augrc": "AUGRC"}


def format_report(report: dict[str, Any], infinite_nll: bool) -> str:
    """Lay out the content of report.json."""
    scores, bootstrap, conventions = report["scores"], report["bootstrap"], report["conventions"]

    def line(title: str, cells: list[str], name: str = "", style: str = "") -> str:
        ends = bootstrap["intervals"].get(name, ()) if bootstrap else ()
        interval = ", ".join("inf" if end is None else format(end, style) for end in ends)
        return (
            f"{title:<24}" + "".join(f"{cell:>12}" for cell in cells) + (f"   [{interval}]" if ends else "")
        )

    lines = [line("Rows", [f"{report['n']:,}"])]
    for name, (title, style) in _FIGURES.items():
        if report[name] is not None or (name == "nll" and infinite_nll):
            lines.append(
                line(title, ["inf" if report[name] is None else format(report[name], style)], name, style)
            )

    lines += ["", line("Ranked by", list(scores))]
    for name, title in _AREAS.items():
        lines.append(line(title, [f"{score[name]:.5f}" for score in scores.values()], name, ".5f"))
    if report["binned"]:
        for end, title in enumerate(("AURC at least", "AURC at most")):
            lines.append(line(title, [f"{score['aurc_bounds'][end]:.5f}" for score in scores.values()]))
    for coverage in scores["confidence"]["risk_at"]:
        risks = [f"{score['risk_at'][coverage]:.2%}" for score in scores.values()]
        lines.append(line(f"Risk at {float(coverage):.0%} coverage", risks))

    idk = "the last column is idk" if conventions["idk"] else "no idk column"
    lines += [
        "",
        f"{conventions['bins']} bins of {conventions['binning']}; {idk}; "
        f"from {conventions['kind']} at temperature {conventions['temperature']:g}.",
    ]
    if report["binned"]:
        lines.append("Binned: each risk is that of the first bin to reach its coverage.")
    if bootstrap:
        lines.append(
            f"Brackets: {bootstrap['level']:.0%} intervals from {bootstrap['resamples']} resamples, "
            "for the areas those of confidence."
        )
    return "\n".join(lines)
