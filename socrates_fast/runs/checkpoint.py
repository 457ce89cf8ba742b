"""The checkpoint: named tensors and one JSON record in a safetensors file, with a checksum over both."""

import json
import zlib
from pathlib import Path
from typing import Any

import safetensors
import safetensors.torch
import torch
from torch import Tensor

from socrates_fast.storage import Format, atomic
from socrates_fast.training.state import Checkpoint

FORMAT = Format("socrates-fast checkpoint")


def save_checkpoint(path: Path, checkpoint: Checkpoint) -> None:
    tensors = {name: tensor.detach().contiguous().cpu() for name, tensor in checkpoint.tensors.items()}
    header = {
        **FORMAT.stamp,
        "record": checkpoint.record,
        "checksum": _checksum(tensors, checkpoint.record),
    }
    # Through Python's own write, a full disk is an OSError.
    with atomic(path) as partial:
        partial.write_bytes(safetensors.torch.save(tensors, {"socrates-fast": json.dumps(header)}))


def load_checkpoint(path: Path) -> Checkpoint:
    try:
        with safetensors.safe_open(path, "pt") as file:
            header = json.loads((file.metadata() or {}).get("socrates-fast", "null"))
            FORMAT.upgrade(header, path)
            tensors = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
    except (safetensors.SafetensorError, json.JSONDecodeError, RecursionError) as error:
        raise ValueError(f"{path} is damaged or not a checkpoint: {error}") from error
    record = header.get("record")
    if not isinstance(record, dict) or header.get("checksum") != _checksum(tensors, record):
        raise ValueError(f"{path} is damaged: its checksum does not match")
    return Checkpoint(tensors, record)


def _checksum(tensors: dict[str, Tensor], record: dict[str, Any]) -> int:
    total = zlib.crc32(json.dumps(record).encode())
    for name in sorted(tensors):
        total = zlib.crc32(tensors[name].reshape(-1).view(torch.uint8).numpy().data, total)
    return total
