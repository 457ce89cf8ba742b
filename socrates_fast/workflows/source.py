"""What `evaluate` and `threshold` read: a predictions file, a run's split, or a run's model on new images."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch

from socrates_fast.metrics import Scores
from socrates_fast.predictions import Confidences, Predictions, Reading, Summary, read_predictions
from socrates_fast.selection import Views, Vote, score_views
from socrates_fast.selection.heldout import HeldOut

if TYPE_CHECKING:
    from socrates_fast.runs.run import Run
    from socrates_fast.training.data.splits import Split

EXACT_BYTES = 512 << 20


class ImagesSummary(Summary):
    """What was read when a run's model ran on new images."""

    def __str__(self) -> str:
        assert self.shape is not None
        classes = self.shape[1] - bool(self.reading.idk)
        labels = "labels from their folders" if Path(self.file).is_dir() else "labels from that file"
        outputs = f"the run's model gave logits of {classes:,} classes{' and idk' * bool(self.reading.idk)}"
        return f"read {self.rows:,} images of {self.file}: {labels}; {outputs}"


@dataclass(frozen=True)
class Source:
    """Where predictions come from.

    Attributes:
        path: The predictions file or the run folder.
        run: The run, or None for a file.
        split: The run's split, unless there is `data`.
        data: New images for the run's model.
    """

    path: Path
    run: "Run | None" = None
    split: str = "test"
    data: Path | None = None

    @classmethod
    def open(
        cls,
        path: str | Path,
        split: str | None,
        default_split: str,
        views: int | None,
        data: str | Path | None = None,
    ) -> "Source":
        """Open a finished run, or a file, which can take no `split`, `views` or `data`."""
        path = Path(path)
        if data is not None and split is not None:
            raise ValueError("give --split or --data, not both")
        if path.is_dir():
            # A run brings in torchvision, which a file should not wait for.
            from socrates_fast.runs.run import Run

            if not (path / "config.json").exists():
                raise ValueError(
                    f"{path} is not a run folder: it has no config.json; to read a folder of predictions, "
                    "write a .sql file that selects from it"
                )
            run = Run.open(path)
            run.require_finished()
            return cls(path, run, split or default_split, None if data is None else Path(data))
        if not path.exists():
            raise FileNotFoundError(f"{path} does not exist")
        if split is not None or data is not None:
            raise ValueError(f"{'--data' if data else '--split'} needs a run folder, and {path} is a file")
        if views is not None:
            raise ValueError(
                f"--views runs a run's model, and {path} is a file; for another model's view scores, "
                "save its logits with shape (views, n, columns) and leave --views out"
            )
        return cls(path)

    @property
    def is_npy(self) -> bool:
        """Whether this is a .npy file, the one format that can be read in chunks."""
        return self.run is None and self.path.suffix.lower() == ".npy"

    @property
    def is_large_npy(self) -> bool:
        """Whether it is read in chunks by default."""
        return self.is_npy and self.path.stat().st_size > EXACT_BYTES

    @cached_property
    def images(self) -> "Split":
        """The images that a run's predictions are of."""
        assert self.run is not None
        return self.run.split(self.split) if self.data is None else self.run.open_data(self.data)

    def read(self, reading: Reading, **options: Any) -> Predictions | Confidences:
        """Read or compute the predictions. `options` are those of `read_predictions`."""
        run = self.run
        if run is None:
            return read_predictions(self.path, reading=reading, **options)
        if self.data is None:
            held = [name for name in run.splits if run.predictions_path(name).exists()]
            if self.split not in held:
                raise ValueError(
                    f"{run.folder} has no predictions for {self.split!r}; --split may be one of {held}"
                )
            return read_predictions(run.predictions_path(self.split), reading=reading, **options)
        if reading != Reading() or options.get("keep"):
            raise ValueError("--data gives images, which have no columns for --by or an input flag to name")
        logits = run.predict(self.images).numpy()
        outputs = Reading(kind="logits", idk=run.idk)
        summary = ImagesSummary(str(self.data), len(logits), outputs, shape=logits.shape)
        labels = self.images.labels.numpy()
        return Predictions(logits, labels, "logits", run.idk, run.classes, summary=summary)

    def score_views(self, views: Views, *, idk: bool, temperature: float) -> tuple[Scores, Vote]:
        """Run the model on views of the images, on a GPU if there is one."""
        from rich.console import Console
        from rich.progress import track

        from socrates_fast.training.inference import without_tf32

        assert self.run is not None
        model = self.run.load_model().to("cuda" if torch.cuda.is_available() else "cpu")
        # About as many pixels in a batch as 256 images of 32 × 32 have.
        batch_size = max(16, min(256, 256 * 32 * 32 // (self.run.shape[1] * self.run.shape[2])))
        console = Console(stderr=True)
        batches = track(
            (images for images, _ in self.images.in_order(batch_size)),
            f"{views.count} views",
            total=-(-len(self.images) // batch_size),
            console=console,
            transient=True,
            disable=not console.is_terminal,
        )
        with without_tf32():
            return score_views(model, batches, idk=idk, views=views, temperature=temperature)


class Chunks:
    """One pass over a file's chunks. `latest` is the first until then, and its summary counts the rows."""

    def __init__(self, chunks: Iterator[Any]) -> None:
        self.latest: Predictions = next(chunks)
        self._chunks = itertools.chain([self.latest], chunks)

    def __iter__(self) -> Iterator[Predictions]:
        for chunk in self._chunks:
            self.latest = chunk
            yield chunk


def held_out(predictions: Predictions) -> HeldOut:
    """Return the outputs and any labels as selectors take them. Of views, that is the first."""
    return HeldOut(predictions.originals, predictions.known_labels, **layout_of(predictions))


def layout_of(predictions: Predictions) -> dict[str, Any]:
    """Return the arguments with which metrics and selectors read these outputs."""
    return {name: getattr(predictions, name) for name in ("idk", "kind", "class_dim", "ignore_index")}
