"""Open a predictions file of any format, and check it."""

import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import numpy as np

from socrates_fast.predictions import arrays
from socrates_fast.predictions.labels import encode_labels, undecorated
from socrates_fast.predictions.reading import Reading, Summary
from socrates_fast.predictions.records import Confidences, Contents, Kind, Predictions
from socrates_fast.predictions.strays import IDK_NAME

TABLES = (".csv", ".tsv", ".txt", ".parquet")
CHUNK_BYTES = 32 << 20
MAX_ROWS = 50_000_000


def read_predictions(
    path: str | Path,
    *,
    labels: str | Path | None = None,
    idk: bool | None = None,
    kind: Kind | None = None,
    reading: Reading | None = None,
    keep: Sequence[str] = (),
    require_labels: bool = True,
) -> Predictions | Confidences:
    """Read a file in the format that its suffix names.

    `labels` is a .npy file or a table that replaces the file's own labels, and `idk` overrides the file's
    word. `kind` is needed for a table of class columns; a .npy file holds logits unless it says otherwise.
    """
    path = Path(path)
    if reading is not None:
        labels, idk, kind = reading.labels, reading.idk, reading.kind
    given = None if labels is None else _read_labels(Path(labels))
    with _opening(path) as suffix:
        contents: Contents | Confidences
        if suffix == ".npy":
            contents = Contents(arrays.map_npy(path), kind=kind)
            arrays.check_size(contents.values.nbytes)
        elif suffix == ".npz":
            contents = arrays.read_npz(path, kind)
        elif suffix == ".safetensors":
            contents = arrays.read_safetensors(path, kind)
        elif suffix in TABLES:
            from socrates_fast.predictions.columns import read_table

            contents = read_table(path, kind, given, idk)
        else:
            raise ValueError(f"predictions must be .npz, .safetensors, .npy or a table ({', '.join(TABLES)})")
        if isinstance(contents, Confidences):
            return contents
        predictions = _check(contents, contents.labels if given is None else given, idk)
    if kind is None and predictions.kind == "logits":
        _warn_of_probabilities(predictions.originals)
    if idk is None and contents.idk is None and predictions.known_labels is not None:
        last = predictions.classes[-1] if predictions.classes else ""
        _warn_of_idk(int(predictions.labels.max()), predictions.values.shape[-1], last)
    return predictions


def load_predictions(
    path: str | Path,
    *,
    labels: str | Path | None = None,
    idk: bool | None = None,
    kind: Kind | None = None,
    reading: Reading | None = None,
) -> Predictions:
    """`read_predictions`, for a caller that needs every class's output. Labels may be absent."""
    predictions = read_predictions(path, labels=labels, idk=idk, kind=kind, reading=reading)
    if isinstance(predictions, Confidences):
        raise ValueError(f"{path} has only a predicted label and a confidence, not an output for each class")
    return predictions


def stream_predictions(
    path: str | Path,
    *,
    labels: str | Path | None = None,
    idk: bool | None = None,
    kind: Kind | None = None,
    reading: Reading | None = None,
) -> Iterator[Predictions]:
    """Yield a .npy file and its labels in chunks of rows, in memory that does not grow with their size."""
    if reading is not None:
        labels, idk, kind = reading.labels, reading.idk, reading.kind
    if labels is None:
        raise ValueError("the predictions have no labels; give them with --labels FILE")
    path, given, highest = Path(path), _read_labels(Path(labels)), 0
    with _opening(path):
        values = arrays.map_npy(path)
        _check_shapes(values, given)
        if values.ndim != 2:
            raise ValueError(
                f"it has shape {values.shape}, and only (n, columns) can be read in chunks; add --exact"
            )
        # A row's label and scores take about 64 bytes, which is most of a narrow row's cost.
        rows = max(1, CHUNK_BYTES // (values.shape[1] * values.itemsize + 64))
        for start in range(0, len(values), rows):
            stop = start + rows
            part = arrays.read_rows(given, start, stop) if isinstance(given, np.memmap) else given[start:stop]
            chunk = _check(Contents(arrays.read_rows(values, start, stop), kind=kind), part, idk, start)
            if kind is None and start == 0:
                _warn_of_probabilities(chunk.values)
            highest = max(highest, int(chunk.labels.max()))
            yield chunk
    if idk is None:
        _warn_of_idk(highest, values.shape[1])


@contextmanager
def _opening(path: Path) -> Iterator[str]:
    """Yield the file's suffix, and put its name in front of any complaint about it."""
    if not path.is_file():
        raise FileNotFoundError(f"{path} is not a file" if path.exists() else f"{path} does not exist")
    if not path.stat().st_size:
        raise ValueError(f"{path} is empty")
    try:
        yield path.suffix.lower()
    except ValueError as error:
        raise ValueError(f"{path}: {error}") from error


def _read_labels(path: Path) -> np.ndarray:
    with _opening(path) as suffix:
        if suffix == ".npy":
            return arrays.map_npy(path)
        if suffix not in TABLES:
            raise ValueError(f"labels must be a .npy file or a table ({', '.join(TABLES)})")
        from socrates_fast.predictions.columns import read_label_table

        return read_label_table(path)


def _check_shapes(values: np.ndarray, labels: np.ndarray | None) -> None:
    if values.dtype.kind not in "iuf":
        raise ValueError(f"the outputs have dtype {values.dtype}; they must be real numbers")
    if values.ndim not in (2, 3) or values.shape[-1] < 2:
        raise ValueError(
            f"the outputs have shape {values.shape}; expected (n, columns) or (views, n, columns), with a "
            "column for each class, so two for a binary model"
        )
    if not values.size:
        raise ValueError("it has no rows")
    if labels is not None and (labels.ndim == 0 or labels.shape[1:] not in ((), (1,))):
        raise ValueError(
            f"the labels have shape {labels.shape}; expected one class for each row, not one-hot"
        )
    if labels is not None and len(labels) != values.shape[-2]:
        raise ValueError(f"it has {values.shape[-2]} rows, but there are {len(labels)} labels")


def _check(
    contents: Contents, labels: np.ndarray | None, idk: bool | None, first_row: int = 0
) -> Predictions:
    values, classes = np.asarray(contents.values), contents.classes
    _check_shapes(values, labels)
    if values.shape[-2] > MAX_ROWS:
        raise ValueError(
            f"it has {values.shape[-2]:,} rows, and the limit is {MAX_ROWS:,}; only evaluate goes past it, "
            "by reading a .npy file in chunks"
        )
    if values.dtype not in (np.float16, np.float32, np.float64):
        values = values.astype(np.float32 if values.dtype.itemsize <= 4 else np.float64)
    idk = bool(contents.idk) if idk is None else idk
    columns = values.shape[-1]
    if classes is not None:
        if len(classes) not in (columns - 1, columns):
            raise ValueError(f"it has {len(classes)} class names for {columns} columns")
        if len(classes) < columns and not idk and not contents.idk:
            raise ValueError(f"it has {len(classes)} class names for {columns} columns; is the last --idk?")
        if idk and any(map(IDK_NAME.fullmatch, classes[: columns - 1])) and contents.headers:
            raise ValueError(f"its idk column must be the last, but {classes[-1]!r} is")
        classes = [*classes, "idk"][: columns - idk]
    if labels is not None:
        flat, spellings = np.asarray(labels).reshape(-1), [] if classes is None else [classes]
        if contents.headers and classes is not None:
            # A last column named `idk` shares no prefix with the others, declared or not.
            spellings += [undecorated(classes), [*undecorated(classes[:-1]), classes[-1]]]
            # Numbered headers need not be in order (p1, p10, p2), so a number is tried as a name first.
            flat = arrays.as_text(flat.astype(np.int8) if flat.dtype == bool else flat)
        labels, names = encode_labels(flat, columns - idk, spellings, idk=idk, first_row=first_row)
        classes = names or classes
    kind = contents.kind or "logits"
    summary = Summary("the file", first_row + values.shape[-2], Reading(kind=kind, idk=idk))
    return Predictions(values, labels, kind, idk, classes, summary=summary)


def _warn_of_probabilities(values: np.ndarray) -> None:
    head = values[:100]
    if (head >= 0).all() and (abs(head.sum(1, dtype=np.float64) - 1) <= 0.01).all():
        warnings.warn(
            "the rows sum to 1 but are read as logits; if they are probabilities, pass --kind probs, "
            "and name the array 'probs' if it has a name",
            stacklevel=3,
        )


def _warn_of_idk(highest_label: int, columns: int, name: str = "") -> None:
    unused = columns - 1 - highest_label
    if columns > 2 and (unused == 1 or (unused and IDK_NAME.fullmatch(name))):
        warnings.warn(
            f"the last of the {columns} columns is never a label, so it looks like an idk output, but it is "
            "read as a class; pass --idk or --no-idk",
            stacklevel=3,
        )
