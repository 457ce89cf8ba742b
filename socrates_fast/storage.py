"""Atomic writes and versioned JSON, for everything that the package stores."""

import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any


@contextmanager
def atomic(path: str | Path) -> Iterator[Path]:
    """Yield a temporary path beside `path`, which replaces `path` only if the block succeeds."""
    path = Path(path)
    # The suffix stays last, because NumPy and matplotlib choose the format by it.
    partial = path.with_name(f".{path.stem}.{os.getpid()}.partial{path.suffix}")
    try:
        yield partial
        with partial.open("rb+") as file:
            os.fsync(file.fileno())
        partial.replace(path)
    except OSError as error:
        raise OSError(error.errno, f"cannot write {path}: {error.strerror or error}") from error
    finally:
        partial.unlink(missing_ok=True)


def write_json(path: str | Path, content: dict[str, Any]) -> None:
    """Write strict JSON atomically."""
    with atomic(path) as partial:
        partial.write_text(json.dumps(content, indent=2, allow_nan=False) + "\n", encoding="utf-8")


def check_format(content: Any, source: str | Path, kind: str, version: int) -> None:
    """Refuse `content` unless it says that it is `kind`, in a version up to `version`."""
    if not isinstance(content, dict) or content.get("format") != kind:
        raise ValueError(f"{source} is not a {kind} file")
    if content.get("version") not in range(1, version + 1):
        raise ValueError(
            f"{source} has format version {content.get('version')!r}, and this release reads up to "
            f"{version}; upgrade socrates-fast"
        )


def read_json(path: str | Path, kind: str, version: int) -> dict[str, Any]:
    """Read a JSON object whose "format" is `kind` and whose "version" is at most `version`."""
    try:
        content = json.loads(Path(path).read_bytes())
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{path} is damaged or not JSON: {error}") from error
    check_format(content, path, kind, version)
    return content
