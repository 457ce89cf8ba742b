"""The oracle against what does not depend on it: the definitions typed out, the authors' code and torch."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

import socrates_fast as sf
from socrates_fast import reference
from socrates_fast.verification import relative_error

EXACT = {"rtol": 1e-9, "atol": 1e-12}


@pytest.fixture
def batch():
    logits = 2 * torch.randn(40, 6, dtype=torch.float64)
    return logits.requires_grad_(), torch.randint(5, (40,)), torch.rand(40, dtype=torch.float64)


def by_definition(name, z, y, t, gamma, momentum, reward):
    """One row's loss and new target, with no care for rounding."""
    p = z.softmax(0)
    q = z[:-1].softmax(0)
    if name == "gamblers":
        return -(p[y] + p[-1] / reward).log(), t
    if name == "focal":
        return -((1 - p[y]) ** gamma) * p[y].log(), t
    t = momentum * t + (1 - momentum) * (p[y] if name == "paper" else q[y]).detach()
    if name == "sat":
        return -(t * p[y].log() + (1 - t) * p[-1].log()), t
    alpha = max(p[j] for j in range(len(z)) if j != y) - p[-1]
    alpha = alpha.detach() if name == "paper" else alpha
    return -((1 - p[y]) ** gamma) * (t * p[y].log() + alpha * (1 - t) * p[-1].log()), t


@pytest.mark.parametrize(("gamma", "momentum", "reward"), [(2, 0.9, 2.2), (0.5, 0.3, 7.0), (0, 1, 0.5)])
@pytest.mark.parametrize("name", ["paper", "authors", "sat", "gamblers", "focal"])
def test_each_loss_is_its_definition(batch, name, gamma, momentum, reward):
    logits, labels, t = batch
    rows = [by_definition(name, *row, gamma, momentum, reward) for row in zip(*batch, strict=True)]
    expected, expected_t = map(torch.stack, zip(*rows, strict=True))
    if name == "gamblers":
        loss = reference.gamblers_loss(logits, labels, reward=reward, reduction="none")
    elif name == "focal":
        loss = reference.focal_loss(logits, labels, gamma=gamma, reduction="none")
    elif name == "sat":
        loss = reference.sat_loss(logits, labels, t, momentum=momentum, reduction="none")
    else:
        loss = reference.socrates_loss(
            logits, labels, t, gamma=gamma, momentum=momentum, variant=name, reduction="none"
        )
    assert_close((loss, t), (expected, expected_t), **EXACT)
    assert_close(*(torch.autograd.grad(each.sum(), logits) for each in (loss, expected)), **EXACT)


@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
def test_at_gamma_0_it_is_cross_entropy(batch, reduction):
    logits, labels, _ = batch
    weight = torch.rand(6, dtype=torch.float64)
    options = {"ignore_index": 2, "reduction": reduction}
    expected = F.cross_entropy(logits, labels, weight, **options)
    (gradient,) = torch.autograd.grad(expected.sum(), logits)
    for loss in (
        reference.focal_loss(logits, labels, gamma=0, weight=weight, **options),
        reference.socrates_loss(logits, labels, None, gamma=0, weight=weight[:5], **options),
        reference.sat_loss(logits, labels, None, weight=weight[:5], **options),
    ):
        assert_close((loss, *torch.autograd.grad(loss.sum(), logits)), (expected, gradient), **EXACT)


def test_the_papers_examples():
    p = torch.tensor([[0.9, 0.02, 0.08], [0.5, 0.3, 0.2], [0.5, 0.2, 0.3]], dtype=torch.float64)
    t = p.new_tensor([0.9, 0.5, 0.5])
    labels = torch.tensor([0, 0, 0])
    loss = reference.socrates_loss(p.log(), labels, t, momentum=1, reduction="none")
    assert loss.tolist() == pytest.approx([0.00094824, 0.10676137, 0.08664340], abs=5e-9)


# Three visits to sample 34, whose label is 7, in a run of the authors' code (sandruskyi/SocratesLoss, commit
# b2ec9ac) in float64, at gamma 2 and momentum 0.9. Each has the float32 logits that went in, the gradient of
# a mean over 32 rows at the columns 0, 1, 6, 7 and idk, and the target after the step.
# fmt: off
AUTHORS_STEPS = [
    ([2.1070235, -0.8571606, -2.603435, -1.2633106, 1.197874, 2.693627, 2.976395, 1.5270479, -3.1223543,
      -0.5699617, -0.036820687],
     [0.00510186129, 0.000263269074, 0.0156957122, -0.0324759043, -0.000412299363], 0.9088661435),
    ([0.07206777, 0.38050735, -0.6402527, 1.844326, -2.5973141, -0.20075123, 3.4074538, 0.2153465,
      -0.17395902, 1.8812733, -0.3691645],
     [0.00041683315, 0.000567434659, 0.0255359404, -0.0291872163, -0.00320727655], 0.8205049591),
    ([-1.0172087, 5.491855, 3.3585024, 1.9730953, -0.92794096, -1.7859075, 3.1550746, 1.4347174, -1.6179758,
      -3.273485, -3.695379],
     [-3.03351437e-05, 0.0384783775, -0.00196764011, -0.0271472565, -0.0062511499], 0.7398199927),
]
# fmt: on


def test_each_backend_follows_one_sample_through_the_authors_code(backend, device):
    dtype, tolerance = (torch.float64, 1e-8) if backend == "reference" else (torch.float32, 1e-5)
    t = torch.ones(1, dtype=dtype, device=device)
    label = torch.tensor([7], device=device)
    for row, gradient, target in AUTHORS_STEPS:
        logits = torch.tensor([row]).to(device, dtype).requires_grad_()
        (sf.socrates_loss(logits, label, t, variant="authors", backend=backend) / 32).backward()
        assert logits.grad[0, [0, 1, 6, 7, 10]].tolist() == pytest.approx(gradient, abs=tolerance / 32)
        assert t.item() == pytest.approx(target, abs=tolerance)


def replay_the_authors(folder, function, dtype, device="cpu"):
    """Yield the errors of the loss, the gradient and the targets at each step of their code."""
    with np.load(folder / "authors-loss.npz") as file:
        steps = {name: torch.from_numpy(array).to(device) for name, array in file.items()}
    options = {"gamma": steps["gamma"].item(), "momentum": steps["momentum"].item(), "variant": "authors"}
    t = torch.ones_like(steps["targets"][0], dtype=dtype)
    for step, logits in enumerate(steps["logits"].to(dtype)):
        loss = function(logits.requires_grad_(), steps["labels"][step], t, steps["index"][step], **options)
        found = {"loss": loss, "grad": torch.autograd.grad(loss, logits)[0], "targets": t}
        yield from (relative_error(value, steps[name][step]) for name, value in found.items())


def test_the_oracle_reproduces_the_authors_code(shared_data):
    assert max(replay_the_authors(shared_data, reference.socrates_loss, torch.float64)) < 1e-12


def test_each_backend_reproduces_the_authors_code(shared_data, backend, device):
    def function(*arguments, **options):
        return sf.socrates_loss(*arguments, **options, backend=backend)

    assert max(replay_the_authors(shared_data, function, torch.float32, device)) < 1e-5


def test_the_oracle_has_a_second_derivative(batch):
    logits, labels, t = (x[:4] for x in batch)
    options = {"momentum": 1, "variant": "authors"}
    assert torch.autograd.gradgradcheck(lambda z: reference.socrates_loss(z, labels, t, **options), logits)


def test_softmax_is_torchs(batch):
    logits = batch[0]
    upstream = torch.randn_like(batch[0])
    results = reference.softmax(logits, temperature=0.7), (logits / 0.7).softmax(1)
    assert_close(*results, **EXACT)
    assert_close(*(torch.autograd.grad(p, logits, upstream) for p in results), **EXACT)


@pytest.mark.parametrize("idk", [True, False])
def test_each_score_is_its_definition(batch, idk):
    logits = batch[0].detach()
    labels = batch[1]
    rows = reference.row_scores(logits, labels, idk=idk, temperature=1.3)
    q = (logits[:, : 6 - idk] / 1.3).softmax(1)
    p_u = (logits / 1.3).softmax(1)[:, -1] * idk
    first, second = q.topk(2).values.T
    expected = {
        "prediction": q.argmax(1),
        "correct": q.argmax(1) == labels,
        "confidence": first,
        "confidence_key": first.logit(),
        "gap_key": (first - second).logit(),
        "idk_key": (1 - p_u).logit(),
        "nll": F.nll_loss(q.log(), labels, reduction="none"),
        "brier": (q - F.one_hot(labels, 6 - idk)).square().sum(1),
        "p_idk": p_u,
    }
    assert_close(rows._asdict(), expected, **EXACT)
