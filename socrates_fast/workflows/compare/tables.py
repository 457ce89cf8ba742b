"""A comparison laid out as the tables of the Socrates paper."""

import re
from collections.abc import Iterator
from typing import Any, NamedTuple

from socrates_fast.score_table import score_names


class Table(NamedTuple):
    title: str
    header: list[str]
    rows: list[list[str]]

    def markdown(self) -> str:
        rule = ["---", *["---:"] * (len(self.header) - 1)]
        lines = [map(_escape, self.header), rule, *(map(_escape, row) for row in self.rows)]
        return "\n".join([f"**{_escape(self.title)}**", "", *(f"| {' | '.join(line)} |" for line in lines)])


def tables(comparison: dict[str, Any]) -> Iterator[Table]:
    methods = comparison["methods"]
    yield Table(
        f"{comparison['split']} set, {comparison['n']:,} images, {comparison['bins']} bins: "
        "mean ± standard deviation over seeds",
        ["Method", "Seeds", "Accuracy %", "ECE", "NLL", "AURC %", "Mean ECE, epochs", "Worst ECE, epochs"],
        [
            [
                label,
                str(len(method["seeds"])),
                _percent(method["accuracy"]),
                _cell(method["ece"]),
                _cell(method["nll"]),
                _percent(method["selective"]["confidence"]["aurc"]),
                _cell(method["mean_ece_across_epochs"]),
                _cell(method["worst_ece_across_epochs"]),
            ]
            for label, method in methods.items()
        ],
    )
    yield Table(
        "The last epoch, on the training batches and the validation set",
        ["Method", "Training accuracy %", "Training ECE", "Validation accuracy %", "Validation ECE"],
        [
            [label, *_accuracy_and_ece(last["train"]), *_accuracy_and_ece(last["val"])]
            for label, method in methods.items()
            if (last := method["last_epoch"])["train"]["ece"]
        ],
    )
    # The methods with no idk output stand beside the others, as they do in the paper.
    any_idk = any("idk" in method["selective"] for method in methods.values())
    rivals = {label: method["idk_competing"] for label, method in methods.items() if any_idk}
    if rivals:
        yield Table(
            "With idk competing: an idk win is an error",
            ["Method", "Accuracy %", "ECE", "Mean idk"],
            [
                [label, *_accuracy_and_ece(rival), _cell(methods[label]["mean_idk"])]
                for label, rival in rivals.items()
            ],
        )
    for note, figures in (("", methods), (", idk competing", rivals)):
        for score in score_names(idk=True):
            curves = {label: m["selective"][score] for label, m in figures.items() if score in m["selective"]}
            if curves:
                rows = [
                    [
                        f"{float(coverage):.0%}",
                        *(_percent(curve["risk_at"][coverage]) for curve in curves.values()),
                    ]
                    for coverage in next(iter(curves.values()))["risk_at"]
                ]
                rows.append(["AURC", *(_percent(curve["aurc"]) for curve in curves.values())])
                yield Table(f"Error % by the {score} score{note}", ["Coverage", *curves], rows)
    if extra := list(next(iter(methods.values()))["extra_test"]):
        for title, figure, show in (("Accuracy %", "accuracy", _percent), ("ECE", "ece", _cell)):
            rows = [
                [name, *(show(m["extra_test"][name][figure]) for m in methods.values())] for name in extra
            ]
            yield Table(f"{title} on the extra test sets", ["Set", *methods], rows)


def _accuracy_and_ece(figures: dict[str, Any]) -> list[str]:
    return [_percent(figures["accuracy"]), _cell(figures["ece"])]


def _cell(figure: dict[str, float] | None, scale: float = 1, digits: int = 4) -> str:
    if figure is None:
        return "–"
    return " ± ".join(
        f"{figure[key] * scale:.{digits}f}" for key in ("mean", "std") if figure[key] is not None
    )


def _percent(figure: dict[str, float] | None) -> str:
    return _cell(figure, 100, 2)


def _escape(text: str) -> str:
    return re.sub(r"([\\`*\[\]<>|$])", r"\\\1", text)
