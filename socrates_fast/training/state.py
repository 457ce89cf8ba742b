"""What a run needs in order to go on: named tensors, and a record that JSON can hold."""

from typing import Any, NamedTuple

from torch import Tensor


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
