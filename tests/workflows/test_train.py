import json
import subprocess
import sys

import numpy as np
import pytest
from PIL import Image

import socrates_fast as sf


def test_with_no_flags_it_learns_the_digits(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "runs" / "digits-socrates-1").mkdir(parents=True)
    status, out, err = cli("train")
    run = tmp_path / "runs" / "digits-socrates-2"
    assert status == 0
    assert "accuracy" in out.lower()
    assert "epoch 30/30" in err

    config, report = (json.loads((run / name).read_text()) for name in ("config.json", "report.json"))
    assert config["backend"] in ("cpu", "triton")
    assert report["accuracy"] >= 0.95
    test = np.load(run / "test.npz")
    assert sf.evaluate(test["logits"], test["labels"], idk=True).ece == pytest.approx(report["ece"])
    history = [json.loads(line) for line in (run / "history.jsonl").read_text().splitlines()]
    assert [line["epoch"] for line in history] == list(range(1, 31))
    assert history[-1]["train"]["loss"] < history[0]["train"]["loss"] / 10
    assert len(plots := list(run.glob("*.png"))) >= 3
    assert all(np.asarray(Image.open(plot)).std() > 0 for plot in plots)


def test_a_folder_with_odd_names_and_flags_that_override_a_recipe(cli, tmp_path):
    names = ["$x$", "=SUM(A1)", "[bold]"]
    for shade, name in enumerate(names):
        (tmp_path / "images" / name).mkdir(parents=True)
        for number in range(5):
            Image.new("L", (12, 12), 100 * shade).save(tmp_path / "images" / name / f"{number}.png")
    out = tmp_path / "[red]run"
    flags = "--recipe socrates-paper --model small-cnn --epochs 1 --no-flip --shift 0 --json"
    extra = ["--extra-test", tmp_path / "images"]
    status, report, err = cli("train", "--data", tmp_path / "images", "--out", out, *flags.split(), *extra)
    assert (status, json.loads(report)["n"]) == (0, 3)
    assert f"into {out}" in err
    assert "classes: '$x$', '=SUM(A1)', '[bold]'" in err
    config = json.loads((out / "config.json").read_text())
    assert [config[key] for key in ("classes", "flip", "shift", "bins")] == [names, False, 0, 10]
    assert np.load(out / "test-images.npz")["classes"].tolist() == names


@pytest.mark.parametrize(
    ("flags", "status", "message"),
    [
        ("--resume", 2, "--resume needs --out"),
        ("--data nowhere", 2, "nowhere does not exist"),
        ("--data=", 2, "--data is empty"),
        ("--device tpu", 2, "no device 'tpu'"),
        ("--device cpu --cuda-graph", 2, "--cuda-graph needs"),
        ("--target-momentum 0", 2, "momentum"),
        ("--lr 1e20 --out diverges", 1, "diverged in epoch 1"),
    ],
)
def test_a_refusal_is_one_message_and_leaves_no_folder(cli, tmp_path, monkeypatch, flags, status, message):
    monkeypatch.chdir(tmp_path)
    result = cli("train", *flags.split())
    assert result[:2] == (status, "")
    assert message in result[2].splitlines()[-1]
    assert not (tmp_path / "runs").exists()


def test_help_lists_the_settings_without_torch():
    script = "import sys; sys.modules['torch'] = None; from socrates_fast.cli import main; main()"
    result = subprocess.run([sys.executable, "-c", script, "train", "--help"], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert "nesterov" in result.stdout
