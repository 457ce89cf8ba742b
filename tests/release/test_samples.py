"""What a release stored opens whole, resumes, and gives that release's figures."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch

import socrates_fast as sf
from socrates_fast.predictions import load_predictions
from socrates_fast.runs.run import Run
from socrates_fast.training import loop
from tests.release import inputs


@pytest.fixture(params=sorted((Path(__file__).parents[1] / "samples").glob("*/figures.json")))
def figures(request, tmp_path, monkeypatch):
    """A release's figures. The test runs in a copy of its samples, beside the images they were made from."""
    monkeypatch.chdir(shutil.copytree(request.param.parent, tmp_path / "release"))
    inputs.write_images(Path("images"))
    return json.loads(request.param.read_text())


def assert_holds(today, released, tolerance=1e-5):
    """Every figure of `released` is in `today`, which may have more."""
    if isinstance(released, dict):
        for key in released.keys() - {"version"}:
            assert_holds(today[key], released[key], tolerance)
    elif isinstance(released, list):
        for pair in zip(today, released, strict=True):
            assert_holds(*pair, tolerance)
    else:
        assert today == pytest.approx(released, abs=tolerance)


@pytest.mark.parametrize("name", inputs.RUNS)
def test_a_run_reports_and_predicts_as_it_did(cli, figures, name):
    run = Run.open(name)
    assert_holds(json.loads(cli("evaluate", name, "--json")[1]), run.report())
    assert_holds(json.loads(cli("predict", name, "images/red", "--json")[1]), figures[name]["predict"])
    for split in ("val", "test"):
        images, _ = next(run.batches(split, 1000))
        stored = torch.tensor(np.load(run.predictions_path(split))["logits"])
        torch.testing.assert_close(run.load_model()(images), stored, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("name", inputs.RUNS)
def test_a_run_resumes_with_its_split_and_state(figures, name, monkeypatch):
    monkeypatch.setattr(loop, "report_plots", lambda *_: [])
    monkeypatch.setattr(loop, "history_plot", lambda *_: None)
    splits = Run.open(name).splits
    Path(name, "selector.json").unlink()
    loop.train(name, resume=True, epochs=4)
    run = Run.open(name)
    assert run.splits == splits
    # Another processor rounds differently. Without SGD's momentum the loss would be off by over 0.01.
    for today, released in zip(run.history(), figures[name]["resumed"], strict=True):
        for split in ("train", "val"):
            assert today[split]["loss"] == pytest.approx(released[split]["loss"], abs=2e-3)


def test_predictions_give_the_same_report_and_the_selector_the_same_decisions(cli, figures):
    released = json.loads(Path("report.json").read_text())
    assert_holds(json.loads(cli("evaluate", "predictions.npz", "--json")[1]), released)
    stored = load_predictions("predictions.npz")
    selector = sf.Selector.load("selector.json")
    assert (stored.idk, stored.classes) == (True, ["a", "b", "c"])
    assert_holds(selector.to_dict(), json.loads(Path("selector.json").read_text()))
    decision = selector(torch.tensor(stored.values[:20]))
    assert_holds({name: getattr(decision, name).tolist() for name in decision._fields}, figures["selector"])


@pytest.mark.parametrize("name", inputs.LOSSES)
def test_a_loss_goes_on_from_its_state(figures, name):
    criterion = getattr(sf, name)(**inputs.LOSSES[name])
    criterion.load_state_dict(torch.load(f"{name}.pt"))
    assert_holds(criterion(*inputs.batch(2)).item(), figures["losses"][name])


@pytest.mark.usefixtures("figures")
def test_a_selector_that_was_pickled_whole_decides_the_same():
    pickled = torch.load("selector.pickle", weights_only=False)
    saved = sf.Selector.load("selector.json")
    assert pickled.to_dict() == saved.to_dict()
    logits = inputs.batch(1)[0]
    assert all(map(torch.equal, pickled(logits), saved(logits)))


def test_a_loss_that_was_pickled_whole_goes_on(figures):
    criterion = torch.load("criterion.pickle", weights_only=False)
    assert_holds(criterion(*inputs.batch(2)).item(), figures["losses"]["SocratesLoss"])


def test_the_hugging_face_trainer_goes_on_from_its_state(figures):
    transformers = pytest.importorskip("transformers")
    from socrates_fast.integrations.huggingface import SocratesTrainer

    criterion = sf.SocratesLoss(**inputs.LOSSES["SocratesLoss"])
    arguments = transformers.TrainingArguments("trainer", use_cpu=True, report_to=[])
    SocratesTrainer(torch.nn.Linear(1, 1), arguments, criterion=criterion)._load_optimizer_and_scheduler(".")
    assert_holds(criterion(*inputs.batch(2)).item(), figures["losses"]["SocratesLoss"])
