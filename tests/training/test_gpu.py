import numpy as np
import pytest
import torch

from socrates_fast.training.data import load_data
from socrates_fast.training.recipes import configure
from socrates_fast.training.world import World
from socrates_fast.workflows import training as loop

pytestmark = pytest.mark.gpu
# Eight full batches and a short one; the rate changes after two epochs, and a warm-up ends after three.
SETTINGS = {"device": "cuda", "batch_size": 16, "epochs": 5, "lr": 0.01, "lr_step": 2, "flip": True}


@pytest.fixture(autouse=True)
def _deterministic(monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "deterministic", True)


@pytest.mark.parametrize(
    "settings",
    [
        {"loss": "socrates", "warmup_epochs": 3},
        {"loss": "socrates", "precision": "bf16"},
        {"loss": "sat", "warmup_epochs": 3, "precision": "fp16"},
        {"optimizer": "adamw", "average": True, "keep": "best", "balance": True, "precision": "fp16"},
        {"mixup": 0.2, "label_smoothing": 0.1},
        {"loss": "gamblers", "warmup_epochs": 3},
        {"loss": "ccl-sc", "warmup_epochs": 3, "queue_size": 20, "precision": "bf16"},
    ],
    ids=lambda settings: "-".join(map(str, settings.values())),
)
def test_replaying_a_graph_trains_like_launching_each_kernel(train, settings):
    eager, replayed = (train(str(graph), cuda_graph=graph, **SETTINGS | settings) for graph in (False, True))
    for ours, theirs in zip(replayed.history(), eager.history(), strict=True):
        assert ours["train"] == pytest.approx(theirs["train"], abs=1e-3)
    torch.testing.assert_close(
        replayed.checkpoint().tensors, eager.checkpoint().tensors, atol=1e-3, rtol=1e-3
    )
    assert replayed.history()[-1]["train"]["accuracy"] > 0.6


@pytest.mark.parametrize("cuda_graph", [False, True])
@pytest.mark.parametrize(
    "settings", [{"precision": "bf16"}, {"loss": "ccl-sc", "precision": "fp16"}], ids=str
)
def test_no_step_waits_for_the_device(blobs, settings, cuda_graph):
    config = configure(data=str(blobs), cuda_graph=cuda_graph, warmup_epochs=0, **SETTINGS | settings)
    trainer = loop._build_trainer(config, load_data(config), World(torch.device("cuda", 0)))
    trainer.train_epoch(0)
    # After each step but the last, forbid syncs until the next has ended.
    modes = ["default", *["error"] * (trainer.steps_per_epoch - 1)]
    try:
        trainer.train_epoch(1, lambda: torch.cuda.set_sync_debug_mode(modes.pop()))
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert not modes
    assert trainer.meter.compute().n == len(trainer.train)


def test_the_papers_model_resumes_in_a_graph_with_the_same_dropout(train):
    settings = SETTINGS | {"model": "vgg16", "precision": "bf16", "epochs": 2, "lr": 1e-3, "lr_step": 1}
    whole = train(cuda_graph=True, **settings)
    train("halves", cuda_graph=True, **settings | {"epochs": 1})
    halves = train("halves", cuda_graph=True, resume=True, **settings)
    torch.testing.assert_close(halves.checkpoint().tensors, whole.checkpoint().tensors, atol=1e-3, rtol=1e-3)


def test_a_compiled_model_in_a_graph(train):
    compiled = train(compile=True, cuda_graph=True, **SETTINGS)
    eager = train("eager", **SETTINGS)
    losses = [[line["train"]["loss"] for line in run.history()] for run in (compiled, eager)]
    assert losses[0] == pytest.approx(losses[1], abs=0.02)
    on_cpu = compiled.load_model()(next(compiled.batches("test", 31))[0]).detach()
    np.testing.assert_allclose(on_cpu, np.load(compiled.predictions_path("test"))["logits"], atol=0.02)
