"""The running targets, and the modules that own them."""

import copy
import io
import math

import pytest
import torch
from pytest import approx  # noqa: PT013
from torch import nn
from torch.testing import assert_close

import socrates_fast as sf

INF = math.inf
NAN = math.nan


def test_two_steps(stateful, step_s):
    criterion = stateful(2)
    seen = []
    for _ in range(2):
        criterion(*step_s).backward()
        seen += criterion.targets.tolist()
    assert seen == approx([0.95, 1, 0.905, 1])


def test_the_target_moves_first_and_is_then_used(backend, tensor, row_a):
    loss = sf.SATLoss(1, momentum=0.5, backend=backend)(row_a, tensor([0]), tensor([0]))
    t = 0.5 + 0.5 * (0.5 / 0.8)
    assert loss.item() == approx(-t * math.log(0.5) - (1 - t) * math.log(0.2))


@pytest.mark.parametrize(("variant", "source"), [("paper", 0.5), ("authors", 0.5 / 0.8)])
def test_each_variant_has_its_source(backend, tensor, row_a, variant, source):
    criterion = sf.SocratesLoss(1, variant=variant, backend=backend)
    criterion(row_a, tensor([0]), tensor([0]))
    assert criterion.targets.item() == approx(0.9 + 0.1 * source)


def test_training_needs_an_index(stateful, step_s):
    with pytest.raises(ValueError, match="WithIndex"):
        stateful(1)(*step_s[:2])


def test_a_warm_up_needs_an_epoch(stateful, backend, step_s):
    for criterion in stateful(1, warmup_epochs=1), sf.GamblersLoss(warmup_epochs=1, backend=backend):
        with pytest.raises(ValueError, match="set_epoch"):
            criterion(*step_s)


def test_the_warm_up_of_each_loss(backend, tensor, row_a):
    options = {"warmup_epochs": 2, "backend": backend}
    zero = tensor([0])
    socrates = sf.SocratesLoss(1, **options)
    sat = sf.SATLoss(1, **options)
    gamblers = sf.GamblersLoss(**options)
    for criterion in socrates, sat, gamblers:
        criterion.set_epoch(1)
    assert socrates(row_a, zero, zero).item() == approx(0.173287, abs=1e-6)
    for criterion in sat, gamblers:
        loss = criterion(row_a, zero, zero)
        assert loss.item() == approx(-math.log(0.625))
        assert torch.autograd.grad(loss, row_a)[0][0].tolist() == approx([-0.375, 0.375, 0], abs=1e-6)
    assert socrates.targets.item() == sat.targets.item() == 1

    for criterion in socrates, sat, gamblers:
        criterion.set_epoch(2)
        loss = criterion(row_a, zero, zero)
    assert loss.item() == approx(-math.log(0.5 + 0.2 / 2.2))
    assert [socrates.targets.item(), sat.targets.item()] == approx([0.95, 0.9625])


@pytest.mark.parametrize("mode", ["no_grad", "inference_mode", "eval"])
def test_validation_takes_t_as_1_and_moves_nothing(stateful, step_s, mode):
    criterion = stateful(1)
    fresh = stateful(1, momentum=1)(*step_s)
    criterion(*step_s)
    criterion.train(mode != "eval")
    with torch.enable_grad() if mode == "eval" else getattr(torch, mode)():
        assert criterion(*step_s) == criterion(*step_s[:2]) == fresh
    assert criterion.targets.item() == approx(0.95)
    criterion.train()(*step_s).backward()
    assert criterion.targets.item() == approx(0.905)


def test_a_cast_of_the_parent_does_not_round_the_targets(backend, device, tensor):
    parent = nn.ModuleDict({"loss": sf.SocratesLoss(1, momentum=0.999, backend=backend)})
    parent.to(device).half().double().to(torch.bfloat16)
    logits = tensor([[0.0, 0.0, -30.0]], dtype=torch.bfloat16)
    zero = tensor([0])
    for _ in range(100):
        parent.loss(logits, zero, zero)
    assert parent.loss.targets.dtype == torch.float32
    assert parent.loss.targets.item() == approx(0.952396, abs=1e-6)


@pytest.mark.parametrize(
    "row",
    [(INF, 0, 0), (0, INF, 0), (0, 0, INF), (NAN, 0, 0), (0, NAN, 0), (0, 0, NAN), (-INF, 0, 0), (-INF,) * 3],
    ids=str,
)
def test_a_non_finite_row_reaches_the_gradient_but_not_the_targets(stateful, tensor, step_s, row):
    criterion = stateful(2)
    logits = tensor([row, (0, 0, -30)], requires_grad=True)
    loss = criterion(logits, tensor([0, 0]), tensor([0, 1]))
    loss.backward()
    assert not loss.isfinite()
    assert not logits.grad[0].isfinite().all()
    criterion(*step_s)
    assert criterion.targets.tolist() == approx([0.95, 0.95])


@pytest.mark.parametrize("value", [INF, NAN])
@pytest.mark.parametrize("width", [11, 259, 2051])
def test_a_non_finite_logit_is_found_in_any_column(any_loss, backend, device, tensor, width, value):
    if backend == "triton" and width > 11 and any_loss.name != "authors":
        pytest.skip("the losses share the scan")
    logits = torch.randn(4, width, device=device)
    logits[[0, 1, 2], [1, width // 2, width - 1]] = value
    loss = any_loss(logits.requires_grad_(), tensor([3] * 4), reduction="none")
    loss.sum().backward()
    assert loss.isfinite().tolist() == logits.grad.isfinite().all(1).tolist() == [False, False, False, True]


@pytest.mark.parametrize("copies", [1, 600])
def test_rows_of_one_index_all_read_the_old_target(backend, device, tensor, copies):
    logits = tensor([[0.5, 0.3, 0.2], [0.1, 0.7, 0.2]]).log().repeat(copies, 1)
    zeros = tensor([0] * 2 * copies)
    t = tensor([1.0])
    loss = sf.socrates_loss(logits, zeros, t, zeros, reduction="none", backend=backend)
    assert_close(loss, sf.reference.socrates_loss(logits, zeros, torch.ones_like(loss), reduction="none"))
    assert t.item() == approx(0.91) or (device != "cpu" and t.item() == approx(0.95))


def test_an_ignored_or_non_finite_duplicate_does_not_undo_an_update(backend, tensor):
    logits = tensor([[0, 0, -30], [5, 0, 0], [NAN, 0, 0]])
    t = tensor([1.0])
    sf.socrates_loss(logits, tensor([0, -100, 0]), t, tensor([0, 0, 0]), backend=backend)
    assert t.item() == approx(0.95)


def test_state_dict_resumes_the_targets_and_the_epoch(stateful, step_s):
    first = stateful(1, warmup_epochs=3)
    second = stateful(1, warmup_epochs=3)
    file = io.BytesIO()
    first.set_epoch(3)
    first(*step_s)
    torch.save(nn.Sequential(first).state_dict(), file)
    nn.Sequential(second).load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True))
    second(*step_s)
    assert [first.targets.item(), second.targets.item()] == approx([0.95, 0.905])


def test_a_state_of_another_size_names_both(stateful):
    with pytest.raises(RuntimeError, match=r"\b7\b.*\b12\b"):
        stateful(12).load_state_dict(stateful(7).state_dict())


def test_a_state_without_targets_is_not_taken_silently():
    with pytest.raises(RuntimeError, match=r"Missing.*targets"):
        sf.SocratesLoss(3).load_state_dict({})


def test_a_copy_has_targets_of_its_own(stateful, step_s):
    criterion = stateful(1)
    criterion(*step_s)
    twin = copy.deepcopy(criterion)
    twin(*step_s)
    assert [criterion.targets.item(), twin.targets.item()] == approx([0.95, 0.905])


def test_an_option_can_change_between_steps(backend, step_s):
    criterion = sf.SocratesLoss(1, backend=backend)
    criterion(*step_s)
    criterion.momentum = 1.0
    criterion.gamma = 0.0
    criterion.reduction = "none"
    with torch.no_grad():
        assert criterion(*step_s).tolist() == approx([math.log(2)])
    criterion(*step_s)
    assert criterion.targets.item() == approx(0.95)
