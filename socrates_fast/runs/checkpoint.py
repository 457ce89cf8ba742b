"""The checkpoint: named tensors and one JSON record in a safetensors file, with a checksum over both."""

import json
import zlib
from pathlib import Path
from typing import Any

import safetensors
import safetensors.torch
import torch
from torch import Tensor

from socrates_fast.runs.upgrades import CHECKPOINT
from socrates_fast.training.state import Checkpoint


def checkpoint_bytes(checkpoint: Checkpoint) -> bytes:
    """Return a checkpoint file's content. The caller writes it, so that a full disk is a plain `OSError`."""
    tensors = {name: tensor.detach().contiguous().cpu() for name, tensor in checkpoint.tensors.items()}
    record = checkpoint.record
    header = {**CHECKPOINT.stamp, "record": record, "checksum": _checksum(tensors, record)}
    return safetensors.torch.save(tensors, {"socrates-fast": json.dumps(header)})


def load_checkpoint(path: Path) -> Checkpoint:
    """Read a checkpoint of any version, and refuse one whose checksum does not match."""
    try:
        with safetensors.safe_open(path, "pt") as file:
            header = json.loads((file.metadata() or {}).get("socrates-fast", "null"))
            tensors = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
    except (safetensors.SafetensorError, json.JSONDecodeError, RecursionError) as error:
        raise ValueError(f"{path} is damaged or not a checkpoint: {error}") from error
    stored = header | {"tensors": tensors} if isinstance(header, dict) else header
    today = CHECKPOINT.upgrade(stored, path)
    record = header.get("record")
    if not isinstance(record, dict) or header.get("checksum") != _checksum(tensors, record):
        raise ValueError(f"{path} is damaged: its checksum does not match")
    return Checkpoint(today["tensors"], today["record"])


def tensor_bytes(tensor: Tensor) -> memoryview:
    """Return a contiguous CPU tensor's memory, whatever its dtype."""
    return tensor.reshape(-1).view(torch.uint8).numpy().data


def _checksum(tensors: dict[str, Tensor], record: dict[str, Any]) -> int:
    total = zlib.crc32(json.dumps(record).encode())
    for name in sorted(tensors):
        total = zlib.crc32(tensor_bytes(tensors[name]), total)
    return total
