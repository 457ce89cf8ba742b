"""Other libraries' classifiers, each as a body that gives features and the linear head taken off it."""

import difflib
import sys
from collections.abc import Sequence
from contextlib import redirect_stdout
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import nn

from socrates_fast.training.config import Config


class Backbone(NamedTuple):
    body: nn.Module
    head: nn.Linear
    normalization: tuple[Sequence[float], Sequence[float]]
    """The mean and deviation that its published weights expect."""


def own_size(model: str) -> int | None:
    """The side of the images that a model's published weights need, or None if any will do."""
    name, weights = _torchvision_weights(model)
    return weights.meta["min_size"][0] if name.startswith("vit_") else None


def load(config: Config, size: tuple[int, int], fetch: bool) -> Backbone:
    """With `fetch=False`, a pretrained model has the shape of its published weights, but not their values."""
    from torchvision import models

    name, weights = _torchvision_weights(config.model)
    fetch = fetch and config.pretrained
    if fetch and not config.download:
        cached = Path(torch.hub.get_dir(), "checkpoints", weights.url.rpartition("/")[2])
        if not cached.exists():
            raise _not_downloaded(name)
    options: dict[str, Any] = {}
    auxiliary = {"googlenet": ["aux1", "aux2"], "inception_v3": ["AuxLogits"]}.get(name, [])
    if auxiliary:
        options = {"transform_input": config.pretrained, "init_weights": not config.pretrained}
    if config.pretrained and (side := own_size(config.model)):
        options = {"image_size": side}
    try:
        with redirect_stdout(sys.stderr):
            net = models.get_model(name, weights=weights if fetch else None, **options)
    except (OSError, RuntimeError) as error:
        raise OSError(f"cannot download the pretrained weights of {name}: {error}") from error
    for part in auxiliary:
        net.aux_logits = False
        setattr(net, part, None)
    if name.startswith("squeezenet"):
        # Its head is a convolution before the pooling.
        net.classifier = nn.Sequential(nn.Dropout(), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(512, 1))
    path, head = [(path, part) for path, part in net.named_modules() if isinstance(part, nn.Linear)][-1]
    net.set_submodule(path, nn.Identity())
    preparation = weights.transforms()
    return Backbone(net, head, (preparation.mean, preparation.std))


def _torchvision_weights(model: str) -> tuple[str, Any]:
    """torchvision's name for a model, and the description of its default weights."""
    from torchvision import models

    names = models.list_models(models)
    name = model.removeprefix("torchvision:").lower().replace("-", "_")
    if name not in names:
        raise _unknown(name, ["small-cnn", *names])
    return name, models.get_model_weights(name).DEFAULT


def _unknown(name: str, names: list[str]) -> ValueError:
    close = difflib.get_close_matches(name, names)
    hint = f"did you mean {' or '.join(close)}?" if close else "try small-cnn, vgg16 or resnet34"
    return ValueError(f"there is no model called {name!r}; {hint}")


def _not_downloaded(name: str) -> OSError:
    return OSError(f"the pretrained weights of {name} are not on this machine; drop --no-download")
