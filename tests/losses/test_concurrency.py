"""Python threads and forked workers. The C++ kernels release the interpreter lock, and use OpenMP."""

import multiprocessing
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch.testing import assert_close
from torch.utils.data import DataLoader

import socrates_fast as sf


@pytest.fixture(autouse=True)
def _two_threads():
    before = torch.get_num_threads()
    torch.set_num_threads(2)
    yield
    torch.set_num_threads(before)


def in_threads(work, tasks):
    with ThreadPoolExecutor(4) as pool:
        return list(pool.map(work, tasks))


def everything(logits, backend="auto"):
    index = torch.arange(len(logits), device=logits.device)
    logits = logits.detach().requires_grad_()
    criterion = sf.SocratesLoss(len(logits), backend=backend)
    labels = index % 2
    loss = criterion(logits, labels, index)
    report = sf.evaluate(logits, labels, idk=True, backend=backend)
    return loss.detach(), *torch.autograd.grad(loss, logits), criterion.targets, report.ece, report.aurc


def test_threads_get_the_bits_that_one_gets(backend, device):
    shapes = [(2000, 11), (300, 301), (7, 3), (64, 33)] * 3 if backend == "cpu" else [(9, 11), (7, 3), (5, 4)]
    batches = [torch.randn(shape, device=device) for shape in shapes]
    alone = [everything(batch, backend) for batch in batches]
    assert_close(in_threads(lambda batch: everything(batch, backend), batches), alone, rtol=0, atol=0)


@pytest.mark.parametrize(
    "ways", [["update"], ["loss"], ["loss", "update_linear", "loss", "linear"]], ids=" and ".join
)
def test_threads_share_a_meter(ways):
    meter = sf.Meter(idk=True, bins=2000, resolution=20_000 if len(ways) > 1 else 1)
    criterion = sf.GamblersLoss()
    logits = torch.randn(4000, 3)
    labels = torch.zeros(4000, dtype=torch.int64)

    fill = {
        "update": lambda: meter.update(logits, labels),
        "loss": lambda: criterion(logits, labels, meter=meter),
        "update_linear": lambda: meter.update_linear(logits, torch.eye(3), labels),
        "linear": lambda: criterion.linear(logits, torch.eye(3), labels, meter=meter),
    }

    def work(thread):
        for _ in range(100):
            fill[ways[thread % len(ways)]]()

    in_threads(work, range(4))
    report = meter.compute()
    assert [report.n, *(curve.n for curve in report.curves.values())] == [4 * 100 * 4000] * 4


def test_threads_share_a_criterion():
    criterion = sf.SocratesLoss(400)
    logits = torch.tensor([[0.0, 0.0, -30.0]] * 100)

    def work(index):
        for _ in range(20):
            criterion(logits, torch.zeros_like(index), index)

    in_threads(work, torch.arange(400).view(100, 4).T)
    assert_close(criterion.targets, torch.full((400,), 0.5 + 0.5 * 0.9**20))


@pytest.mark.skipif("fork" not in multiprocessing.get_all_start_methods(), reason="needs fork")
@pytest.mark.filterwarnings("ignore:.*fork")
def test_forked_workers_after_the_parent_has_used_its_threads():
    batches = [torch.randn(3000, 11), torch.randn(300, 301)]
    expected = [everything(batch) for batch in batches]

    def in_worker(logits):
        # Autograd refuses to run in a fork of a process that has used it on a GPU, so only the forward runs.
        labels = torch.arange(len(logits)) % 2
        loss = sf.socrates_loss(logits, labels, torch.ones(len(logits)))
        return loss, sf.evaluate(logits, labels, idk=True).ece

    options = {"num_workers": 2, "multiprocessing_context": "fork", "timeout": 120}
    found = list(DataLoader(batches, batch_size=None, collate_fn=in_worker, **options))
    assert_close(found, [(each[0], each[3]) for each in expected])


def test_threads_that_store_millions_of_targets_keep_the_last_of_equal_indices():
    logits = torch.randn(10_000, 3)
    labels = torch.randint(2, (10_000,)).index_fill(0, torch.arange(0, 10_000, 7), -100)
    index = 1000 * torch.randint(3000, (10_000,))
    targets = torch.ones(3_000_000)
    expected = targets.double()
    sf.sat_loss(logits, labels, targets, index)
    sf.reference.sat_loss(logits.double(), labels, expected, index)
    assert_close(targets, expected.float())


def test_the_thread_count_changes_no_row_and_leaves_subnormals_on():
    logits = torch.randn(3000, 11)
    two = everything(logits)
    torch.set_num_threads(1)
    one = everything(logits)
    assert_close(one[1:3], two[1:3], rtol=0, atol=0)
    assert_close(one, two)
    torch.set_num_threads(2)
    assert (torch.full((100_000,), 1e-38) / 100).all()
