"""A trained run as one module that answers or abstains, for `predict` and `export`."""

import json
import logging
import math
import warnings
from collections.abc import Iterator, Sequence
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from socrates_fast.runs.run import Run
from socrates_fast.selection import VIEW_SCORES, SelectionScore, Selector, Views, vote
from socrates_fast.storage import atomic
from socrates_fast.training.data.images import find_images, read_images, warn_of_strays

OUTPUTS = ["label", "confidence", "accept"]


class Abstainer(nn.Module):
    """Float images in [0, 1] to (label, confidence, accept): normalisation, any views, model and selector."""

    def __init__(self, run: Run, selector_path: Path | None = None, views: int | None = None) -> None:
        super().__init__()
        run.require_finished()
        self.run, self.model = run, run.load_model()
        self.selector = _selector(run, selector_path, views)
        self.votes = self.selector.score in VIEW_SCORES
        if self.votes and views and self.selector.views not in (None, views):
            raise ValueError(
                f"the threshold holds for {self.selector.views} views, not {views}; drop --views"
            )
        self.views = (
            self.selector.make_views(views) if self.votes else Views(views or 1, flip=run.config.flip)
        )
        self.eval()

    def view_logits(self, images: Tensor) -> Tensor:
        """(views, n, columns). One call of the model, so that an exported graph holds it once."""
        return self.model(torch.cat(list(self.views(images)))).unflatten(0, (self.views.count, -1))

    def forward(self, images: Tensor) -> tuple[Tensor, ...]:
        # A plain tuple: a named one could not be loaded without this package.
        return tuple(self.selector(self.view_logits(images) if self.votes else self.model(images)))


def _selector(run: Run, path: Path | None, views: int | None) -> Selector:
    if path is None and not run.selector_path.exists():
        warnings.warn(
            f"{run.folder} has no threshold, so every image is accepted; "
            f"fit one with socrates-fast threshold {run.folder} --risk R",
            stacklevel=2,
        )
        score: SelectionScore = "min_confidence" if views else "confidence"
        return Selector(-math.inf, idk=run.idk, score=score, flip=run.config.flip)
    path = path or run.selector_path
    selector = Selector.load(path)
    fits = selector.columns in (None, len(run.classes) + run.idk) and selector.classes in (None, run.classes)
    if not fits or selector.idk != run.idk or selector.kind != "logits":
        raise ValueError(
            f"{path} was not fitted on the logits of {run.folder}: its classes, idk or kind differ"
        )
    if views and selector.score not in VIEW_SCORES:
        warnings.warn(
            f"the threshold is on {selector.score}, so the views inform but do not decide", stacklevel=2
        )
    return selector


def image_files(paths: Sequence[Path]) -> list[Path]:
    """The files given, with each folder replaced by the images under it."""
    files = []
    for path in paths:
        found, others = find_images(path) if path.is_dir() else ([path], [])
        if not found:
            raise ValueError(f"there are no images under {path}")
        warn_of_strays(others, path)
        files += found
    return files


@torch.no_grad()
def predict_files(abstainer: Abstainer, files: Sequence[Path]) -> Iterator[dict[str, Any]]:
    """A record for each file. With views, it also has what they voted."""
    run, selector, views = abstainer.run, abstainer.selector, abstainer.views.count
    size = max(1, 2**18 // (views * math.prod(run.shape[1:])))
    for start in range(0, len(files), size):
        batch = files[start : start + size]
        logits = abstainer.view_logits(
            read_images(batch, run.shape[1:], run.shape[0]).permute(0, 3, 1, 2) / 255
        )
        label, confidence, accept = selector(logits if abstainer.votes else logits[0])
        columns = {
            "image": list(map(str, batch)),
            "class": [run.classes[number] for number in label.tolist()],
            "confidence": confidence.tolist(),
            "decision": ["accept" if accepted else "abstain" for accepted in accept.tolist()],
        }
        if views > 1:
            voted = vote(logits, idk=run.idk, temperature=selector.temperature)
            columns["majority"] = [run.classes[number] for number in voted.label.tolist()]
            columns |= {
                name: getattr(voted, name).tolist() for name in ("votes", "min_confidence", "min_gap")
            }
        yield from (dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True))


def export_model(abstainer: Abstainer, path: Path, *, onnx: bool) -> dict[str, Any]:
    """Write one file that runs without this package, at any batch size. Gives its stored description."""
    if onnx and not (find_spec("onnx") and find_spec("onnxscript")):
        raise ValueError('ONNX export needs more packages: pip install "socrates-fast[onnx]"')
    description = {
        "input": ["batch", *abstainer.run.shape],
        "outputs": OUTPUTS,
        "classes": abstainer.run.classes,
        "selector": abstainer.selector.to_dict(),
    }
    example = (torch.zeros(2, *abstainer.run.shape),)
    batch = ({0: torch.export.Dim("batch")},)
    program = torch.export.export(abstainer.requires_grad_(False), example, dynamic_shapes=batch)
    path.parent.mkdir(parents=True, exist_ok=True)
    with atomic(path) as partial:
        if onnx:
            logging.getLogger("torch.onnx").setLevel(logging.ERROR)
            with warnings.catch_warnings(action="ignore", category=FutureWarning):
                converted = torch.onnx.export(
                    program, input_names=["images"], output_names=OUTPUTS, dynamic_shapes=batch, verbose=False
                )
            assert converted is not None
            converted.model.metadata_props["socrates-fast"] = json.dumps(description)
            converted.save(partial, external_data=False)
        else:
            with partial.open("wb") as file:
                torch.export.save(program, file, extra_files={"socrates-fast": json.dumps(description)})
    return description
