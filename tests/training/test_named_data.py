"""torchvision's readers on a few images in each set's own format. Only its checksums are switched off."""

import json
import pickle
import struct
from urllib.error import URLError

import numpy as np
import pytest
import scipy.io
from PIL import Image

from socrates_fast.training.data import load_data
from socrates_fast.training.recipes import configure

PIXELS = np.random.default_rng(0).integers(0, 256, (10, 32, 32, 3), np.uint8)
LABELS = list(range(10))


@pytest.fixture
def load(tmp_path, monkeypatch):
    for module in ("cifar", "svhn"):
        monkeypatch.setattr(f"torchvision.datasets.{module}.check_integrity", lambda *_: True)

    def read(name):
        data = load_data(configure(data=name, data_dir=str(tmp_path), download=False, val_fraction=0.0))
        images, labels = next(data.splits["test"].in_order(100))
        return data, (images * 255).round().byte().permute(0, 2, 3, 1).numpy(), labels.tolist()

    return read


@pytest.mark.parametrize(
    ("name", "folder", "batches", "meta", "prefix"),
    [
        (
            "cifar10",
            "cifar-10-batches-py",
            [*(f"data_batch_{n}" for n in range(1, 6)), "test_batch"],
            "batches.meta",
            "",
        ),
        ("cifar100", "cifar-100-python", ["train", "test"], "meta", "fine_"),
    ],
)
def test_cifar(tmp_path, load, name, folder, batches, meta, prefix):
    (tmp_path / folder).mkdir()
    batch = {"data": PIXELS.transpose(0, 3, 1, 2).reshape(10, -1), f"{prefix}labels": LABELS}
    for file in batches:
        (tmp_path / folder / file).write_bytes(pickle.dumps(batch))
    (tmp_path / folder / meta).write_bytes(pickle.dumps({f"{prefix}label_names": list("abcdefghij")}))
    data, pixels, labels = load(name)
    assert (data.classes, labels, len(data.splits["train"])) == (
        list("abcdefghij"),
        LABELS,
        10 * len(batches[1:]),
    )
    np.testing.assert_array_equal(pixels, PIXELS)


def test_svhn_where_ten_means_zero(tmp_path, load):
    for split in ("train", "test"):
        content = {
            "X": PIXELS.transpose(1, 2, 3, 0),
            "y": np.array([[10], *([n] for n in range(1, 10))], np.uint8),
        }
        scipy.io.savemat(tmp_path / f"{split}_32x32.mat", content)
    _, pixels, labels = load("svhn")
    assert labels == LABELS
    np.testing.assert_array_equal(pixels, PIXELS)


def test_fashion_mnist(tmp_path, load):
    (raw := tmp_path / "FashionMNIST" / "raw").mkdir(parents=True)
    grey = PIXELS[:, :28, :28, :1]
    for split in ("train", "t10k"):
        (raw / f"{split}-images-idx3-ubyte").write_bytes(
            struct.pack(">4i", 2051, 10, 28, 28) + grey.tobytes()
        )
        (raw / f"{split}-labels-idx1-ubyte").write_bytes(struct.pack(">2i", 2049, 10) + bytes(LABELS))
    data, pixels, labels = load("fashion-mnist")
    assert (data.classes[1], labels) == ("Trouser", LABELS)
    np.testing.assert_array_equal(pixels, grey)


def test_food101(tmp_path, load):
    (meta := tmp_path / "food-101" / "meta").mkdir(parents=True)
    shades = {"waffles": 200, "apple_pie": 50}
    for dish, shade in shades.items():
        (folder := tmp_path / "food-101" / "images" / dish).mkdir(parents=True)
        Image.new("L", (512, 384), shade).save(folder / "train.jpg")
        Image.new("RGB", (384, 512), (shade,) * 3).save(folder / "test.jpg")
    for split in ("train", "test"):
        (meta / f"{split}.json").write_text(json.dumps({dish: [f"{dish}/{split}"] for dish in shades}))
    data, pixels, labels = load("food101")
    assert data.shape == (3, 224, 224)
    assert {data.classes[label]: image.mean() for label, image in zip(labels, pixels, strict=True)} == shades


def test_a_missing_data_set_and_a_failed_download_are_named(tmp_path, monkeypatch):
    def fail(_):
        raise URLError("no route")

    monkeypatch.setattr("torchvision.datasets.CIFAR10.download", fail)
    with pytest.raises(OSError, match=f"cannot download cifar10 into {tmp_path}: .*no route"):
        load_data(configure(data="cifar10", data_dir=str(tmp_path)))
    with pytest.raises(OSError, match=f"cifar10 is missing or damaged in {tmp_path}"):
        load_data(configure(data="cifar10", data_dir=str(tmp_path), download=False))
