"""Images in a folder for each class, optionally under train/, val/ and test/."""

from pathlib import Path

import torch

from socrates_fast.training.data.images import Size, find_images, is_hidden, usual_size, warn_of_strays
from socrates_fast.training.data.splits import FileSplit, Source

_SPLIT_NAMES = {
    **dict.fromkeys(["train", "training"], "train"),
    **dict.fromkeys(["val", "valid", "validation"], "val"),
    **dict.fromkeys(["test", "testing"], "test"),
}


def load_folder(root: Path, size: Size | None) -> Source:
    parts = _split_folders(root) or {"train": root}
    files = _files_by_class(parts.pop("train"))
    classes = list(files)
    if len(classes) < 2:
        raise ValueError(
            f"{root} needs a folder of images for each of at least two classes, and has {classes or 'none'}"
        )
    shape = (3, *(size or usual_size([path for paths in files.values() for path in paths])))
    others = {name: folder_split(folder, classes, shape) for name, folder in parts.items()}
    return Source(classes, _split(files, classes, shape), **others)


def folder_split(folder: Path, classes: list[str], shape: tuple[int, int, int]) -> FileSplit:
    """The images of `folder`, labelled by a training set's `classes`."""
    files = _files_by_class(folder)
    if not files:
        raise ValueError(f"{folder} holds no folder of images; each class needs its own")
    for name in files:
        if name not in classes:
            raise ValueError(f"{folder / name} is a class that the training set does not have")
    return _split(files, classes, shape)


def _subfolders(folder: Path) -> list[Path]:
    return sorted(path for path in folder.iterdir() if path.is_dir() and not is_hidden(path.name))


def _split_folders(root: Path) -> dict[str, Path]:
    folders = _subfolders(root)
    if len(folders) == 1 and _subfolders(folders[0]) and folders[0].name.lower() not in _SPLIT_NAMES:
        # An unpacked archive often has one folder around everything.
        return _split_folders(folders[0]) or {"train": folders[0]}
    parts = {_SPLIT_NAMES[f.name.lower()]: f for f in folders if f.name.lower() in _SPLIT_NAMES}
    # Beside `bus` and `car`, a `train` with images and no folders in it is a class.
    if "train" in parts and (len(parts) > 1 or _subfolders(parts["train"])):
        return parts
    if any(_subfolders(folder) for folder in parts.values()):
        raise ValueError(f"{root} has {' and '.join(f.name for f in parts.values())}, but no train folder")
    return {}


def _files_by_class(folder: Path) -> dict[str, list[Path]]:
    files = {}
    strays = [path for path in sorted(folder.iterdir()) if path.is_file() and not is_hidden(path.name)]
    for subfolder in _subfolders(folder):
        images, others = find_images(subfolder)
        if images:
            files[subfolder.name] = images
        strays += others if images else [subfolder]
    if files:
        warn_of_strays(strays, folder)
    return files


def _split(files: dict[str, list[Path]], classes: list[str], shape: tuple[int, int, int]) -> FileSplit:
    label = {name: number for number, name in enumerate(classes)}
    labels = torch.tensor([label[name] for name, paths in files.items() for _ in paths])
    return FileSplit(labels, shape, [path for paths in files.values() for path in paths])
