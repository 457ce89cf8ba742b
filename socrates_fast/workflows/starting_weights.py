"""What `--weights` names: an earlier run, or a file."""

from pathlib import Path
from typing import Any

from socrates_fast.runs.run import Run
from socrates_fast.training.config import Config
from socrates_fast.training.models import with_own_size
from socrates_fast.training.recipes import configure
from socrates_fast.training.weights import Weights, read_weights


def configure_new(settings: dict[str, Any]) -> Config:
    """Return a new run's settings. The model and image size default to those of its starting weights."""
    if settings.get("weights"):
        settings = _settings_of(Path(settings["weights"]).expanduser(), settings) | settings
    return with_own_size(configure(**settings))


def starting_weights(path: Path) -> Weights:
    """Read the weights of a run, or of a file."""
    if run := _run_at(path):
        return Weights(path, run.load_model().state_dict(), run.classes)
    return read_weights(path)


def _settings_of(path: Path, given: dict[str, Any]) -> dict[str, Any]:
    if run := _run_at(path):
        _, height, width = run.shape
        size = {"image_size": height} if height == width >= 4 else {}
        return {"model": run.config.model, "pretrained": run.config.pretrained, **size}
    # A file in another library's names stands in for that model's published weights.
    published = not read_weights(path).of_classifier
    if published and "model" not in given and "recipe" not in given:
        raise ValueError(f"give the --model that {path} belongs to")
    return {"pretrained": True} if published else {}


def _run_at(path: Path) -> Run | None:
    if not path.exists():
        raise ValueError(f"--weights {path} does not exist")
    if path.name == "checkpoint.safetensors" and path.with_name("config.json").exists():
        path = path.parent
    return Run.open(path) if path.is_dir() else None
