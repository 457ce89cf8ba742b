"""The optimiser, the average, the best epoch, balance, flipped labels, TensorBoard and the callback."""

import copy
import sys
import traceback
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch.utils._python_dispatch import TorchDispatchMode

from socrates_fast.runs.run import Run
from socrates_fast.runs.suspects import suspects
from socrates_fast.training.config import Config
from socrates_fast.training.data import load_data
from socrates_fast.training.recipes import configure
from socrates_fast.training.state import kept_epoch
from socrates_fast.training.trainer import Trainer
from socrates_fast.training.world import World
from socrates_fast.workflows import training as loop


def stored_logits(run, split="test"):
    return torch.tensor(np.load(run.predictions_path(split))["logits"])


def test_adamw_has_its_own_rate_and_learns_with_it(train):
    rates = [
        configure(optimizer="adamw", **more).lr
        for more in ({"recipe": "socrates-paper"}, {"pretrained": True})
    ]
    assert rates == [1e-3, 3e-4]
    with pytest.warns(UserWarning, match="--momentum is used only with --optimizer sgd"):
        run = train(optimizer="adamw", momentum=0.5)
    assert run.history()[-1]["train"]["accuracy"] > 0.8
    assert run.checkpoint().tensors["optimizer.head.weight.step"] == 4 * 5


def test_the_average_follows_each_step_and_changes_no_training(train, monkeypatch):
    def step_and_note(trainer, *batch, step=Trainer.step):
        weights[:] = weights or [trainer.model.head.weight.detach().clone()]
        step(trainer, *batch)
        weights.append(trainer.model.head.weight.detach().clone())

    weights = []
    plain = train("plain", epochs=2, batch_size=45)
    monkeypatch.setattr(Trainer, "step", step_and_note)
    run = train(epochs=2, batch_size=45, average=True)
    torch.testing.assert_close(
        run.checkpoint().under("method."), plain.checkpoint().under("method."), atol=0, rtol=0
    )
    expected = weights[0]
    for step, weight in enumerate(weights[1:]):
        expected = expected.lerp(weight, 9 / (step + 10))
    model = run.load_model()
    torch.testing.assert_close(model.head.weight, expected)
    torch.testing.assert_close(run.predict(run.split("test")), stored_logits(run), atol=1e-5, rtol=1e-5)

    images, _ = next(run.batches("train", 1000))
    activations = model.body[:2]((images - model.mean) / model.std)
    torch.testing.assert_close(model.body[2].running_mean, activations.mean((0, 2, 3)), atol=1e-5, rtol=1e-5)
    torch.testing.assert_close(model.body[2].running_var, activations.var((0, 2, 3)), atol=0, rtol=0.05)


def test_the_best_epoch_is_chosen_on_rows_that_do_not_certify(train, blobs, monkeypatch):
    states = []
    accuracies = iter([0.5, 0.9, 0.7])
    monkeypatch.setattr(Trainer, "accuracy", lambda *_: next(accuracies))
    run = train(
        keep="best", epochs=3, on_epoch=lambda epoch: states.append(copy.deepcopy(epoch.model.state_dict()))
    )
    assert run.kept_epoch() == 2
    torch.testing.assert_close(run.load_model().state_dict(), states[1], atol=0, rtol=0)
    torch.testing.assert_close(run.predict(run.split("val")), stored_logits(run, "val"), atol=1e-5, rtol=1e-5)
    rows = [int(name) for split in ("train", "tune", "val") for name in run.split(split).names]
    assert sorted(rows) == list(range(150))
    assert run.split("val").names == load_data(configure(data=str(blobs))).splits["val"].names
    assert not run.predictions_path("tune").exists()


def test_the_best_epoch_is_the_latest_of_equals_and_never_of_a_warm_up():
    history = [{"epoch": n, "tune": {"accuracy": a}} for n, a in enumerate([0.9, 0.8, 0.8, 0.7], 1)]
    assert kept_epoch(Config(keep="best"), history) == 1
    assert kept_epoch(Config(keep="best", warmup_epochs=1), history) == 3


def test_balance_finds_a_rare_class(train, tmp_path):
    # Every image is the same, so all that can be learnt is how often each class occurs.
    np.savez(path := tmp_path / "rare.npz", x=np.zeros((200, 4, 4), np.uint8), y=np.arange(200) % 10 == 0)
    settings = {
        "data": str(path),
        "loss": "ce",
        "batch_size": 200,
        "epochs": 12,
        "lr": 2.0,
        "momentum": 0.0,
        "keep": "best",
    }
    for balance, share, accuracy in ((False, 0.1, 12 / 13), (True, 0.5, 0.5)):
        run = train(str(balance), balance=balance, **settings)
        assert stored_logits(run).softmax(1)[0, 1] == pytest.approx(share, abs=0.03)
        assert run.history()[-1]["tune"]["accuracy"] == pytest.approx(accuracy, abs=0.01)


def test_a_seeded_share_of_training_labels_is_flipped_and_recorded(train, blobs):
    truth = np.load(blobs)["y_train"]
    run = Run.open(train(label_noise=0.25, keep="best", epochs=1).folder)
    wrong = {}
    for split in map(run.split, ("train", "tune", "val")):
        pairs = zip(split.names, split.labels.tolist(), strict=True)
        wrong |= {
            name: (str(label), str(truth[int(name)])) for name, label in pairs if label != truth[int(name)]
        }
    assert wrong == {each["sample"]: (each["label"], each["true_label"]) for each in run.flipped()}
    assert len(wrong) == round(0.25 * run.splits["train"]["rows"])
    assert wrong.keys() <= set(run.split("train").names)
    assert run.split("test").labels.tolist() == np.load(blobs)["y_test"].tolist()
    other = load_data(configure(data=str(blobs), label_noise=0.25, keep="best", seed=1))
    assert not torch.equal(other.splits["train"].labels, run.split("train").labels)


def test_tensorboard_and_the_callback_get_each_epoch(train, monkeypatch):
    reader = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
    seen = []
    train(epochs=1, on_epoch=lambda epoch: seen.append(epoch.figures))
    run = train(epochs=3, resume=True, tensorboard=True, on_epoch=lambda epoch: seen.append(epoch.figures))
    assert seen == run.history()
    curve = reader.EventAccumulator(str(run.folder / "tensorboard")).Reload().Scalars("ece/val")
    assert [point.step for point in curve] == [1, 2, 3]
    assert [point.value for point in curve] == pytest.approx([line["val"]["ece"] for line in seen])
    monkeypatch.setitem(sys.modules, "tensorboard", None)
    with pytest.raises(ValueError, match="pip install tensorboard"):
        train("other", tensorboard=True)


def test_the_trainer_asks_its_device_for_nothing_that_mps_lacks(blobs):
    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, operation, types, arguments, keywords=None):
            result = operation(*arguments, **keywords or {})
            files = (frame.f_code.co_filename for frame, _ in traceback.walk_stack(None))
            if next((file for file in files if file.startswith(str(training.parent))), "").startswith(
                str(training)
            ):
                used.add(operation.overloadpacket.__name__)
                used.add(getattr(result, "dtype", None))
            return result

    used = set()
    training = Path(loop.__file__).parents[1] / "training"
    settings = {"loss": "ccl-sc", "warmup_epochs": 0, "average": True, "balance": True, "flip": True}
    config = configure(data=str(blobs), **settings)
    data = load_data(config)
    trainer = loop._build_trainer(config, data, World(torch.device("cpu")))
    with Watch():
        trainer.train_epoch(0)
        trainer.validate(data.splits["val"])
        trainer.accuracy(data.splits["val"])
    assert {"convolution", torch.float32} <= used
    assert not used & {torch.float64, "scatter_reduce", "scatter_reduce_", "_assert_async"}


def test_a_target_that_rises_again_is_remembered_at_its_lowest(train, monkeypatch):
    def note(trainer, *arguments, record=loop._record):
        seen.append(trainer.method.criterion.targets.clone())
        record(trainer, *arguments)

    seen = []
    monkeypatch.setattr(loop, "_record", note)
    found = suspects(train(target_momentum=0.1), top=1000)
    lowest = torch.stack(seen).amin(0)
    assert (lowest < seen[-1]).any()
    assert [each.target for each in found] == sorted(lowest.tolist())


@pytest.mark.parametrize("mixup", [0.0, 1.0])
def test_a_smoothed_or_mixed_step_is_that_of_torchs_cross_entropy(blobs, mixup):
    config = configure(
        data=str(blobs), loss="ce", label_smoothing=0.2, mixup=mixup, shift=0, weight_decay=0.0
    )
    trainer = loop._build_trainer(config, load_data(config), World(torch.device("cpu")))
    pixels, index = next(trainer.train.batches(trainer.start_epoch(0), torch.device("cpu")))
    images = trainer.train.images(pixels)
    labels = F.one_hot(trainer.labels[index]).float()
    if mixup:
        share = trainer.mix.shares[index]
        assert 0.5 <= share.min() < 0.6 < 0.9 < share.max()
        images, labels = (
            torch.einsum("n,n...->n...", share, x) + torch.einsum("n,n...->n...", 1 - share, x.roll(64, 0))
            for x in (images, labels)
        )
    head = trainer.model.head.weight
    loss = F.cross_entropy(trainer.model(images), labels, label_smoothing=0.2)
    expected = head - config.lr * torch.autograd.grad(loss, head)[0]
    trainer.step(pixels, index)
    torch.testing.assert_close(head, expected)
    torch.testing.assert_close(trainer.loss_sum / len(index), loss)


@pytest.mark.parametrize("loss", ["socrates", "gamblers"])
def test_mixup_trains_as_on_the_oracle(train, loss):
    settings = {
        "loss": loss,
        "mixup": 0.4,
        "label_smoothing": 0.1,
        "epochs": 2,
        "warmup_epochs": 1,
        "lr": 0.02,
    }
    fused, oracle = (train(name, backend=name, **settings) for name in ("cpu", "reference"))
    torch.testing.assert_close(fused.checkpoint().tensors, oracle.checkpoint().tensors, atol=1e-3, rtol=1e-3)
