"""The metrics of tokens and pixels are those of their rows."""

import pytest
import torch
from torch.testing import assert_close

import socrates_fast as sf


@pytest.fixture(params=[1, -1], ids=["pixels", "tokens"])
def positions(request, device):
    """Logits, labels of which some are 255 and hold NaN, class_dim, and the rows and labels that count."""
    last = 3 * torch.randn(2, 5, 7, 4, device=device)
    labels = torch.randint(3, (2, 5, 7), device=device)
    labels[:, ::2, 1] = 255
    last[labels == 255] = torch.nan
    return (
        last.movedim(-1, request.param).contiguous(),
        labels,
        request.param,
        last[labels != 255],
        labels[labels != 255],
    )


def test_every_metric(backend, positions):
    logits, labels, class_dim, rows, counted = positions

    def figures(z, y, **options):
        options |= {"idk": True, "backend": backend}
        meter = sf.Meter(**options)
        meter.update(z, y)
        report = sf.evaluate(z, y, **options)
        curves = [
            sf.risk_coverage(z, y, **options, **own) for own in ({"score": "pnorm"}, {"resolution": 64})
        ]
        areas = [curve.aurc for curve in curves]
        return [
            report.n,
            report.nll,
            report.aurc,
            meter.compute().brier,
            sf.calibration(z, y, **options).ece,
            *areas,
        ]

    expected = figures(rows, counted)
    assert figures(logits, labels, class_dim=class_dim, ignore_index=255) == pytest.approx(expected, abs=1e-6)


def test_scores_have_the_labels_shape(backend, positions):
    logits, labels, class_dim, rows, _ = positions
    options = {"idk": True, "pnorm": True, "backend": backend}
    found = sf.scores(logits.nan_to_num(), class_dim=class_dim, **options)
    expected = sf.scores(rows, **options)
    assert_close([field[labels != 255] for field in (*found, found.pnorm)], [*expected, expected.pnorm])


def test_a_fault_names_its_position(backend, positions):
    logits, labels, class_dim, _, _ = positions
    options = {"idk": True, "class_dim": class_dim, "backend": backend}
    with pytest.raises(ValueError, match=r"label 255 in position \(0, 0, 1\).*ignore_index"):
        sf.calibration(logits.nan_to_num(), labels, **options)
    with pytest.raises(ValueError, match="every label is ignore_index"):
        sf.calibration(logits, torch.full_like(labels, 255), ignore_index=255, **options)
    labels[1, 2, 1] = 0
    with pytest.raises(ValueError, match=r"position \(1, 2, 1\) has a NaN"):
        sf.calibration(logits, labels, ignore_index=255, **options)


def test_tokens_with_the_default_class_dim_name_the_way_out():
    with pytest.raises(ValueError, match="class_dim=-1"):
        sf.evaluate(torch.zeros(2, 7, 5), torch.zeros(2, 7), idk=True)


def test_a_loss_and_its_meter_must_ignore_the_same_label():
    with pytest.raises(ValueError, match="ignore_index=1 and the loss -100"):
        sf.FocalLoss()(torch.zeros(2, 3), torch.arange(2), meter=sf.Meter(idk=False, ignore_index=1))


def test_pnorm(backend, device):
    rows = torch.tensor([[2.0, 0, 1, -torch.inf, 50], [7, 7, 7, 7, 0], [3, 0, 0, 0, 0]], device=device)
    found = sf.scores(rows, idk=True, pnorm=True, temperature=3, backend=backend)
    assert found.pnorm.tolist() == pytest.approx([2**-0.2, 0, 3 / (3**5 + 3) ** 0.2], abs=1e-6)
    with pytest.raises(ValueError, match="only on request"):
        sf.scores(rows, idk=True).key("pnorm")
    with pytest.raises(ValueError, match="constant for 2 classes"):
        sf.scores(rows[:, :3], idk=True, pnorm=True)


def test_intervals_draw_whole_samples():
    """Fifty copies of each row tell no more than the row does."""
    logits = torch.randn(40, 3)
    labels = torch.randint(3, (40,))
    rows = sf.evaluate(logits, labels, idk=False, bootstrap=50)
    pixels = sf.evaluate(
        logits[..., None].repeat(1, 1, 50), labels[:, None].repeat(1, 50), idk=False, bootstrap=50
    )
    assert (rows.samples, pixels.samples, pixels.n) == (None, 40, 2000)
    assert pixels.intervals["accuracy"] == pytest.approx(rows.intervals["accuracy"])
