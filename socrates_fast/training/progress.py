"""What a run shows: a line for each epoch on stderr, a bar on a terminal, and curves in TensorBoard."""

import time
from pathlib import Path
from typing import Any, Self

import rich.progress
from rich.console import Console
from rich.status import Status

from socrates_fast.training.board import Board
from socrates_fast.training.config import Config
from socrates_fast.training.data import Data
from socrates_fast.training.world import World

_NAMED_CLASSES = 40


def _console(world: World) -> Console:
    return Console(stderr=True, markup=False, emoji=False, highlight=False, quiet=world.rank > 0)


def preparing(world: World) -> Status:
    """A spinner, on a terminal, for the seconds that a folder of images takes to decode."""
    return _console(world).status("reading the data")


class Progress:
    def __init__(
        self,
        config: Config,
        data: Data,
        folder: Path,
        steps_per_epoch: int,
        history: list[dict[str, Any]],
        backend: str,
        world: World,
    ) -> None:
        epochs_done = len(history)
        self.epochs = config.epochs
        self.board = (
            Board(folder / "tensorboard", history) if config.tensorboard and world.rank == 0 else None
        )
        self.console = _console(world)
        self.bar = rich.progress.Progress(
            console=self.console, transient=True, disable=not self.console.is_terminal
        )
        self.task = self.bar.add_task(
            "training", total=config.epochs * steps_per_epoch, completed=epochs_done * steps_per_epoch
        )
        sizes = ", ".join(f"{len(split):,} {name}" for name, split in data.splits.items())
        where = f"{world.size} × {world.device.type}" if world.size > 1 else world.device
        images = f"{len(data.classes)} classes of {data.shape[1]}×{data.shape[2]} images"
        self._say(f"{config.loss}, {config.model}, {images}: {sizes}")
        names = ", ".join(map(repr, data.classes[:_NAMED_CLASSES]))
        unnamed = len(data.classes) - _NAMED_CLASSES
        self._say(f"classes: {names}" + (f" and {unnamed:,} more" if unnamed > 0 else ""))
        self._say(f"training on {where} with the {backend} backend into {folder}")
        if epochs_done:
            self._say(f"resuming after epoch {epochs_done}")
        self.started = time.perf_counter()

    def __enter__(self) -> Self:
        if not self.bar.disable:
            self.bar.start()
        return self

    def __exit__(self, *_: object) -> None:
        if not self.bar.disable:
            self.bar.stop()
        if self.board is not None:
            self.board.close()

    def step(self) -> None:
        self.bar.advance(self.task)

    def epoch(self, line: dict[str, Any], watched: str) -> None:
        began = self.started
        self.started = time.perf_counter()
        train = line["train"]
        held_out = line[watched]
        self._say(
            f"epoch {line['epoch']:>{len(str(self.epochs))}}/{self.epochs}  "
            f"loss {train['loss']:.4f}  accuracy {train['accuracy']:7.2%}  "
            f"{watched} {held_out['accuracy']:7.2%}  ECE {held_out['ece']:.4f}  {self.started - began:.2f} s"
        )
        if self.board is not None:
            self.board.add(line)

    def kept(self, line: dict[str, Any]) -> None:
        self._say(
            f"kept epoch {line['epoch']}, with accuracy {line['tune']['accuracy']:.2%} on the tune rows"
        )

    def _say(self, text: str) -> None:
        self.console.print(text, soft_wrap=True)
