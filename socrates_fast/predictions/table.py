"""The cells of a CSV, TSV or Parquet file, through DuckDB.

No text from the file or its name enters SQL: the path is a parameter, and columns go by position.
"""

import glob
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import duckdb
import numpy as np

from socrates_fast.predictions.arrays import check_size

MAX_TEXT_BYTES = 1 << 30
_TITLE_ROWS = 50
# Every line is read as text and padded, so that none is skipped and the header can be found among them.
_DIALECT = """header=false, null_padding=true, strict_mode=false, quote='"', escape='"', comment=''"""
_SNIFF_CSV = f"SELECT Delimiter, len(Columns) FROM sniff_csv(?, all_varchar=true, {_DIALECT})"
_READ_CSV = f"""read_csv(?, delim=?, columns=?, auto_detect=false, parallel=false, hive_partitioning=false,
    {_DIALECT})"""
_READ_PARQUET = "read_parquet(?, hive_partitioning=false)"
_OFFLINE: dict[str, Any] = {
    "autoinstall_known_extensions": False,
    "autoload_known_extensions": False,
    "temp_directory": "",
}


class Table:
    """The rows below a header, without blank ones. A column is named by its position in `headers`."""

    def __init__(self, database: duckdb.DuckDBPyConnection, headers: list[str], types: list[str]) -> None:
        self._database, self.headers, self._types = database, headers, types

    def __len__(self) -> int:
        return self._database.execute("SELECT count(*) FROM cells").fetchall()[0][0]

    def text(self, column: int) -> np.ndarray:
        (cells,) = self._select([f"coalesce(trim(#{column + 1}::VARCHAR), '')"])
        return np.array(cells.tolist(), dtype=str)

    def numbers(self, columns: Sequence[int]) -> list[np.ma.MaskedArray]:
        """Each column as floats, masked where a cell is not a number."""
        return [np.ma.asarray(cells) for cells in self._select([self._number(column) for column in columns])]

    def _number(self, column: int) -> str:
        cell, stored = f"#{column + 1}", self._types[column]
        if stored == "BOOLEAN":
            return "NULL::DOUBLE"
        if stored != "VARCHAR":
            return cell if stored == "FLOAT" else f"TRY_CAST({cell} AS DOUBLE)"
        # A spreadsheet may write a decimal comma, a typographic minus or a percentage.
        plain = f"replace(translate({cell}, ',−', '.-'), '%', 'e-2')"
        return f"coalesce(TRY_CAST({cell} AS DOUBLE), TRY_CAST(replace({plain}, ' e', 'e') AS DOUBLE))"

    def _select(self, expressions: list[str]) -> list[np.ndarray]:
        listed = ", ".join(f"{expression} AS c{number}" for number, expression in enumerate(expressions))
        return list(self._database.execute(f"SELECT {listed} FROM cells").fetchnumpy().values())


@contextmanager
def open_table(path: Path, find_header: Callable[[list[list[str]]], int | None]) -> Iterator[Table]:
    """Read a table. `find_header` picks the header among a text file's first rows, or None if it has none."""
    # DuckDB would read `run[1].csv` as a pattern.
    source = [glob.escape(str(path.absolute()))]
    try:
        with duckdb.connect(config=_OFFLINE) as database:
            database.execute("SET enable_progress_bar = false")
            if path.suffix.lower() == ".parquet":
                yield _parquet(database, source)
            else:
                check_size(path.stat().st_size, MAX_TEXT_BYTES)
                yield _text(database, source, find_header)
    except duckdb.Error as error:
        if "unicode" in str(error):
            raise ValueError("it is not UTF-8 text; save it as CSV UTF-8") from error
        if "sniffing" in str(error):
            raise ValueError("it is truncated, or not a table; is a quotation mark left open?") from error
        raise ValueError(
            f"it is truncated, damaged or not a table ({str(error).splitlines()[0]!r})"
        ) from error


def _parquet(database: duckdb.DuckDBPyConnection, source: list[str]) -> Table:
    schema = database.execute(f"DESCRIBE FROM {_READ_PARQUET}", source).fetchall()
    rows = database.execute(f"SELECT count(*) FROM {_READ_PARQUET}", source).fetchall()[0][0]
    check_size(rows * len(schema) * 8)
    database.execute(f"CREATE TABLE cells AS FROM {_READ_PARQUET}", source)
    return Table(database, [column[0].strip() for column in schema], [column[1] for column in schema])


def _text(
    database: duckdb.DuckDBPyConnection,
    source: list[str],
    find_header: Callable[[list[list[str]]], int | None],
) -> Table:
    filled = "trim(concat(*COLUMNS(*)), ' ' || chr(9)) <> ''"
    separator, width = database.execute(_SNIFF_CSV, source).fetchall()[0]
    # DuckDB drops the cells past the last column. A spare one lets an overlong row be noticed.
    columns = {f"c{number}": "VARCHAR" for number in range(width + 1)}
    database.execute(f"CREATE TABLE cells AS FROM {_READ_CSV} WHERE {filled}", [*source, separator, columns])
    first = database.execute(f"FROM cells LIMIT {_TITLE_ROWS}").fetchall()
    rows = [[(cell or "").strip() for cell in row] for row in first]
    if not rows:
        raise ValueError("it is empty")
    header = find_header(rows)
    if header is not None:
        database.execute("DELETE FROM cells WHERE rowid <= ?", [header])
    return Table(
        database, [""] * len(rows[0]) if header is None else rows[header], ["VARCHAR"] * len(rows[0])
    )
