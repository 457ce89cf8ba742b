"""The formats, by suffix. Each yields a file's named columns in one or more parts, and gives none a role."""

import errno
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from socrates_fast.predictions import arrays, grids, typed
from socrates_fast.predictions.columns import Columns
from socrates_fast.predictions.header import Request

FORMATS: dict[str, Callable[[Path, Request], Iterator[Columns]]] = {
    ".npz": arrays.read_npz,
    ".npy": arrays.read_npy,
    ".safetensors": arrays.read_safetensors,
    ".pt": arrays.read_torch,
    ".pth": arrays.read_torch,
    ".csv": grids.read_text,
    ".tsv": grids.read_text,
    ".txt": grids.read_text,
    ".xlsx": grids.read_xlsx,
    ".parquet": typed.read_parquet,
    ".jsonl": typed.read_json_lines,
    ".ndjson": typed.read_json_lines,
}


def read_parts(path: Path, request: Request) -> Iterator[Columns]:
    if path.suffix.lower() not in FORMATS:
        raise ValueError(f"its name must end in one of {', '.join(FORMATS)}")
    return FORMATS[path.suffix.lower()](path, request)


def read_columns(path: Path, request: Request) -> Columns:
    return Columns.joined(list(read_parts(path, request)))


@contextmanager
def opening(path: Path) -> Iterator[None]:
    """Put a file's name in front of any complaint about it."""
    if not path.is_file():
        raise FileNotFoundError(f"{path} is not a file" if path.exists() else f"{path} does not exist")
    if not path.stat().st_size:
        raise ValueError(f"{path} is empty")
    try:
        yield
    except UnicodeDecodeError as error:
        raise ValueError(
            f"{path}: it is not UTF-8 text; save it as UTF-8, which a spreadsheet calls CSV UTF-8"
        ) from error
    except ValueError as error:
        raise ValueError(f"{path}: {error}") from error
    except (MemoryError, OSError) as error:
        if isinstance(error, OSError) and error.errno != errno.ENOMEM:
            raise
        raise MemoryError(f"there is not enough memory to read {path}") from error
