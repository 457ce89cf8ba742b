"""A reading: the role that each column of a table, or each array of a file, is given."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, Literal

Kind = Literal["logits", "probs"]
_LISTED = 6


@dataclass(frozen=True, kw_only=True)
class Reading:
    """How to read a predictions file. Each field is the flag of that name, and None leaves it to convention.

    What was read carries its whole reading, which can be changed with `dataclasses.replace` and passed in.
    """

    labels: str | Path | None = None
    kind: Kind | None = None
    idk: bool | None = None
    label: str | None = None
    prediction: str | None = None
    confidence: str | None = None
    correct: str | None = None
    classes: Sequence[str] | None = None
    id: str | None = None
    positive: str | None = None
    class_dim: int | None = None
    ignore_index: int | None = None


@dataclass(frozen=True)
class Summary:
    """What was taken from a file. `str` gives the line that commands print, and `to_dict` their JSON."""

    file: str = ""
    rows: int = 0
    reading: Reading = Reading()
    left_out: Sequence[str] = ()

    def to_dict(self) -> dict[str, Any]:
        roles = asdict(self.reading)
        roles["labels"] = None if self.reading.labels is None else str(self.reading.labels)
        roles["classes"] = None if self.reading.classes is None else list(self.reading.classes)
        return {"file": self.file, "rows": self.rows, **roles, "left_out": list(self.left_out)}

    def __str__(self) -> str:
        return f"read {self.rows:,} rows of {self.file}: {self.reading.kind}"
