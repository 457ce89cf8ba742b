"""The two formats of a run folder, and the steps up from their older versions."""

from socrates_fast.storage import Content, Format

# What version 1 did, in the terms of the settings that it lacks.
_SETTINGS_OF_1 = {"split_by": "position"}


def _run_1_to_2(run: Content) -> Content:
    # It took an integer's second byte, and a float as a byte.
    ranges = {"integer": [0, 65536], "float": [0, 256]}
    return run | _SETTINGS_OF_1 | {"pixel_ranges": ranges, "unreadable": []}


def _checkpoint_1_to_2(checkpoint: Content) -> Content:
    def renamed(name: str) -> str:
        part, _, weight = name.partition(".")
        return f"optimizer.{weight}.momentum_buffer" if part == "momentum" else name

    record = checkpoint["record"]
    return checkpoint | {
        "tensors": {renamed(name): tensor for name, tensor in checkpoint["tensors"].items()},
        "record": record | {"run": record["run"] | _SETTINGS_OF_1},
    }


RUN = Format("socrates-fast run", (_run_1_to_2,))
CHECKPOINT = Format("socrates-fast checkpoint", (_checkpoint_1_to_2,))
