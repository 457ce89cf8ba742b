from functools import partial

import pytest
import torch

import socrates_fast as sf


@pytest.fixture
def tensor(device):
    return partial(torch.tensor, device=device)


@pytest.fixture
def row_a(tensor):
    """At label 0 and t = 1 the loss is 0.173287, and at γ = 0 the gradient is (−0.5, 0.3, 0.2)."""
    return tensor([[0.5, 0.3, 0.2]]).log().requires_grad_()


@pytest.fixture
def step_s(tensor):
    """The arguments of a step in which p_y is 0.5. At m = 0.9, t goes 1, 0.95, 0.905."""
    return tensor([[0.0, 0.0, -30.0]], requires_grad=True), tensor([0]), tensor([0])


@pytest.fixture(params=["paper", "authors", "sat", "gamblers", "focal"])
def any_loss(request, backend):
    """Each loss as f(logits, labels, **options). One with targets gets fresh ones, all at 0.7."""

    def call(logits, labels, **options):
        if request.param in ("gamblers", "focal"):
            return getattr(sf, f"{request.param}_loss")(logits, labels, backend=backend, **options)
        targets = torch.full_like(logits[:, 0], 0.7, dtype=torch.float32).detach().contiguous()
        if request.param == "sat":
            return sf.sat_loss(logits, labels, targets, backend=backend, **options)
        return sf.socrates_loss(logits, labels, targets, variant=request.param, backend=backend, **options)

    call.name = request.param
    call.idk = request.param != "focal"
    return call


@pytest.fixture(params=[sf.SocratesLoss, sf.SATLoss])
def stateful(request, backend):
    """Each module with running targets."""
    return partial(request.param, backend=backend)
