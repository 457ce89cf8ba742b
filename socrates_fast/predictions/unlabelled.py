"""Read a known model's predictions a part at a time, with no labels and with each row's own text."""

from collections.abc import Iterator
from pathlib import Path

from socrates_fast.predictions import arrays, cells, doubts, limits, load
from socrates_fast.predictions.columns import Columns
from socrates_fast.predictions.formats import opening, read_parts
from socrates_fast.predictions.header import Request
from socrates_fast.predictions.ids import find_id
from socrates_fast.predictions.plan import Plan
from socrates_fast.predictions.reading import KnownModel, Reading
from socrates_fast.predictions.records import Confidences, Predictions
from socrates_fast.predictions.roles import Chooser, Roles


def stream_unlabelled(
    path: str | Path, reading: Reading, model: KnownModel
) -> Iterator[Predictions | Confidences]:
    """Yield a table or a .npy file in parts, and other arrays whole. `kept` has the ids and the text."""
    path = Path(path)
    plan = None
    with opening(path):
        for part in _parts(path, reading):
            if plan is None:
                flagged = part.find([name for name in (reading.label, reading.id) if name], "--label or --id")
                roles = Chooser(part, reading, None, flagged, model).roles()
                id_column = find_id(part, reading.id, roles.columns)
                plan = Plan(path, reading, roles, id=id_column, kept=_own_text(part, roles, id_column))
            data = plan.take(part, None)
            if isinstance(data, Predictions) and not part.first_row and reading.kind is None:
                doubts.check_kind(data)
            yield load.with_other_class(data, model)


def _parts(path: Path, reading: Reading) -> Iterator[Columns]:
    if path.suffix.lower() == ".npy":
        values = arrays.map_npy(path)
        if values.ndim < 3 or reading.class_dim is not None:
            return arrays.row_chunks(values, reading.class_dim, limits.CHUNK_BYTES)
    return read_parts(path, Request(reading.column_names(), whole=False))


def _own_text(part: Columns, roles: Roles, id_column: int | None) -> dict[str, int]:
    """A table's columns of text and of whole numbers. A name that repeats gets its column's number."""
    kept: dict[str, int] = {}
    used = roles.columns
    for column, name in enumerate(part.names) if part.is_table else ():
        head = part.head(column)
        is_text = not cells.is_numeric(head) and (isinstance(head[0], str) or not cells.is_list(head))
        is_whole = cells.is_numeric(head) and not cells.has_fractions(head)
        if column == id_column or (column not in used and (is_text or is_whole)):
            kept[f"{name}_{column}" if name in kept else name] = column
    return kept
