"""The formats whose cells have types, and may be lists: Parquet and JSON Lines."""

import glob
import json
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np

from socrates_fast.predictions import cells, limits
from socrates_fast.predictions.columns import HEAD_ROWS, Columns
from socrates_fast.predictions.header import Request

_OFFLINE: dict[str, Any] = {
    "autoinstall_known_extensions": False,
    "autoload_known_extensions": False,
    "temp_directory": "",
}


def read_parquet(path: Path, request: Request) -> Iterator[Columns]:
    """No text from the file or its name enters SQL: the path is a parameter, and columns go by position."""
    import duckdb

    # DuckDB would read `run[1].parquet` as a pattern.
    source = [glob.escape(str(path.absolute()))]
    try:
        with duckdb.connect(config=_OFFLINE) as database:
            database.execute("SET enable_progress_bar = false")
            # A query would rename `a` beside `A`.
            schema = database.execute("SELECT name, num_children FROM parquet_schema(?)", source).fetchall()
            names = _top_level(schema[1:])
            limits.check_length(len(names), limits.MAX_PARQUET_COLUMNS, "columns")
            ((rows,),) = database.execute("SELECT num_rows FROM parquet_file_metadata(?)", source).fetchall()
            if not rows:
                raise ValueError("it has no rows")
            values = rows * len(names)
            if len(schema) > len(names) + 1:
                ((values,),) = database.execute(
                    "SELECT sum(num_values) FROM parquet_metadata(?)", source
                ).fetchall()
            if request.whole:
                limits.check_length(rows)
                limits.check_size(8 * values)
            result = database.execute("FROM read_parquet(?, hive_partitioning=false)", source)
            if request.whole:
                yield Columns(
                    names, [_unmasked(column) for column in result.fetchnumpy().values()].__getitem__
                )
                return
            size = max(HEAD_ROWS, limits.PART_CELLS * rows // values)
            for first_row in range(0, rows, size):
                columns = [cells.as_objects(column) for column in zip(*result.fetchmany(size), strict=True)]
                yield Columns(names, columns.__getitem__, first_row=first_row)
    except duckdb.OutOfMemoryException as error:
        raise MemoryError from error
    except duckdb.Error as error:
        cause = str(error).splitlines()[0]
        raise ValueError(f"it is truncated, damaged or not a Parquet file ({cause!r})") from error


def _top_level(schema: list[tuple[str, int | None]]) -> list[str]:
    """The columns' names, from a schema that lists each one's nested fields after it."""
    names = []
    nested = 0
    for name, children in schema:
        if nested:
            nested -= 1
        else:
            names.append(name.strip())
        nested += children or 0
    return names


def _unmasked(column: np.ndarray) -> np.ndarray:
    """A null becomes NaN among floats, and None elsewhere."""
    if column.dtype.kind == "f":
        return np.ma.filled(column, np.nan)
    if column.dtype.kind == "M":
        return column.astype(str)
    return cells.as_objects(column.tolist()) if np.ma.is_masked(column) else np.asarray(column)


def read_json_lines(path: Path, request: Request) -> Iterator[Columns]:
    """The keys of the first rows are the columns. One that holds an object gives a column for each key."""
    if request.whole:
        limits.check_size(path.stat().st_size, limits.MAX_TEXT_BYTES)
    with path.open(encoding="utf-8-sig") as file:
        records = (_record(line, number) for number, line in enumerate(file, 1) if line.strip())
        part = list(islice(records, HEAD_ROWS))
        names = list(dict.fromkeys(name for record in part for name in record))
        if not names:
            raise ValueError("it is empty")
        size = max(
            HEAD_ROWS,
            limits.PART_CELLS // sum(len(cells.items(cell)) + 1 for cell in part[0].values() or [0]),
        )
        first_row = 0
        while part:
            columns = [_compact([record.get(name) for record in part]) for name in names]
            yield Columns(names, columns.__getitem__, first_row=first_row)
            first_row += len(part)
            part = list(islice(records, size))


def _compact(column: list[Any]) -> np.ndarray:
    """Lists of floats become arrays, which are smaller, and which the garbage collector need not visit."""
    if isinstance(column[0], list):
        # The type comes first: as an array of text, every entry would be as long as the longest.
        with suppress(ValueError, TypeError, OverflowError):
            if column[0] and isinstance(column[0][0], float):
                return cells.as_objects(np.array(column, np.float64))
    return cells.as_objects(column)


def _record(line: str, number: int) -> dict[str, Any]:
    try:
        record = json.loads(line)
    except (ValueError, RecursionError) as error:
        cause = getattr(error, "msg", error)
        raise ValueError(
            f"line {number} is not JSON ({cause}); each line must be one whole object"
        ) from error
    if not isinstance(record, dict):
        raise ValueError(f'line {number} is not an object such as {{"label": 0, "logits": [1.5, -2]}}')
    for name in [name for name, value in record.items() if isinstance(value, dict)]:
        record |= {f"{name}.{key}": value for key, value in record.pop(name).items()}
    return record
