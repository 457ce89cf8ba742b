"""A run folder: its settings, history, checkpoint and predictions."""

import itertools
import json
import math
import platform
from collections.abc import Iterator
from dataclasses import asdict, dataclass, fields, replace
from importlib import metadata
from pathlib import Path
from typing import Any, Self

import torch
from torch import Tensor

from socrates_fast import __version__
from socrates_fast.metrics.report import FORMAT as REPORT_FORMAT
from socrates_fast.runs.checkpoint import Checkpoint, load_checkpoint
from socrates_fast.storage import Format, atomic, write_json
from socrates_fast.training.config import MAX_SIDE, Config
from socrates_fast.training.data import Data, load_data
from socrates_fast.training.models import Classifier, build_model

FORMAT = Format("socrates-fast run")
_PARTIAL = ".*.partial.*"


@dataclass(frozen=True)
class Run:
    folder: Path
    config: Config
    classes: list[str]
    shape: tuple[int, int, int]
    """Channels, height and width of the model's input."""
    splits: dict[str, dict[str, int]]
    """The `rows` and `checksum` of each split."""

    @classmethod
    def of(cls, folder: Path, config: Config, data: Data) -> Self:
        splits = {name: {"rows": len(s), "checksum": s.checksum()} for name, s in data.splits.items()}
        return cls(folder, config, data.classes, data.shape, splits)

    @classmethod
    def open(cls, folder: str | Path) -> Self:
        path = Path(folder) / "config.json"
        if not path.is_file():
            raise ValueError(f"{folder} is not a run folder: it has no config.json")
        stored = FORMAT.read_json(path)
        try:
            settings = {setting.name: stored[setting.name] for setting in fields(Config)}
            settings |= {"backend": stored["backend_requested"], "extra_test": tuple(stored["extra_test"])}
            classes, (channels, height, width) = stored["classes"], stored["shape"]
            splits = {
                name: {key: int(s[key]) for key in ("rows", "checksum")}
                for name, s in stored["splits"].items()
            }
            if not isinstance(classes, list) or len(classes) < 2 or not all(type(c) is str for c in classes):
                raise ValueError("classes must be a list of names")
            sides_fit = all(type(n) is int and 0 < n <= MAX_SIDE for n in stored["shape"])
            if not sides_fit or channels not in (1, 3):
                raise ValueError(f"no image has the shape {stored['shape']}")
            if not {"train", "test"} <= splits.keys():
                raise ValueError("splits must include train and test")
            return cls(Path(folder), Config(**settings), classes, (channels, height, width), splits)
        except (KeyError, TypeError, ValueError, AttributeError) as error:
            cause = f"it has no {error}" if isinstance(error, KeyError) else error
            raise ValueError(f"{path} is damaged: {cause}") from error

    def save(self, backend: str, device: torch.device, processes: int) -> None:
        """Write config.json, with what the settings came to on this machine."""
        versions = {
            "socrates_fast": __version__,
            "python": platform.python_version(),
            "torch": torch.__version__,
        }
        versions |= {name: metadata.version(name) for name in ("numpy", "torchvision")}
        content = {
            **FORMAT.stamp,
            **asdict(self.config),
            "backend": backend,
            "backend_requested": self.config.backend,
            "ran_on": torch.cuda.get_device_name(device) if device.type == "cuda" else device.type,
            "processes": processes,
            "idk": self.idk,
            "classes": self.classes,
            "shape": self.shape,
            "splits": self.splits,
            "versions": versions,
        }
        write_json(self.folder / "config.json", content)
        for leftover in self.folder.glob(_PARTIAL):
            leftover.unlink()

    @property
    def idk(self) -> bool:
        return self.config.idk

    @property
    def checkpoint_path(self) -> Path:
        return self.folder / "checkpoint.safetensors"

    @property
    def report_path(self) -> Path:
        """Written last, so it marks a finished run."""
        return self.folder / "report.json"

    @property
    def selector_path(self) -> Path:
        return self.folder / "selector.json"

    def predictions_path(self, split: str) -> Path:
        return self.folder / f"{split}.npz"

    def require_finished(self) -> None:
        if not self.report_path.exists():
            raise ValueError(
                f"{self.folder} is unfinished; run socrates-fast train --resume --out {self.folder}"
            )

    def report(self) -> dict[str, Any]:
        """The figures on the test set, as `Report.to_dict` gives them."""
        self.require_finished()
        return REPORT_FORMAT.read_json(self.report_path)

    def history(self) -> list[dict[str, Any]]:
        path = self.folder / "history.jsonl"
        try:
            lines = [json.loads(line) for line in path.read_bytes().splitlines() if line.strip()]
        except (ValueError, RecursionError) as error:
            raise ValueError(f"{path} is damaged: {error}") from error
        _check_history(lines, path)
        if self.report_path.exists() and len(lines) != self.config.epochs:
            raise ValueError(f"{path} is damaged: it has {len(lines)} of {self.config.epochs} epochs")
        return lines

    def write_history(self, history: list[dict[str, Any]]) -> None:
        with atomic(self.folder / "history.jsonl") as partial:
            partial.write_text("".join(json.dumps(line, allow_nan=False) + "\n" for line in history))

    def identity(self) -> dict[str, Any]:
        """What ties a checkpoint to this run."""
        return self.config.fixed() | {"training set": self.splits["train"], "shape": list(self.shape)}

    def checkpoint(self) -> Checkpoint:
        if not self.checkpoint_path.is_file():
            raise ValueError(f"{self.folder} has no {self.checkpoint_path.name}")
        checkpoint = load_checkpoint(self.checkpoint_path)
        owner, history = checkpoint.record.get("run"), checkpoint.record.get("history")
        if not isinstance(owner, dict) or not isinstance(history, list):
            raise ValueError(f"{self.checkpoint_path} is damaged: it has no settings or no history")
        for name, value in self.identity().items():
            if owner.get(name) != value:
                raise ValueError(f"{self.checkpoint_path} belongs to a run with another {name}")
        _check_history(history, self.checkpoint_path)
        return checkpoint

    def load_model(self) -> Classifier:
        """The trained model, on the CPU in eval mode. It takes float images in [0, 1]."""
        checkpoint = self.checkpoint()
        with torch.random.fork_rng(devices=[]):
            model = build_model(self.config, self.shape, len(self.classes), fetch=False)
        model.load_state_dict(checkpoint.part("method.model.", model.state_dict()))
        return model.eval()

    def batches(self, split: str, batch_size: int) -> Iterator[tuple[Tensor, Tensor]]:
        """Float images in [0, 1] and their labels, in the order of that split's predictions."""
        if split not in self.splits:
            raise ValueError(f"{self.folder} has no {split} split, only {', '.join(self.splits)}")
        extra = self.config.extra_test if split.startswith("test-") else ()
        found = load_data(replace(self.config, download=False, extra_test=extra)).splits.get(split)
        if found is None or found.checksum() != self.splits[split]["checksum"]:
            raise ValueError(
                f"the {split} images of {self.config.data} have changed since {self.folder} was trained"
            )
        return found.in_order(batch_size)


def _check_history(lines: list[Any], path: Path) -> None:
    for epoch, line in enumerate(lines, 1):
        numbered = isinstance(line, dict) and line.get("epoch") == epoch
        if not (numbered and _are_figures(line.get("train")) and _are_figures(held_out(line))):
            raise ValueError(f"{path} is damaged: line {epoch} is not the record of epoch {epoch}")


def _are_figures(part: Any) -> bool:
    names = ("loss", "accuracy", "ece", "mce")
    figures: list[Any] = [part.get(name) for name in names] if isinstance(part, dict) else [None]
    return all(type(figure) in (int, float) and math.isfinite(figure) for figure in figures)


def held_out(line: dict[str, Any]) -> Any:
    """An epoch's figures on the validation set, or on the test set if the run has none."""
    return line.get("val") or line.get("test")


def check_unused(folder: Path) -> None:
    """Refuse a folder that holds anything but the remains of an interrupted write."""
    if (folder / "config.json").exists():
        raise ValueError(
            f"{folder} already holds a run; add --resume to go on with it, or choose another --out"
        )
    if folder.is_file():
        raise ValueError(f"{folder} is a file; --out needs a folder")
    if folder.exists() and any(not path.match(_PARTIAL) for path in folder.iterdir()):
        raise ValueError(f"{folder} is not empty; choose another --out")


def fresh_folder(config: Config) -> Path:
    """Make a folder under runs/ that no other run has, even one that starts at the same moment."""
    for number in itertools.count(1):
        folder = Path("runs") / f"{Path(config.data).stem}-{config.loss}-{number}"
        folder.parent.mkdir(exist_ok=True)
        try:
            folder.mkdir()
        except FileExistsError:
            continue
        break
    return folder
