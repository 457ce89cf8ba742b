"""Bad input is refused with its cause, and before anything has changed."""

import math

import pytest
import torch

import socrates_fast as sf


def refused(call, device, message, t):
    """On a GPU there is no sync to raise from, so the loss is NaN. Either way `t` is untouched."""
    before = t.clone()
    if device == "cpu":
        with pytest.raises(ValueError, match=message):
            call()
    else:
        assert call().isnan()
    assert torch.equal(t, before)


@pytest.mark.parametrize("label", [-1, 2, 3, -101, 2**32, -(2**32), 2**63 - 1, -(2**63)])
@pytest.mark.parametrize("rows", [3, 300])
def test_a_label_out_of_range(backend, device, label, rows):
    logits = torch.zeros(rows, 3, device=device)
    t = torch.ones(rows, device=device)
    labels = torch.zeros(rows, dtype=torch.int64, device=device)
    labels[-2] = label
    message = f"label {label} in row {rows - 2} is {'the idk column' if label == 2 else 'out of range'}"
    refused(lambda: sf.socrates_loss(logits, labels, t, backend=backend), device, message, t)


def test_each_loss_knows_its_last_label(any_loss, device, tensor, row_a):
    last = 1 if any_loss.idk else 2
    assert any_loss(row_a, tensor([last])).isfinite()
    refused(lambda: any_loss(row_a, tensor([last + 1])), device, f"label {last + 1} in row 0", tensor([]))


@pytest.mark.parametrize("index", [-1, 4, 2**32, 2**61, -(2**63)])
def test_an_index_outside_the_targets(backend, device, tensor, row_a, index):
    memory = torch.ones(12, device=device)

    def call():
        return sf.sat_loss(
            row_a.expand(2, 3), tensor([0, 0]), memory[4:8], tensor([1, index]), backend=backend
        )

    refused(call, device, rf"index {index} in row 1 .* \[0, 4\)", memory)


def test_no_targets_to_index(backend, device, tensor, row_a):
    empty = torch.ones(0, device=device)
    with pytest.raises(ValueError, match=r"targets"):
        sf.sat_loss(row_a, tensor([0]), empty, tensor([0]), backend=backend)


def test_a_refused_batch_leaves_the_meter_alone(backend, device, tensor, row_a):
    if device != "cpu":
        pytest.skip("a GPU refuses nothing")
    meter = sf.Meter(idk=True)
    criterion = sf.SocratesLoss(2, backend=backend)
    criterion(row_a, tensor([0]), tensor([0]), meter=meter)
    with pytest.raises(ValueError, match="index 2"):
        criterion(row_a.expand(2, 3), tensor([0, 0]), tensor([1, 2]), meter=meter)
    assert meter.compute().n == 1


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"labels": torch.full((2, 3), 1 / 3)}, "soft labels"),
        ({"labels": torch.zeros(2)}, "labels must be integers"),
        ({"labels": torch.zeros(2, dtype=torch.bool)}, "labels must be integers"),
        ({"labels": torch.zeros(2, 1, dtype=torch.int64)}, r"labels must have shape \(2,\)"),
        ({"labels": torch.zeros(1, dtype=torch.int64)}, r"labels must have shape \(2,\)"),
        ({"labels": [0, 1]}, "labels must be a tensor"),
        ({"labels": torch.zeros(2, dtype=torch.int64, device="meta")}, "device.*labels on meta"),
        ({"logits": torch.zeros(2, 3, 4)}, r"labels must have shape \(2, 4\), not \(2,\)"),
        ({"logits": torch.zeros(3)}, "2-D"),
        ({"logits": torch.zeros(2, 1)}, "1 columns"),
        ({"logits": torch.zeros(2, 3, dtype=torch.int64)}, "floating-point"),
        ({"index": torch.zeros(3, dtype=torch.int64)}, r"index must have shape \(2,\)"),
        ({"index": torch.zeros(2)}, "index must be integers"),
        ({"index": torch.zeros(2, dtype=torch.int64, device="meta")}, "device.*index on meta"),
        ({"index": None}, "4 targets for 2 rows"),
        ({"targets": torch.ones(4, dtype=torch.float16)}, "float32"),
        ({"targets": torch.ones(4, 1)}, "1-D"),
        ({"targets": torch.ones(4, requires_grad=True)}, "no gradient"),
        ({"targets": torch.ones(4, device="meta")}, "device.*targets on meta"),
        ({"weight": torch.ones(3)}, r"expected \(2,\)"),
        ({"weight": torch.ones(2, device="meta")}, "device.*weight on meta"),
        ({"weight": torch.ones(2, requires_grad=True)}, "weight requires a gradient"),
        ({"gamma": -0.1}, "gamma is -0.1"),
        ({"gamma": math.nan}, "gamma is nan"),
        ({"momentum": 0}, "momentum is 0"),
        ({"momentum": 1.5}, "momentum is 1.5"),
        ({"momentum": math.nan}, "momentum is nan"),
        ({"variant": "theirs"}, "variant is 'theirs'"),
        ({"reduction": "avg"}, "reduction is 'avg'"),
        ({"ignore_index": 1.5}, "ignore_index is 1.5"),
        ({"backend": "cuda"}, "backend is 'cuda'"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_the_cause_is_named(backend, device, change, message):
    labels, index = torch.tensor([[0, 1], [3, 2]])
    sound = {"logits": torch.zeros(2, 3), "labels": labels, "targets": torch.ones(4), "index": index}
    arguments = {
        name: value.to(device) if isinstance(value, torch.Tensor) and value.is_cpu else value
        for name, value in (sound | {"backend": backend} | change).items()
    }
    with pytest.raises((ValueError, TypeError), match=message):
        sf.socrates_loss(**arguments)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: sf.SocratesLoss(0), "num_samples is 0"),
        (lambda: sf.SocratesLoss(2.5), "num_samples is 2.5"),
        (lambda: sf.SocratesLoss(4, gamma=-1), "gamma"),
        (lambda: sf.SocratesLoss(4, backend="gpu"), "backend"),
        (lambda: sf.SATLoss(4, momentum=2), "momentum"),
        (lambda: sf.SATLoss(4, warmup_epochs=-1), "warmup_epochs"),
        (lambda: sf.SATLoss(4).set_epoch(-1), "epoch is -1"),
        (lambda: sf.GamblersLoss(reward=0), "reward"),
        (lambda: sf.FocalLoss(reduction=None), "reduction"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_module_checks_its_options_when_made(make, message):
    with pytest.raises(ValueError, match=message):
        make()


@pytest.mark.parametrize("name", ["cpu", "triton"])
def test_a_backend_asked_for_by_name_never_falls_back(name):
    logits = torch.zeros(1, 3, dtype=torch.float64)
    with pytest.raises(ValueError, match=f"{name} backend cannot run.*float64"):
        sf.focal_loss(logits, torch.tensor([0]), backend=name)
    assert sf.backend_for(logits) == "reference"
    assert sf.focal_loss(logits, torch.tensor([0])).dtype == torch.float64


@pytest.mark.parametrize("backend", ["cpu", "triton"], indirect=True)
@pytest.mark.parametrize("disguise", [torch.Tensor.to_sparse, torch.Tensor.to_sparse_csr], ids=["coo", "csr"])
@pytest.mark.filterwarnings("ignore:Sparse")
def test_logits_with_no_plain_memory_never_reach_a_kernel(backend, device, tensor, disguise):
    logits = disguise(torch.eye(2, 300, device=device))
    labels = tensor([0, 1])
    for call in (
        lambda: sf.focal_loss(logits, labels, backend=backend),
        lambda: sf.softmax(logits, backend=backend),
        lambda: sf.evaluate(logits, labels, idk=True, backend=backend),
    ):
        with pytest.raises((ValueError, TypeError, RuntimeError)):
            call()
