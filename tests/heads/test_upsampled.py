"""`criterion.upsampled` gives what the loss gives on the enlarged logits."""

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

import socrates_fast as sf
from socrates_fast.heads import upsampled

each_backend = pytest.mark.parametrize("backend", ["reference", "cpu", "triton"], indirect=True)


@pytest.fixture(autouse=True)
def _small_bands(monkeypatch):
    """Forty pixels of five classes."""
    monkeypatch.setattr(upsampled, "CPU_BAND_BYTES", 40 * (5 * 4 + 32))
    monkeypatch.setattr(upsampled, "GPU_BAND_BYTES", 40 * (5 * 4 + 32))


def batch(small=(2, 3), large=(7, 8), device="cpu"):
    labels = torch.randint(4, (3, *large), device=device)
    labels[1, 0] = 255
    return torch.randn(3, 5, *small, device=device, requires_grad=True), labels


def enlarged(coarse, labels, align_corners=False):
    return F.interpolate(coarse, labels.shape[-2:], mode="bilinear", align_corners=align_corners)


@pytest.mark.parametrize("align_corners", [False, True])
@pytest.mark.parametrize(
    ("small", "large"),
    [((4, 3), (32, 12)), ((5, 7), (13, 50)), ((1, 1), (4, 5)), ((3, 2), (3, 2)), ((1, 2), (1, 9))],
    ids=["bands", "a line at a time", "two images at a time", "no change", "one line"],
)
def test_any_ratio_equals_torch(small, large, align_corners):
    coarse, labels = batch(small, large)
    losses = (
        sf.CrossEntropyLoss(ignore_index=255).upsampled(coarse, labels, align_corners=align_corners),
        F.cross_entropy(enlarged(coarse, labels, align_corners), labels, ignore_index=255),
    )
    assert_close(*((loss, torch.autograd.grad(loss, coarse)[0] * 100) for loss in losses))


@each_backend
@pytest.mark.parametrize(
    "options", [{"variant": "authors"}, {"reduction": "none", "label_smoothing": 0.1}], ids=["mean", "none"]
)
def test_targets_and_a_meter(results, backend, device, options):
    coarse, labels = batch(device=device)
    index = torch.tensor([4, 0, 2], device=device)
    ways = (
        lambda criterion, meter: criterion.upsampled(coarse, labels, index, meter=meter),
        lambda criterion, meter: criterion(enlarged(coarse, labels), labels, index, meter=meter),
    )
    assert_close(
        *(
            results(sf.SocratesLoss(5, ignore_index=255, backend=backend, **options), way, [coarse])
            for way in ways
        )
    )


def test_mixed_labels_and_channels_last_half_precision():
    coarse, labels = batch()
    coarse = coarse.detach().half().contiguous(memory_format=torch.channels_last).requires_grad_()
    hot = F.one_hot(labels % 255, 4).movedim(-1, 1)
    mixed = 0.7 * hot + 0.3 * hot.flip(0)
    criterion = sf.GamblersLoss()
    with torch.autocast("cpu"):
        losses = criterion.upsampled(coarse, mixed), criterion(enlarged(coarse.float(), labels), mixed)
    assert_close(*((loss, *torch.autograd.grad(1024 * loss, coarse)) for loss in losses))


def test_no_images():
    coarse, labels = batch()
    loss = sf.GamblersLoss().upsampled(coarse[:0], labels[:0])
    assert loss == 0
    assert not torch.autograd.grad(loss, coarse)[0].any()


@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_compiled(reduction):
    criterion = sf.SocratesLoss(None, ignore_index=255, reduction=reduction)
    torch.compiler.reset()
    compiled = torch.compile(criterion.upsampled, fullgraph=True, backend="aot_eager")
    for large in (7, 8), (9, 5):  # The second compiles for any size.
        coarse, labels = batch(large=large)
        losses = compiled(coarse, labels), criterion.upsampled(coarse, labels)
        assert_close(*((loss, *torch.autograd.grad(loss.sum(), coarse)) for loss in losses))


def test_a_meter_takes_a_coarse_map_and_names_a_faulty_pixel():
    coarse, labels = batch()
    fused = sf.Meter(idk=True, ignore_index=255)
    whole = sf.Meter(idk=True, ignore_index=255)
    fused.update_upsampled(coarse, labels.numpy(), align_corners=True)
    whole.update(enlarged(coarse, labels, True), labels)
    labels[2, 6, 1] = 9
    with pytest.raises(ValueError, match=r"label 9 in position \(2, 6, 1\)"):
        fused.update_upsampled(coarse, labels)
    with pytest.raises(ValueError, match=r"label 9 in position \(2, 6, 1\)"):
        sf.GamblersLoss(ignore_index=255).upsampled(coarse, labels)
    assert_close(*([x.n, x.ece, x.nll] for x in (fused.compute(), whole.compute())), atol=1e-6, rtol=0)


@pytest.mark.parametrize(
    ("labels", "message"),
    [
        ((3, 8, 2), "labels are 8×2, which is smaller than the logits' 2×3"),
        ((3, 8), r"labels \(3, 8\); upsampling takes"),
        ((2, 8, 8), r"labels must have shape \(3, 8, 8\)"),
    ],
)
def test_the_cause_is_named(labels, message):
    with pytest.raises(ValueError, match=message):
        sf.GamblersLoss().upsampled(batch()[0], torch.zeros(labels, dtype=torch.int64))
