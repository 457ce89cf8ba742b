"""The file formats, by suffix. Each yields a file's columns in one or more parts, and gives none a role."""

import errno
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import numpy as np

from socrates_fast.predictions.formats import arrays, json_lines, parquet, spreadsheets
from socrates_fast.predictions.formats.columns import Columns, Request

FORMATS: dict[str, Callable[[Path, Request], Iterator[Columns]]] = {
    ".npz": arrays.read_npz,
    ".npy": arrays.read_npy,
    ".safetensors": arrays.read_safetensors,
    ".pt": arrays.read_torch,
    ".pth": arrays.read_torch,
    ".csv": spreadsheets.read_text,
    ".tsv": spreadsheets.read_text,
    ".txt": spreadsheets.read_text,
    ".xlsx": spreadsheets.read_xlsx,
    ".parquet": parquet.read_parquet,
    ".jsonl": json_lines.read_json_lines,
    ".ndjson": json_lines.read_json_lines,
    ".sql": parquet.read_query,
}


class BadFile(ValueError):
    """An error whose message already begins with the file's name."""


def read_parts(path: Path, request: Request) -> Iterator[Columns]:
    """Give the file's columns a part at a time, or as one part if the request is for the whole."""
    if path.suffix.lower() not in FORMATS:
        raise ValueError(f"its name must end in one of {', '.join(FORMATS)}")
    parts = arrays.matrices_as_tables(FORMATS[path.suffix.lower()](path, request), request)
    if not request.whole:
        return parts
    first, *rest = every = list(parts)
    joined = replace(first, load=lambda index: np.concatenate([part.load(index) for part in every]))
    return iter([replace(joined, load_start=first.load) if rest else first])


@contextmanager
def opening(path: Path) -> Iterator[None]:
    """Put a file's name in front of any complaint about it."""
    if not path.is_file():
        raise FileNotFoundError(f"{path} is not a file" if path.exists() else f"{path} does not exist")
    if not path.stat().st_size:
        raise BadFile(f"{path} is empty")
    try:
        yield
    except BadFile:
        raise
    except UnicodeDecodeError as error:
        raise BadFile(
            f"{path}: it is not UTF-8 text; save it as UTF-8, which a spreadsheet calls CSV UTF-8"
        ) from error
    except ValueError as error:
        raise BadFile(f"{path}: {error}") from error
    except (MemoryError, OSError) as error:
        if isinstance(error, OSError) and error.errno != errno.ENOMEM:
            raise
        raise MemoryError(f"there is not enough memory to read {path}") from error
