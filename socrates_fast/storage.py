"""Atomic writes and versioned formats, for everything that the package stores."""

import json
import os
import secrets
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

Content = dict[str, Any]
PARTIAL = ".*.partial.*"
"""The glob pattern of the temporary files that `atomic` leaves behind if the process is killed."""


@contextmanager
def atomic(path: str | Path) -> Iterator[Path]:
    """Yield a temporary path beside `path`, which replaces `path` only if the block succeeds."""
    path = Path(path)
    if path.is_dir():
        raise IsADirectoryError(f"cannot write {path}: it is a folder; give the name of a file")
    # Each writer has a name of its own. The suffix stays last: NumPy and matplotlib choose the format by it.
    partial = path.with_name(f".{path.stem}.{secrets.token_hex(4)}.partial{path.suffix}")
    try:
        yield partial
        with partial.open("rb+") as file:
            os.fsync(file.fileno())
        partial.replace(path)
    except OSError as error:
        raise OSError(error.errno, f"cannot write {path}: {error.strerror or error}") from error
    finally:
        partial.unlink(missing_ok=True)


def read_json(path: str | Path) -> Any:
    """Read JSON, with an error that names the file."""
    try:
        return json.loads(Path(path).read_bytes())
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{path} is damaged or not JSON: {error}") from error


def write_json(path: str | Path, content: Content) -> None:
    """Write strict JSON atomically."""
    with atomic(path) as partial:
        partial.write_text(json.dumps(content, indent=2, allow_nan=False) + "\n", encoding="utf-8")


@dataclass(frozen=True)
class Format:
    """A kind of stored file, and the one way from any of its versions to today's.

    The first of `upgrades` takes the content of version 1 to that of version 2, and so on. So to raise the
    version, append a step.

    >>> sizes = Format("sizes", (lambda old: old | {"unit": "cm"},))
    >>> sizes.upgrade({"format": "sizes", "version": 1, "width": 3}, "old.json")
    {'format': 'sizes', 'version': 2, 'width': 3, 'unit': 'cm'}
    """

    name: str
    upgrades: tuple[Callable[[Content], Content], ...] = ()

    @property
    def version(self) -> int:
        """The version that is written today."""
        return len(self.upgrades) + 1

    @property
    def stamp(self) -> Content:
        """The keys that every file of this format is written with."""
        return {"format": self.name, "version": self.version}

    def upgrade(self, content: Any, source: str | Path) -> Content:
        """Return `content`, read from `source`, in today's version. Refuse another format or a later one."""
        if not isinstance(content, dict) or content.get("format") != self.name:
            raise ValueError(f"{source} is not a {self.name} file")
        version = content.get("version")
        if type(version) is not int or not 1 <= version <= self.version:
            raise ValueError(
                f"{source} has format version {version!r}, and this release reads up to {self.version}; "
                "upgrade socrates-fast"
            )
        try:
            for step in self.upgrades[version - 1 :]:
                content = step(content)
        except (KeyError, TypeError, AttributeError) as error:
            cause = f"it has no {error}" if isinstance(error, KeyError) else error
            raise ValueError(f"{source} is damaged: {cause}") from error
        return content | self.stamp

    def read_json(self, path: str | Path) -> Content:
        """Return the content of a JSON file of this format, in today's version."""
        return self.upgrade(read_json(path), path)
