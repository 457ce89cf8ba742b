"""The array formats: .npy, .npz and .safetensors. None is ever unpickled."""

import json
import zipfile
import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from tokenize import TokenError
from typing import Any

import numpy as np

from socrates_fast import storage
from socrates_fast.predictions.records import Contents, Kind

FORMAT = storage.Format("socrates-fast predictions")
MAX_BYTES = 4 << 30
_KEYS = ("logits", "probs", "labels", "idk", "classes", "format", "version")
# What NumPy and zipfile raise on bytes that are not what they should be.
_DAMAGE = (ValueError, EOFError, OverflowError, MemoryError, RuntimeError, SyntaxError, TypeError, TokenError)


def save_predictions(
    path: str | Path, logits: Any, labels: Any, *, idk: bool, classes: Sequence[str] | None = None
) -> None:
    """Write logits and labels, as tensors or arrays, to an .npz file, atomically."""
    if not isinstance(logits, np.ndarray):
        # NumPy has no bfloat16.
        logits = logits.detach().cpu()
        logits = (logits.float() if logits.element_size() < 4 else logits).numpy()
    arrays = {
        **FORMAT.stamp,
        "logits": logits,
        "labels": labels.cpu().numpy() if hasattr(labels, "cpu") else labels,
        "idk": idk,
    }
    if classes is not None:
        arrays["classes"] = np.array(list(classes), dtype=str)
    with storage.atomic(path) as partial, partial.open("wb") as file:
        np.savez(file, **arrays)


def check_size(size: int, limit: int = MAX_BYTES) -> None:
    """Refuse what would be read whole and is too large for that."""
    if size > limit:
        raise ValueError(
            f"it holds {size / 2**30:.1f} GiB, and the limit for this format is {limit >> 30} GiB; "
            "only evaluate goes past it, by reading a .npy file in chunks"
        )


def map_npy(path: Path) -> np.memmap:
    """Map a .npy file copy-on-write, which reads none of its data yet."""
    with _reading(".npy"):
        return np.lib.format.open_memmap(path, mode="c")


def read_rows(array: np.memmap, start: int, stop: int) -> np.ndarray:
    """Read rows from the file behind `array`. Going through the map would keep every page resident."""
    rows, width = min(stop, len(array)) - start, array[:1].size
    with open(str(array.filename), "rb") as file:

        def read(first: int, count: int) -> np.ndarray:
            file.seek(array.offset + first * array.itemsize)
            return np.fromfile(file, array.dtype, count)

        if array.flags.c_contiguous:
            return read(start * width, rows * width).reshape(rows, *array.shape[1:])
        return np.stack([read(column * len(array) + start, rows) for column in range(width)], axis=1)


def read_npz(path: Path, kind: Kind | None) -> Contents:
    with _reading(".npz"):
        archive = zipfile.ZipFile(path)
    with archive:
        members = {member.filename.removesuffix(".npy"): member for member in archive.infolist()}
        check_size(sum(members[key].file_size for key in _KEYS if key in members))
        arrays = {}
        for key in set(_KEYS) & set(members):
            with _reading(".npz", OSError), archive.open(members[key]) as file:
                arrays[key] = np.lib.format.read_array(file, allow_pickle=False)
    if str(arrays.get("format")) == FORMAT.name:
        stamp = {"format": FORMAT.name, "version": np.asarray(arrays.get("version")).tolist()}
        arrays = FORMAT.upgrade(arrays | stamp, "it")
    return _contents(arrays, list(members), kind)


def read_safetensors(path: Path, kind: Kind | None) -> Contents:
    """The format has no strings, so `classes` is a JSON list in the metadata, where `idk` may be too."""
    import torch
    from safetensors import SafetensorError, safe_open

    check_size(path.stat().st_size)
    with _reading(".safetensors", SafetensorError), safe_open(path, framework="pt") as file:
        names, metadata = list(file.keys()), file.metadata() or {}
        tensors = {key: file.get_tensor(key) for key in _KEYS if key in names}
    arrays = {
        key: (
            tensor.float() if tensor.is_floating_point() and tensor.dtype != torch.float64 else tensor
        ).numpy()
        for key, tensor in tensors.items()
    }
    for key in {"idk", "classes"} & set(metadata):
        try:
            arrays[key] = np.array(json.loads(metadata[key].lower() if key == "idk" else metadata[key]))
        except (ValueError, RecursionError) as error:
            raise ValueError(f"the metadata's {key!r} must be JSON: {error}") from error
    return _contents(arrays, names, kind)


def _contents(arrays: dict[str, np.ndarray], names: list[str], kind: Kind | None) -> Contents:
    held: list[Kind] = [key for key in ("logits", "probs") if key in arrays]
    if not held:
        raise ValueError(f"it has no array named 'logits' or 'probs', only {names[:8]}")
    if kind is not None and kind not in held:
        raise ValueError(f"it holds {held[0]}, but --kind says {kind}")
    kind = kind or held[0]
    idk, classes = arrays.get("idk"), arrays.get("classes")
    if idk is not None and (idk.size != 1 or idk.item() not in (0, 1)):
        raise ValueError("'idk' must be one true or false, which says whether the last column is idk")
    if classes is not None and classes.ndim != 1:
        raise ValueError(f"'classes' has shape {classes.shape}; it must be a list of names")
    return Contents(
        arrays[kind],
        arrays.get("labels"),
        kind,
        None if idk is None else bool(idk.item()),
        None if classes is None else as_text(classes).tolist(),
    )


def as_text(array: np.ndarray) -> np.ndarray:
    return np.char.decode(array, "utf-8") if array.dtype.kind == "S" else array.astype(str)


@contextmanager
def _reading(suffix: str, *others: type[Exception]) -> Iterator[None]:
    damage: tuple[type[Exception], ...] = (*_DAMAGE, zipfile.BadZipFile, zlib.error, *others)
    try:
        yield
    except damage as error:
        if "object" in str(error).lower() and isinstance(error, ValueError):
            raise ValueError(
                "it holds Python objects, which are never unpickled; save numbers, or names with dtype=str"
            ) from error
        raise ValueError(f"it is truncated, damaged or not a {suffix} file ({error})") from error
