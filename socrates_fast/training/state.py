"""What a run needs in order to resume, and which of its models it ends with."""

from typing import Any, NamedTuple

from torch import Tensor

from socrates_fast.training.config import Config


def trained_model_prefix(config: Config) -> str:
    """Return the prefix under which a checkpoint has the model that its run ends with."""
    if config.keep == "best":
        return "best."
    return "average." if config.average else "method.model."


def kept_epoch(config: Config, history: list[dict[str, Any]]) -> int:
    """Return the epoch, counted from 1, whose model the run ends with. Of equally good ones, the latest."""
    # A warm-up leaves the idk output untrained, so none of its epochs may be the best.
    eligible = history[config.warmup_epochs :] if config.keep == "best" else []
    return max(((line["tune"]["accuracy"], line["epoch"]) for line in eligible), default=(0, len(history)))[1]


class Checkpoint(NamedTuple):
    """A run's state: named `tensors`, and a `record` that JSON can hold."""

    tensors: dict[str, Tensor]
    record: dict[str, Any]

    def under(self, prefix: str) -> dict[str, Tensor]:
        """Return the tensors whose names begin with `prefix`, without it."""
        return {name.removeprefix(prefix): t for name, t in self.tensors.items() if name.startswith(prefix)}

    def part(self, prefix: str, like: dict[str, Tensor]) -> dict[str, Tensor]:
        """Return the tensors `under` the prefix, which must have the names and shapes of those in `like`."""
        found = self.under(prefix)
        for name in sorted(found.keys() | like.keys()):
            if name not in found or name not in like or found[name].shape != like[name].shape:
                raise ValueError(f"the checkpoint does not fit this run's config.json: see {prefix}{name}")
        return found
