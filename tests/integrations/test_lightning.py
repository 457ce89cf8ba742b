"""The two ranks run this file as a script, and a test reads what they leave."""

import os
import sys
from pathlib import Path

import pytest
import torch
from torch.utils.data import DataLoader, TensorDataset

import socrates_fast as sf

pytest.importorskip("lightning")

import lightning as L
from lightning.pytorch.callbacks import ModelCheckpoint

from examples.with_lightning import Classifier, main
from socrates_fast.integrations.lightning import SocratesCallback

SAMPLES = 64


def samples():
    generator = torch.Generator().manual_seed(0)
    return TensorDataset(torch.randn(SAMPLES, 64, generator=generator), torch.arange(SAMPLES) % 10)


def fit(model, epochs, checkpoints=None, resume=None, validate=True, **options):
    trainer = L.Trainer(
        accelerator="cpu",
        max_epochs=epochs,
        callbacks=[SocratesCallback(), *([checkpoints] if checkpoints else [])],
        enable_checkpointing=bool(checkpoints),
        logger=False,
        enable_progress_bar=False,
        enable_model_summary=False,
        **options,
    )
    # On several ranks Lightning shuffles by epoch, so that samples pass from rank to rank.
    loader = DataLoader(sf.WithIndex(samples()), batch_size=8, shuffle=trainer.world_size > 1)
    trainer.fit(model, loader, DataLoader(samples(), batch_size=32) if validate else None, ckpt_path=resume)
    return model


def classifier(warmup_epochs=1):
    torch.manual_seed(0)
    return Classifier(SAMPLES, warmup_epochs)


def frozen(warmup_epochs=0):
    """With a model that does not learn, every update of a target has the same source."""
    model = classifier(warmup_epochs)
    model.configure_optimizers = lambda: torch.optim.SGD(model.parameters(), lr=0)
    return model


def targets_after(updates):
    images, labels = samples().tensors
    source = frozen()(images).softmax(1)[range(SAMPLES), labels].detach()
    return 0.9**updates + (1 - 0.9**updates) * source


def unbroken_and_resumed(folder, **options):
    unbroken = fit(classifier(), 3, ModelCheckpoint(folder, "{epoch}", save_top_k=-1), **options)
    resumed = fit(Classifier(SAMPLES), 3, resume=folder / "epoch=1.ckpt", **options)
    return unbroken.state_dict(), resumed.state_dict()


def test_the_example_learns_and_resumes(tmp_path):
    main(["--out", str(tmp_path), "--epochs", "2"])
    assert main(["--out", str(tmp_path), "--epochs", "4"]).accuracy > 0.9
    criterion = Classifier.load_from_checkpoint(tmp_path / "last.ckpt").criterion
    assert criterion.epoch == 3
    # After one epoch of warm-up came three updates: two could not bring a target below 0.9².
    assert 0.9**3 <= criterion.targets.min() < 0.9**2


@pytest.mark.parametrize("precision", ["32-true", "bf16-mixed", "bf16-true"])
def test_a_resumed_run_ends_like_an_unbroken_one(tmp_path, precision):
    unbroken, resumed = unbroken_and_resumed(tmp_path, precision=precision)
    torch.testing.assert_close(resumed, unbroken, atol=0, rtol=0)
    assert unbroken["criterion.targets"].dtype == torch.float32
    assert unbroken["criterion.targets"].max() < 1


@pytest.mark.parametrize("validate", [False, True])
@pytest.mark.parametrize("step", [4, 8], ids=["within the warm-up", "at its last step"])
def test_the_warm_up_ends_on_time_after_a_resume_from_a_step(tmp_path, step, validate):
    checkpoints = ModelCheckpoint(tmp_path, "{step}", save_top_k=-1, every_n_train_steps=4)
    fit(frozen(warmup_epochs=1), 1, checkpoints, validate=validate)
    resumed = fit(frozen(warmup_epochs=1), 2, resume=tmp_path / f"step={step}.ckpt", validate=validate)
    torch.testing.assert_close(resumed.criterion.targets, targets_after(1))


def test_a_checkpoint_loads_for_inference_without_the_training_set(tmp_path):
    trained = fit(classifier(), 2, ModelCheckpoint(tmp_path, "model", save_weights_only=True))
    loaded = Classifier.load_from_checkpoint(tmp_path / "model.ckpt", weights_only=True)
    images = torch.randn(5, 64)
    assert torch.equal(loaded(images), trained(images))


def test_validation_moves_no_target():
    torch.testing.assert_close(fit(frozen(), 2).criterion.targets, targets_after(2))


def test_a_module_without_a_loss_is_refused():
    model = classifier()
    del model.criterion
    with pytest.raises(ValueError, match=r"no SocratesLoss.* in Classifier"):
        fit(model, 1, validate=False)


def test_two_ranks(two_ranks):
    first, second = (torch.load(two_ranks / f"rank{rank}.pt") for rank in range(2))
    torch.testing.assert_close(first, second, atol=0, rtol=0)
    torch.testing.assert_close(first["resumed"], first["unbroken"], atol=0, rtol=0)
    torch.testing.assert_close(first["frozen"], targets_after(3))

    # Halfway through the first epoch, each rank has moved a quarter of the targets.
    halfway = Classifier.load_from_checkpoint(two_ranks / "steps" / "step=2.ckpt").criterion.targets
    moved = halfway < 1
    assert moved.sum() == SAMPLES // 2
    torch.testing.assert_close(halfway[moved], targets_after(1)[moved])


if __name__ == "__main__":
    folder = Path(sys.argv[1])
    ranks = {"devices": 2, "strategy": "ddp"}
    unbroken, resumed = unbroken_and_resumed(folder / "epochs", precision="bf16-mixed", **ranks)
    fit(
        frozen(),
        1,
        ModelCheckpoint(folder / "steps", "{step}", save_top_k=-1, every_n_train_steps=2),
        **ranks,
    )
    results = {
        "unbroken": unbroken,
        "resumed": resumed,
        "frozen": fit(frozen(), 3, **ranks).criterion.targets,
    }
    torch.save(results, folder / f"rank{torch.distributed.get_rank()}.pt")
    # The framework keeps its group, whose threads can abort a Python that is exiting: see `World.leave`.
    os._exit(0)
