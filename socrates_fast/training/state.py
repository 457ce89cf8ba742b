"""What a run needs in order to go on: named tensors, and a record that JSON can hold."""

from typing import Any, NamedTuple

from torch import Tensor

from socrates_fast.training.config import Config


def trained_model_prefix(config: Config) -> str:
    """Where a checkpoint has the model that its run ends with."""
    if config.keep == "best":
        return "best."
    return "average." if config.average else "method.model."


def kept_epoch(config: Config, history: list[dict[str, Any]]) -> int:
    """The epoch of that model, counted from 1. Of equals it is the latest."""
    # A warm-up leaves the idk output untrained, so none of its epochs may be the best.
    eligible = history[config.warmup_epochs :] if config.keep == "best" else []
    return max(((line["tune"]["accuracy"], line["epoch"]) for line in eligible), default=(0, len(history)))[1]


class Checkpoint(NamedTuple):
    tensors: dict[str, Tensor]
    record: dict[str, Any]

    def under(self, prefix: str) -> dict[str, Tensor]:
        return {name.removeprefix(prefix): t for name, t in self.tensors.items() if name.startswith(prefix)}

    def part(self, prefix: str, like: dict[str, Tensor]) -> dict[str, Tensor]:
        """The tensors under `prefix`, which must have the names and shapes of those in `like`."""
        found = self.under(prefix)
        for name in sorted(found.keys() | like.keys()):
            if name not in found or name not in like or found[name].shape != like[name].shape:
                raise ValueError(f"the checkpoint does not fit this run's config.json: see {prefix}{name}")
        return found
