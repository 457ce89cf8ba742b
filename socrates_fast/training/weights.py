"""Starting from weights that are on this machine."""

import pickle
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import safetensors.torch
import torch
from torch import Tensor, nn

_UNREADABLE = (safetensors.SafetensorError, pickle.UnpicklingError, RuntimeError, EOFError, LookupError)


class Weights(NamedTuple):
    """The `tensors` read from `path`, and the `classes` of the head's rows where those are known."""

    path: Path
    tensors: dict[str, Tensor]
    classes: Sequence[str] | None = None

    @property
    def of_classifier(self) -> bool:
        """Whether the tensors are named as in `Classifier`, and not as in torchvision or timm."""
        return {"mean", "std", "head.weight"} <= self.tensors.keys()


def read_weights(path: Path) -> Weights:
    """Read a state dict from safetensors or `torch.save`. Only tensors and containers are unpickled."""
    state: Any
    try:
        if path.suffix.lower() == ".safetensors":
            state = safetensors.torch.load_file(path)
        else:
            state = torch.load(path, map_location="cpu", weights_only=True)
    except _UNREADABLE as error:
        raise ValueError(
            f"{path} is damaged, or holds more than tensors; save the model's state_dict() alone"
        ) from error
    for key in ("state_dict", "model_state_dict", "model"):
        if isinstance(state, dict) and isinstance(state.get(key), dict):
            state = state[key]
    if not isinstance(state, dict) or not all(isinstance(value, Tensor) for value in state.values()):
        raise ValueError(f"{path} is not a state dict: it must map names to tensors")
    # DistributedDataParallel and torch.compile put these before every name.
    names = (str(name).removeprefix("module.").removeprefix("_orig_mod.") for name in state)
    return Weights(path, dict(zip(names, state.values(), strict=True)))


def load_weights(model: nn.Module, start: Weights, classes: Sequence[str]) -> None:
    """Load `start` into a `Classifier`. The whole body must fit; the head is taken if the classes agree."""
    own = model.state_dict()
    found = {name: tensor for name, tensor in start.tensors.items() if not name.startswith("head.")}
    found = _for_channels(found, len(own["mean"]))
    needed = {name for name in own if name.startswith("body.") and not name.endswith("num_batches_tracked")}
    for name in sorted(needed | found.keys()):
        shapes = [tuple(side[name].shape) if name in side else "missing" for side in (found, own)]
        if shapes[0] != shapes[1]:
            raise ValueError(
                f"{start.path} does not fit this --model: {name.removeprefix('body.')} is {shapes[0]} there, "
                f"and {shapes[1]} here"
            )
    model.load_state_dict(own | found | _head_tensors(start, classes, own["head.weight"]))


def _for_channels(tensors: dict[str, Tensor], channels: int) -> dict[str, Tensor]:
    """Take one of this package's own networks from grey to colour, or back. Grey images keep their logits."""
    if "body.0.weight" not in tensors or len(tensors.get("mean", range(channels))) == channels:
        return tensors
    first = tensors["body.0.weight"].sum(1, keepdim=True).expand(-1, channels, -1, -1) / channels
    statistics = {name: tensors[name].mean().expand(channels, 1, 1) for name in ("mean", "std")}
    return tensors | statistics | {"body.0.weight": first}


def _head_tensors(start: Weights, classes: Sequence[str], new: Tensor) -> dict[str, Tensor]:
    """The stored head with its rows in the order of `classes`, or nothing if it is for other classes."""
    weight = start.tensors.get("head.weight")
    if weight is None or weight.shape[1:] != new.shape[1:]:
        return {}
    if start.classes is not None and set(start.classes) == set(classes):
        row_of = {name: row for row, name in enumerate(start.classes)}
        rows = [row_of[name] for name in classes]
    elif start.classes is None and len(weight) in (len(classes), len(new) if start.of_classifier else None):
        rows = list(range(len(classes)))
    else:
        return {}
    head = {}
    for name in ("head.weight", "head.bias"):
        old = start.tensors.get(name, weight.new_zeros(len(weight)))
        # A new idk output starts as in `add_idk_output`.
        idk = old[len(classes) :] if len(old) > len(classes) else old.mean(0, keepdim=True)
        head[name] = torch.cat([old[rows], idk])[: len(new)]
    return head
