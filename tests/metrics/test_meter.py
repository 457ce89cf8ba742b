import copy
import io
import math

import pytest
import torch

import socrates_fast as sf

FIGURES = ("accuracy", "ece", "mce", "nll", "brier", "mean_idk", "ece_with_idk", "aurc", "augrc")


@pytest.fixture
def batch(device):
    logits = 3 * torch.randn(60, 11, device=device)
    labels = torch.randint(10, (60,), device=device)
    logits[torch.arange(60), labels] += 4
    return logits, labels


def filled(*batches, **settings):
    meter = sf.Meter(**{"idk": True} | settings)
    for logits, labels in batches:
        meter.update(logits, labels)
    return meter


def assert_same(meter, other, rounding=1e-12):
    """No count differs, and no total by more than rounding."""
    one = meter.compute()
    two = other.compute()
    assert one.calibration.count.tolist() == two.calibration.count.tolist()
    for name, curve in one.curves.items():
        assert curve.accepted.tolist() == two.curves[name].accepted.tolist()
        assert curve.errors.tolist() == two.curves[name].errors.tolist()
    for name in FIGURES:
        assert getattr(one, name) == pytest.approx(getattr(two, name), abs=rounding)


@pytest.mark.parametrize("seed", range(3))
def test_row_order_and_batching_change_nothing(backend, batch, seed):
    random = torch.Generator().manual_seed(seed)
    cuts = torch.randint(61, (3,), generator=random).sort().values.tolist()
    parts = torch.randperm(60, generator=random).tensor_split([0, *cuts])
    shuffled = filled(*([x[rows] for x in batch] for rows in parts), backend=backend)
    assert_same(shuffled, filled(batch, backend=backend), 1e-7)


def test_the_report_is_the_exact_one_but_for_the_curves(backend, batch):
    binned = filled(batch, backend=backend).compute()
    exact = sf.evaluate(*batch, idk=True, backend=backend)
    for name in FIGURES[:-2]:
        assert getattr(binned, name) == pytest.approx(getattr(exact, name), abs=1e-12)
    assert (binned.to_dict()["binned"], binned.to_dict()["adaptive_ece"]) == (True, None)
    assert not exact.to_dict()["binned"]
    assert "AURC at most" in str(binned)
    assert binned.aurc_bounds[0] <= exact.aurc <= binned.aurc_bounds[1]


def test_merge_adds_and_leaves_the_other_alone(backend, batch):
    halves = [filled([x[rows] for x in batch], backend=backend) for rows in (slice(25), slice(25, None))]
    merged = sf.Meter(idk=True).merge(halves[0]).merge(sf.Meter(idk=True)).merge(halves[1])
    assert_same(merged, filled(batch, backend=backend), 1e-7)
    merged.reset()
    assert [half.compute().n for half in halves] == [25, 35]


@pytest.mark.parametrize(
    "setting", [{"idk": False}, {"bins": 10}, {"resolution": 64}, {"temperature": 2}], ids=str
)
def test_only_like_meters_merge(setting):
    with pytest.raises(ValueError, match="{}={}".format(*next(iter(setting.items())))):
        filled().merge(filled(**setting))


def test_reset_and_a_report_share_nothing(backend, batch):
    meter = filled(batch, backend=backend)
    report = meter.compute()
    before = report.to_dict()
    meter.reset()
    with pytest.raises(ValueError, match="no rows"):
        meter.compute()
    meter.update(*(x[:7] for x in batch))
    assert (meter.compute().n, report.to_dict()) == (7, before)


def test_the_size_is_constant():
    def size(rows):
        file = io.BytesIO()
        torch.save(filled((torch.randn(rows, 3), torch.zeros(rows))), file)
        return file.tell()

    assert abs(size(100_000) - size(1)) < 100


def test_a_refused_batch_adds_nothing(backend, device, batch):
    meter = filled(batch, backend=backend)
    logits = batch[0].clone()
    logits[50, 3] = math.nan
    if device == "cpu":
        with pytest.raises(ValueError, match="row 110 has a NaN"):
            meter.update(logits, batch[1])
        assert_same(meter, filled(batch, backend=backend))
    else:
        meter.update(logits, batch[1])
        with pytest.raises(ValueError, match="row 110 has a NaN"):
            meter.compute()


def test_a_meter_moves_in_and_out_of_inference_mode(backend, batch):
    with torch.inference_mode():
        meter = filled(batch, backend=backend)
        assert meter.compute().n == 60
    meter.update(*batch)
    assert meter.compute().n == 120
    meter.reset()


@pytest.mark.parametrize("name", ["socrates", "sat", "warm-up", "gamblers", "focal"])
def test_every_loss_fills_a_meter_and_is_not_changed_by_it(backend, batch, name):
    def run(meter):
        criterion = {
            "socrates": lambda: sf.SocratesLoss(60, backend=backend),
            "sat": lambda: sf.SATLoss(60, backend=backend),
            "warm-up": lambda: sf.SATLoss(60, warmup_epochs=1, backend=backend),
            "gamblers": lambda: sf.GamblersLoss(backend=backend),
            "focal": lambda: sf.FocalLoss(backend=backend),
        }[name]()
        criterion.set_epoch(0)
        loss = criterion(logits, labels, torch.arange(60, device=labels.device), meter=meter)
        return loss, *torch.autograd.grad(loss, logits)

    logits, labels = batch
    idk = name != "focal"
    labels[:5] = -100
    meter = sf.Meter(idk=idk)
    logits.requires_grad_()
    torch.testing.assert_close(run(meter), run(None))
    assert_same(meter, filled((logits[5:], labels[5:]), idk=idk, backend=backend), 1e-6)


def test_a_step_that_overflowed_does_not_spoil_the_meter(backend, batch):
    logits, labels = batch
    meter = sf.Meter(idk=True)
    logits[0, 2] = math.inf
    logits[1, -1] = math.nan
    assert not sf.GamblersLoss(backend=backend)(logits, labels, meter=meter).isfinite()
    assert_same(meter, filled((logits[2:], labels[2:]), backend=backend), 1e-6)


@pytest.mark.parametrize("setting", [{"idk": False}, {"kind": "probs"}, {"temperature": 2}], ids=str)
def test_a_loss_refuses_a_meter_that_reads_logits_otherwise(setting):
    with pytest.raises(ValueError, match=r"Meter\(idk=True\) of logits at temperature 1"):
        sf.GamblersLoss()(torch.zeros(1, 3), torch.tensor([0]), meter=filled(**setting))


def test_a_copy_goes_its_own_way(backend, batch):
    meter = filled(batch, backend=backend)
    twin = copy.deepcopy(meter)
    twin.update(*batch)
    assert (meter.compute().n, twin.compute().n) == (60, 120)


@pytest.mark.gpu
def test_rows_from_two_devices():
    logits = torch.randn(60, 11)
    labels = torch.randint(10, (60,))
    meter = filled((logits[:20].cuda(), labels[:20]), (logits[20:], labels[20:]))
    assert_same(sf.Meter(idk=True, device="cuda").merge(meter), filled((logits, labels)), 1e-6)
