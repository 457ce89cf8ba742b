import pytest
import torch

import socrates_fast as sf
from socrates_fast.verification import Engine, hard_case
from socrates_fast.verification.findings import relative_error
from socrates_fast.verification.losses import check_loss, check_softmax
from socrates_fast.verification.metrics import (
    check_requested_scores,
)

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


@pytest.fixture
def launched(monkeypatch):
    """Each launch, as everything that its compiled code depends on."""
    from socrates_kernels.gpu.launch import Kernel

    launches = []
    launch = Kernel.launch

    def spy(kernel, programs, constants, *arguments):
        launches.append((kernel.name, constants, arguments[0].dtype))
        launch(kernel, programs, constants, *arguments)

    monkeypatch.setattr(Kernel, "launch", spy)
    return launches


def step(criterion, rows, columns, **options):
    logits = torch.randn(rows, columns, device=DEVICE, requires_grad=True)
    labels = torch.randint(columns - 1, (rows,), device=DEVICE)
    criterion(logits, labels, torch.arange(rows, device=DEVICE), **options).sum().backward()


@pytest.mark.parametrize(
    ("rows", "columns", "count"), [(128, 11, 2), (128, 101, 2), (129, 11, 3), (4, 1001, 3)]
)
def test_launch_counts(launched, rows, columns, count):
    step(sf.SocratesLoss(rows, backend="triton"), rows, columns)
    assert len(launched) == count


def test_a_meter_adds_one_launch_and_no_read_of_the_logits(launched):
    step(sf.SocratesLoss(8, backend="triton"), 8, 11, meter=sf.Meter(idk=True))
    assert [name for name, *_ in launched] == ["loss_rows", "bin_rows", "loss_gradient"]


def test_batch_sizes_epochs_and_losses_share_four_compiled_kernels(launched):
    weight = torch.rand(10, device=DEVICE)
    common = {"warmup_epochs": 1, "backend": "triton"}
    criteria = [
        sf.SocratesLoss(300, **common),
        sf.SATLoss(300, weight=weight, reduction="none", **common),
        sf.GamblersLoss(reduction="sum", **common),
    ]
    for criterion in criteria:
        for epoch, rows in enumerate([1, 16, 129, 256]):
            criterion.set_epoch(epoch)
            step(criterion, rows, 11)
    assert len(set(launched)) == 4


def test_every_kernel_runs_on_a_wide_row():
    logits = torch.randn(3, 1001, device=DEVICE).bfloat16()
    labels = torch.tensor([0, 500, 999], device=DEVICE)
    results = {}
    for backend, z in (("triton", logits.clone()), ("reference", logits.double())):
        criterion = sf.SocratesLoss(3, variant="authors", backend=backend)
        meter = sf.Meter(idk=True)
        loss = criterion(z.requires_grad_(), labels, torch.arange(3, device=DEVICE), meter=meter)
        (loss + sf.softmax(z, backend=backend)[:, 7].sum()).backward()
        results[backend] = (
            z.grad,
            [meter.compute().nll, sf.evaluate(z, labels, idk=True, backend=backend).ece],
        )
    assert relative_error(results["triton"][0], results["reference"][0]) < 8e-3
    assert results["triton"][1] == pytest.approx(results["reference"][1], abs=1e-6)


def test_no_launch_has_more_threads_than_hip_takes():
    """On AMD's cards a warp has 64 threads, and a launch under 2**32."""
    from socrates_kernels.gpu import launch, plans
    from socrates_kernels.interface import MEAN, LossSpec

    grids = []

    class Code:
        def __getitem__(self, grid):
            return lambda first: grids.append((first, grid[0]))

    spec = LossSpec("focal", False, MEAN, -100)
    plan = plans.plan_gradient((2**26 + 1, 33), (33, 1), (33, 1), 2, True, spec, 0.0)
    assert plan.programs * plan.constants[0].warps * 64 > 2**32
    launch._run(Code(), plan.programs, ())
    assert max(size for _, size in grids) * 1024 < 2**32
    ends = [first + size for first, size in grids]
    assert [0, *ends] == [*(first for first, _ in grids), plan.programs]


def test_a_grid_in_several_launches_gives_the_same_results(monkeypatch):
    monkeypatch.setattr("socrates_kernels.gpu.launch.MAX_PROGRAMS", 1)
    engines = [Engine("triton", DEVICE)]
    narrow = hard_case(130, 5)
    findings = [
        *check_loss(narrow, engines, "sat", mixed=True),
        *check_loss(hard_case(2, 40), engines, "sat", planar=True, per_sample=True),
        *check_loss(hard_case(1, 16391), engines, "socrates authors"),
        *check_softmax(narrow, engines),
        *check_requested_scores(narrow, engines, idk=True),
    ]
    assert [finding for finding in findings if not finding.passed] == []


def test_fusion_is_asked_for_and_the_launch_is_tritons_public_one(monkeypatch):
    from unittest.mock import MagicMock

    from socrates_kernels.gpu import GpuKernels, launch, softmax

    compiler = MagicMock()
    logits = torch.zeros(2, 3, device=DEVICE)
    monkeypatch.setattr(launch, "INTERPRETED", False)
    monkeypatch.setattr(launch, "ASTSource", MagicMock())
    monkeypatch.setattr(launch.triton, "compile", compiler)
    monkeypatch.setattr(softmax.softmax_rows, "_compiled", {})
    monkeypatch.setattr(torch.cuda, "current_device", logits.get_device)
    for _ in range(2):
        GpuKernels().softmax_forward(logits, 1.0)
    ((_, _, options),) = (call.args for call in compiler.call_args_list)
    assert options["enable_fp_fusion"] is True
    assert [call.args for call in compiler().__getitem__.call_args_list] == [((1, 1, 1),)] * 2
