import numpy as np
import pytest

from socrates_fast.workflows import training as loop


@pytest.fixture(autouse=True)
def _no_plots(monkeypatch):
    """Drawing would take most of these tests' time. The command's tests look at the plots."""
    monkeypatch.setattr(loop, "report_plots", lambda *_: [])
    monkeypatch.setattr(loop, "history_plot", lambda *_: None)


@pytest.fixture(scope="session")
def blobs(tmp_path_factory):
    """An .npz of three classes of 8×8 images that differ by colour, under heavy noise."""
    random = np.random.default_rng(0)
    arrays = {}
    for name, rows in (("train", 150), ("test", 31)):
        labels = np.arange(rows) % 3
        noise = random.integers(0, 150, (rows, 8, 8, 3)) + random.integers(0, 50, (rows, 1, 1, 3))
        arrays[f"x_{name}"] = (noise + 40 * np.eye(3)[labels][:, None, None]).astype(np.uint8)
        arrays[f"y_{name}"] = labels
    path = tmp_path_factory.mktemp("data") / "blobs.npz"
    np.savez(path, **arrays)
    return path


@pytest.fixture
def train(blobs, tmp_path):
    """Train briefly into a folder of that name, and return the run."""

    def run(name="run", **settings):
        defaults = {"data": str(blobs), "epochs": 4, "batch_size": 32, "flip": True, "device": "cpu"}
        return loop.train(tmp_path / name, **defaults | settings)[0]

    return run


@pytest.fixture
def assert_same_run():
    def check(one, other):
        for name in ("checkpoint.safetensors", "history.jsonl", "report.json"):
            assert (one / name).read_bytes() == (other / name).read_bytes(), name
        np.testing.assert_array_equal(*(np.load(run / "test.npz")["logits"] for run in (one, other)))

    return check
