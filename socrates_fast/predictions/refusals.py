"""Where convention does not settle a reading: what to say, with the flags of each reading that fits."""

from collections.abc import Sequence

from socrates_fast.predictions.cells import folded
from socrates_fast.predictions.columns import Columns
from socrates_fast.predictions.reading import either, flags, listed
from socrates_fast.predictions.topk import TopK

_SAY_KIND = "with --kind logits or --kind probs"


def no_kind(
    columns: Columns, outputs: Sequence[int], prediction: int | None = None, confidence: int | None = None
) -> ValueError:
    names = listed(columns.named(outputs))
    if not columns.is_table:
        return ValueError(f"it has no array named 'logits' or 'probs'; say what {names} holds, {_SAY_KIND}")
    message = f"say what the outputs in {names} are, {_SAY_KIND}"
    if len(outputs) > 1:
        message += "; if those are not the classes, pass --classes NAME,NAME,... or --positive CLASS"
    if prediction is not None:
        message += f"; for accuracy alone, pass {flags(prediction=columns.names[prediction])}"
    elif confidence is not None:
        roles = flags(label="NAME", prediction="NAME", confidence=columns.names[confidence])
        message += f"; for a prediction and its confidence, pass {roles}"
    return ValueError(message)


def only_top_k(columns: Columns, top: TopK) -> ValueError:
    held = listed(columns.named(top.outputs or top.classes))
    message = f"{held} are the best few of each row, not an output for each class"
    message += f"; for accuracy alone, pass {flags(prediction=columns.names[top.classes[0]])}"
    if top.outputs and top.kind != "logits":
        message += "; if they are probabilities, --kind probs gives calibration too"
    return ValueError(message)


def no_outputs(columns: Columns, lists: Sequence[int]) -> ValueError:
    if not columns.is_table:
        return ValueError(
            f"it has no array named 'logits' or 'probs', only {listed(columns.names, 8)}; name the outputs "
            "with --classes NAME, and the labels with --label NAME"
        )
    message = (
        f"its columns are {listed(columns.names, 8)}; besides the label it needs a column of numbers for "
        "each class, or 'pred_label' and 'confidence', or those that --prediction and --confidence name"
    )
    if lists:
        message += f"; for a list of outputs in each row, pass {either('classes', columns.named(lists))}"
    return ValueError(message)


def one_column(columns: Columns, column: int, classes: Sequence[str], prediction: int | None) -> ValueError:
    name = columns.names[column]
    likeliest_first = sorted(classes, key=folded, reverse=True) if len(classes) == 2 else ["CLASS"]
    message = (
        f"{repr(name) if name else 'it'} has one number a row, and outputs have one for each class, so two "
        "for a binary model; if it is one class's probability, or with --kind logits its log-odds, pass "
        + either("positive", likeliest_first)
    )
    if name:
        predicted = "NAME" if prediction is None else columns.names[prediction]
        message += f"; if it is the predicted class's, pass {flags(prediction=predicted, confidence=name)}"
    return ValueError(message)
