"""Other libraries' classifiers, each as a body that gives features and the linear head taken off it."""

import difflib
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, redirect_stdout
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from socrates_fast.training.config import Config

_TIMM = "timm:"


class Backbone(NamedTuple):
    """A library's classifier, with its head taken off.

    Attributes:
        body: Images to features.
        head: The linear layer that was taken off.
        normalization: The mean and deviation that the published weights expect.
        head_path: The library's name for the head.
        removed: The library's names for the tensors that the body no longer has.
    """

    body: nn.Module
    head: nn.Linear
    normalization: tuple[Sequence[float], Sequence[float]]
    head_path: str
    removed: set[str]

    def renamed(self, state: dict[str, Tensor]) -> dict[str, Tensor]:
        """Return the library's `state` dict under the names that a `Classifier` uses."""
        body = {f"body.{name}": tensor for name, tensor in state.items() if name not in self.removed}
        paths = {f"head.{part}": f"{self.head_path}.{part}" for part in ("weight", "bias")}
        return body | {name: state[path] for name, path in paths.items() if path in state}


def own_size(model: str) -> int | None:
    """Return the image side that a model's published weights need, or None if any will do."""
    if model.startswith(_TIMM):
        return _timm_weights(model)[1].input_size[-1]
    name, weights = _torchvision_weights(model)
    return weights.meta["min_size"][0] if name.startswith("vit_") else None


def load(config: Config, size: tuple[int, int], *, fetch: bool) -> Backbone:
    """Build the backbone that `config` names. Its published weights are loaded only with `fetch`."""
    if config.model.startswith(_TIMM):
        return _from_timm(config, size, fetch)
    return _from_torchvision(config, fetch)


def _from_torchvision(config: Config, fetch: bool) -> Backbone:
    from torchvision import models

    name, weights = _torchvision_weights(config.model)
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
    with _downloading(name):
        net = models.get_model(name, weights=weights if fetch else None, **options)
    whole = set(net.state_dict())
    for part in auxiliary:
        net.aux_logits = False
        setattr(net, part, None)
    if name.startswith("squeezenet"):
        # Its head is a convolution before the pooling.
        net.classifier = nn.Sequential(nn.Dropout(), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(512, 1))
    path, head = [(path, part) for path, part in net.named_modules() if isinstance(part, nn.Linear)][-1]
    net.set_submodule(path, nn.Identity())
    preparation = weights.transforms()
    return Backbone(net, head, (preparation.mean, preparation.std), path, whole - set(net.state_dict()))


def _torchvision_weights(model: str) -> tuple[str, Any]:
    """torchvision's name for a model, and the description of its default weights."""
    from torchvision import models

    names = models.list_models(models)
    name = model.removeprefix("torchvision:").lower().replace("-", "_")
    if name not in names:
        raise _unknown(name, ["small-cnn", *names])
    return name, models.get_model_weights(name).DEFAULT


def _from_timm(config: Config, size: tuple[int, int], fetch: bool) -> Backbone:
    name, weights = _timm_weights(config.model)
    import timm

    if fetch and not weights.has_weights:
        raise ValueError(f"timm has no pretrained weights for {name}; drop --pretrained, or give --weights")
    options: dict[str, Any] = {"img_size": size} if weights.fixed_input_size else {}
    if fetch and not config.download:
        from huggingface_hub import try_to_load_from_cache

        file = weights.hf_hub_filename or "model.safetensors"
        cached = try_to_load_from_cache(weights.hf_hub_id, file) if weights.hf_hub_id else None
        if not isinstance(cached, str):
            raise _not_downloaded(name)
        options["pretrained_cfg_overlay"] = {"file": cached, "custom_load": False}
    try:
        with _downloading(name):
            net: Any = timm.create_model(name, pretrained=fetch, **options)
    except AssertionError as error:
        raise ValueError(
            f"{name} cannot take {size[0]}×{size[1]} images; try another --image-size"
        ) from error
    whole = set(net.state_dict())
    head = net.get_classifier()
    path = next((path for path, part in net.named_modules() if part is head), "")
    net.reset_classifier(0)
    if not isinstance(head, nn.Linear):
        head = nn.Linear(net.head_hidden_size, 1)
    return Backbone(net, head, (weights.mean, weights.std), path, whole - set(net.state_dict()))


def _timm_weights(model: str) -> tuple[str, Any]:
    """timm's name for a model, and the description of its weights, from the registry that timm ships."""
    try:
        import timm
    except ImportError:
        raise ValueError(f"--model {model} needs one more package: pip install timm") from None
    name = model.removeprefix(_TIMM).removeprefix("timm/")
    if not timm.is_model(name):
        raise _unknown(model, [_TIMM + known for known in timm.list_models()])
    try:
        return name, timm.get_pretrained_cfg(name) or timm.models.PretrainedCfg()
    except RuntimeError:
        tagged = timm.list_pretrained(name.partition(".")[0] + ".*")
        raise _unknown(model, [_TIMM + known for known in tagged]) from None


@contextmanager
def _downloading(name: str) -> Iterator[None]:
    """Keep a download's progress off stdout, and name the model if it fails."""
    try:
        with redirect_stdout(sys.stderr):
            yield
    except (OSError, RuntimeError) as error:
        raise OSError(f"cannot download the pretrained weights of {name}: {error}") from error


def _unknown(name: str, names: list[str]) -> ValueError:
    close = difflib.get_close_matches(name, names)
    hint = f"did you mean {' or '.join(close)}?" if close else "try small-cnn, vgg16 or resnet34"
    return ValueError(f"there is no model called {name!r}; {hint}")


def _not_downloaded(name: str) -> OSError:
    return OSError(f"the pretrained weights of {name} are not on this machine; drop --no-download")
