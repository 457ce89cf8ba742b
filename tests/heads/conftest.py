import pytest
import torch

import socrates_fast as sf


@pytest.fixture
def results():
    """Run `compute(criterion, meter)`. Return the loss, gradients, targets and meter figures."""

    def run(criterion, compute, sources, scale=1.0):
        meter = sf.Meter(idk=criterion.idk)
        loss = compute(criterion, meter)
        upstream = scale * torch.linspace(0.5, 1, loss.numel(), device=loss.device).view(loss.shape)
        learnt = [each for each in sources if each is not None and each.requires_grad]
        report = meter.compute()
        state = [criterion.targets] if hasattr(criterion, "targets") else []
        return (
            loss,
            *torch.autograd.grad(loss, learnt, upstream),
            *state,
            torch.tensor([report.n, report.nll]),
        )

    return run
