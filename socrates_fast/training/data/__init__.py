"""Whatever `--data` names, as training, validation and test splits."""

import re
import warnings
from dataclasses import dataclass
from pathlib import Path

from socrates_fast.training.config import MAX_SIDE, NAMED_DATA, Config
from socrates_fast.training.data.arrays import corrupted_test_set, load_npz, npz_test_set
from socrates_fast.training.data.folders import folder_split, load_folder
from socrates_fast.training.data.named import load_named
from socrates_fast.training.data.splits import Source, Split, hold_out

TEST_FRACTION = 0.2
_ARCHIVES = (".zip", ".tar", ".gz", ".tgz", ".bz2", ".xz", ".7z")


@dataclass(frozen=True)
class Data:
    classes: list[str]
    splits: dict[str, Split]
    """`train`, `val` unless there is none, `test`, and `test-NAME` for each extra test set."""

    @property
    def shape(self) -> tuple[int, int, int]:
        return self.splits["train"].shape


def load_data(config: Config) -> Data:
    classes, train, val, test = _source(config)
    if max(train.shape[1:]) > MAX_SIDE:
        raise ValueError(
            f"the images are {train.shape[1]}×{train.shape[2]}, and a side may have {MAX_SIDE} pixels; "
            "give --image-size"
        )
    if test is None:
        train, test = hold_out(train, TEST_FRACTION)
        if test is None:
            raise ValueError(f"{config.data} has no test set, and too few images to hold one out")
    if val is None:
        train, val = hold_out(train, config.val_fraction)
    if len(train.labels.unique()) < 2:
        raise ValueError(f"the training images of {config.data} are all of one class")
    if absent := sorted(set(range(len(classes))) - set(train.labels.tolist())):
        warnings.warn(
            f"no training image for {len(absent)} classes, such as {classes[absent[0]]!r}", stacklevel=2
        )

    splits = {"train": train} | ({} if val is None else {"val": val}) | {"test": test}
    for path in (path for given in config.extra_test for path in _extra_paths(Path(given))):
        name = "test-" + re.sub(r"[^\w.-]", "_", path.name if path.is_dir() else path.stem)
        if name in splits:
            raise ValueError(f"two extra test sets would both be saved as {name}.npz; rename {path}")
        splits[name] = _extra_test_set(path, classes, train.shape)
    for name, split in splits.items():
        if split.shape != train.shape:
            raise ValueError(
                f"{name} images are {split.shape} (channels, height, width), "
                f"but training images {train.shape}"
            )
    return Data(classes, splits)


def _source(config: Config) -> Source:
    size = None if config.image_size is None else (config.image_size, config.image_size)
    if config.data in NAMED_DATA:
        return load_named(config.data, config.data_dir, config.download, size)
    path = Path(config.data)
    if not path.exists():
        raise ValueError(f"{path} does not exist; --data takes a folder, an .npz or {', '.join(NAMED_DATA)}")
    if path.is_file() and path.suffix.lower() in _ARCHIVES:
        raise ValueError(f"{path} is an archive; unpack it, and give its folder")
    return load_folder(path, size) if path.is_dir() else load_npz(path, size)


def _extra_paths(path: Path) -> list[Path]:
    if not path.exists():
        raise ValueError(f"the extra test set {path} does not exist")
    corruptions = [file for file in sorted(path.glob("[!.]*.npy")) if file.name != "labels.npy"]
    return corruptions or [path]


def _extra_test_set(path: Path, classes: list[str], shape: tuple[int, int, int]) -> Split:
    if path.is_dir():
        return folder_split(path, classes, shape)
    return (corrupted_test_set if path.suffix.lower() == ".npy" else npz_test_set)(path, classes, shape[1:])
