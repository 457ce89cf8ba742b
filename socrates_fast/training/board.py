"""A run's curves for TensorBoard."""

from importlib.util import find_spec
from pathlib import Path
from typing import Any


def require_tensorboard() -> None:
    if not find_spec("tensorboard"):
        raise ValueError("--tensorboard needs one more package: pip install tensorboard")


class Board:
    def __init__(self, folder: Path, history: list[dict[str, Any]]) -> None:
        """Begin with the `history` so far, and hide whatever an interrupted run wrote beyond it."""
        from torch.utils.tensorboard import SummaryWriter

        self.writer = SummaryWriter(str(folder), purge_step=1)
        for line in history:
            self.add(line)

    def add(self, line: dict[str, Any]) -> None:
        self.writer.add_scalar("lr", line["lr"], line["epoch"])
        for split in ("train", "tune", "val", "test"):
            for name, figure in (line.get(split) or {}).items():
                if figure is not None:
                    self.writer.add_scalar(f"{name}/{split}", figure, line["epoch"])
        self.writer.flush()

    def close(self) -> None:
        self.writer.close()
