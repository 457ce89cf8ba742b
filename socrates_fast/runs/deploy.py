"""A trained run as one module that answers or abstains, for `predict` and `export`."""

import math
import warnings
from pathlib import Path

import torch
from torch import Tensor, nn

from socrates_fast.runs.run import Run
from socrates_fast.selection import (
    VIEW_SCORES,
    BaseSelector,
    SelectionScore,
    Selector,
    SetSelector,
    Views,
    load_selector,
)


class Abstainer(nn.Module):
    """A run as one module that answers or abstains: normalisation, any views, the model and the selector.

    Args:
        run: A finished run.
        selector_path: A selector's file: the run's own by default. With neither, every image is accepted,
            with a warning.
        views: Vote over this many views of each image. A selector on a view score brings its own number.

    Raises:
        ValueError: If the run is unfinished, or the selector is another model's or for other views.
    """

    def __init__(self, run: Run, selector_path: Path | None = None, views: int | None = None) -> None:
        super().__init__()
        run.require_finished()
        self.run = run
        self.model = run.load_model()
        self.selector = _selector(run, selector_path, views)
        self.votes = self.selector.score in VIEW_SCORES
        if self.votes and views and self.selector.views not in (None, views):
            raise ValueError(
                f"the threshold holds for {self.selector.views} views, not {views}; drop --views"
            )
        self.views = Views(views or 1, flip=run.config.flip)
        if self.votes and isinstance(self.selector, Selector):
            self.views = self.selector.make_views(views)
        self.eval()

    def view_logits(self, images: Tensor) -> Tensor:
        """Return the logits of each view, of shape (views, n, columns).

        Args:
            images: Floats in [0, 1], of shape (n, channels, height, width).
        """
        # One call of the model, so that an exported graph holds it once.
        return self.model(torch.cat(list(self.views(images)))).unflatten(0, (self.views.count, -1))

    def forward(self, images: Tensor) -> tuple[Tensor, ...]:
        """Decide on a batch of images.

        Args:
            images: Floats in [0, 1], of shape (n, channels, height, width).

        Returns:
            `label`, `confidence` and `accept`, each of shape (n,). A `SetSelector` adds `sets`, booleans of
            shape (n, classes).
        """
        return self.decide(self.view_logits(images) if self.votes else self.model(images))

    def decide(self, logits: Tensor) -> tuple[Tensor, ...]:
        """Return what `forward` does, from the model's outputs.

        Args:
            logits: Of shape (n, columns), or for a selector on a view score, (views, n, columns).
        """
        sets = [self.selector.sets(logits)] if isinstance(self.selector, SetSelector) else []
        # A plain tuple: a named one could not be loaded without this package.
        return (*self.selector(logits), *sets)


def _selector(run: Run, path: Path | None, views: int | None) -> BaseSelector:
    if path is None and not run.selector_path.exists():
        warnings.warn(
            f"{run.folder} has no threshold, so every image is accepted; "
            f"fit one with socrates-fast threshold {run.folder} --risk R",
            stacklevel=2,
        )
        score: SelectionScore = "min_confidence" if views else "confidence"
        return Selector(-math.inf, idk=run.idk, score=score, flip=run.config.flip)
    path = path or run.selector_path
    selector = load_selector(path)
    run.check_selector(selector, path)
    if views and selector.score not in VIEW_SCORES:
        warnings.warn(
            f"the threshold is on {selector.score}, so the views inform but do not decide", stacklevel=2
        )
    return selector
