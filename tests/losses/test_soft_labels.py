"""Label smoothing, and the labels of mixup and cutmix."""

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close
from torchvision.transforms import v2

import socrates_fast as sf


def test_a_with_smoothing(backend, tensor, row_a):
    loss = sf.socrates_loss(row_a, tensor([0]), None, label_smoothing=0.1, backend=backend)
    assert loss.item() == pytest.approx(0.250814, abs=1e-6)


@pytest.mark.parametrize("labels", [(0.7, 0.3), (0.7, 0.3, 0.0), (0.63, 0.27, 0.1)], ids=str)
def test_a_with_a_mixed_label(backend, tensor, row_a, labels):
    t = tensor([1.0])
    assert sf.socrates_loss(row_a, tensor([labels]), None, backend=backend).item() == pytest.approx(0.298285)
    sf.socrates_loss(row_a, tensor([labels]), t, backend=backend)
    assert t.item() == pytest.approx(0.98)


def test_smoothing_at_gamma_0_is_cross_entropy(backend, device):
    logits = torch.randn(2, 9, 5, device=device, requires_grad=True)
    labels = torch.randint(9, (2, 5), device=device)
    options = {"label_smoothing": 0.2, "ignore_index": int(labels[0, 0])}
    losses = (
        sf.focal_loss(logits, labels, gamma=0, backend=backend, **options),
        F.cross_entropy(logits, labels, **options),
    )
    assert_close(*losses)
    assert_close(*(torch.autograd.grad(loss, logits) for loss in losses))


def timm_labels(labels, classes, **options):
    mixup = pytest.importorskip("timm.data.mixup")
    mixer = mixup.Mixup(0.2, 1.0, num_classes=classes, **options)
    return mixer(torch.rand(len(labels), 3, 8, 8), labels)[1]


MIXERS = {
    "torchvision mixup": lambda y, n: v2.MixUp(num_classes=n)(torch.rand(len(y), 3, 8, 8), y)[1],
    "torchvision cutmix": lambda y, n: v2.CutMix(num_classes=n)(torch.rand(len(y), 3, 8, 8), y)[1],
    "timm": lambda y, n: timm_labels(y, n),
    "timm for each sample": lambda y, n: timm_labels(y, n, mode="elem"),
}


@pytest.mark.parametrize(("mixer", "classes"), list(zip(MIXERS, (3, 150, 150, 5), strict=True)))
def test_real_mixers_at_gamma_0_give_cross_entropy(backend, device, mixer, classes):
    labels = MIXERS[mixer](torch.randint(classes, (16,)), classes).to(device)
    logits = torch.randn(16, classes, device=device, requires_grad=True)
    losses = sf.focal_loss(logits, labels, gamma=0, backend=backend), F.cross_entropy(logits, labels)
    assert_close(*losses)
    assert_close(*(torch.autograd.grad(loss, logits) for loss in losses))


def test_a_floor_on_idk_is_dropped(backend, device):
    told_of_idk = timm_labels(torch.randint(5, (8,)), 6, mode="elem").to(device)
    real = told_of_idk[:, :5] / told_of_idk[:, :5].sum(1, keepdim=True)
    logits = torch.randn(8, 6, device=device)
    assert_close(
        *(sf.gamblers_loss(logits, w, reduction="none", backend=backend) for w in (told_of_idk, real))
    )


def test_one_peak_on_a_floor_is_smoothing(any_loss, device):
    logits = torch.randn(4, 6, device=device)
    labels = torch.arange(4, device=device)
    classes = 6 - any_loss.idk
    smoothed = 0.9 * F.one_hot(labels, classes) + 0.1 / classes
    assert_close(any_loss(logits, smoothed), any_loss(logits, labels, label_smoothing=0.1))


def test_a_mixed_rows_weight_and_its_label_in_a_meter(backend, tensor):
    logits = tensor([[0.0, 2.0, 0.0, -9.0], [0.0, 2.0, 0.0, -9.0]])
    labels = tensor([[0.6, 0.3, 0.1], [0.3, 0.6, 0.1]])
    weight = tensor([1.0, 2.0, 4.0])
    meter = sf.Meter(idk=True)
    weighted = sf.GamblersLoss(weight=weight, reduction="none", backend=backend)(logits, labels, meter=meter)
    assert_close(weighted, (labels @ weight) * sf.gamblers_loss(logits, labels, reduction="none"))
    report = meter.compute()
    assert (report.accuracy, report.nll) == pytest.approx(
        (0.5, sf.evaluate(logits, tensor([0, 1]), idk=True).nll)
    )


@pytest.mark.parametrize(
    "row",
    [
        (0.5, 0.3, 0.2, 0, 0),
        (0.25, 0.25, 0.25, 0.25, 0),
        (0.3, 0.3, 0.3, 0.1, 0),
        (0.5, 0, 0, 0, 0.5),
        (0.5, 0.3, 0, 0, 0),
        (1.3, -0.1, -0.1, -0.1, 0),
        (1, 0, 0, torch.nan, 0),
    ],
    ids=str,
)
def test_any_other_soft_label_is_refused(backend, device, tensor, row):
    t = tensor([1.0, 1.0])
    arguments = torch.zeros(2, 5, device=device), tensor([(0.0, 1, 0, 0, 0), row]), t
    if device == "cpu":
        with pytest.raises(ValueError, match=r"row 1 .* one or two peaks"):
            sf.sat_loss(*arguments, ignore_index=-1, backend=backend)
    else:
        assert sf.sat_loss(*arguments, ignore_index=-1, backend=backend).isnan()
    assert t.tolist() == [1, 1]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"label_smoothing": 0.1}, "label_smoothing does not go with mixed labels"),
        ({"label_smoothing": 1.5}, "label_smoothing is 1.5"),
        ({"ignore_index": 1}, "ignore_index 1 is a class"),
    ],
)
def test_options_that_do_not_go_with_mixed_labels(options, message):
    with pytest.raises(ValueError, match=message):
        sf.focal_loss(torch.zeros(3, 3), torch.eye(3), **options)
