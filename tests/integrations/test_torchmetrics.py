"""The two ranks run this file as a script, and a test reads what they leave."""

import json
import os
import pickle
import sys
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

import socrates_fast as sf

torchmetrics = pytest.importorskip("torchmetrics")

from socrates_fast.integrations.torchmetrics import MeterMetric  # noqa: E402

GENERATOR = torch.Generator().manual_seed(0)
LOGITS = 2 * torch.randn(90, 4, generator=GENERATOR)
LABELS = torch.multinomial(LOGITS[:, :3].softmax(1), 1, generator=GENERATOR)[:, 0]
BATCHES = list(zip(LOGITS.split(40), LABELS.split(40), strict=True))


def assert_figures(got, rows=slice(None), **settings):
    meter = sf.Meter(**{"idk": True} | settings)
    meter.update(LOGITS[rows], LABELS[rows])
    report = meter.compute()
    assert {"accuracy", "ece", "nll", "aurc"} <= set(got)
    assert {name: float(value) for name, value in got.items()} == pytest.approx(
        {name: getattr(report, name) for name in got}, abs=1e-6
    )


def test_a_call_gives_the_batch_and_compute_gives_all():
    metric = MeterMetric(idk=True).half()
    assert_figures(metric(*BATCHES[0]), slice(40))
    metric = pickle.loads(pickle.dumps(metric))
    metric(*BATCHES[1])
    metric.update(*BATCHES[2])
    assert_figures(metric.compute())
    assert metric.report().n == 90
    metric.reset()
    assert_figures(metric(*BATCHES[2]), slice(80, None))
    assert metric.report().n == 10


def test_a_batch_of_padding_has_no_figures_and_adds_none():
    metric = MeterMetric(idk=True, class_dim=-1, ignore_index=-100)
    assert metric(LOGITS[None], torch.full((1, 90), -100))["ece"].isnan()
    metric.update(LOGITS[None], LABELS[None])
    assert_figures(metric.compute())


def test_in_a_collection():
    collection = torchmetrics.MetricCollection(
        {
            "all": MeterMetric(idk=False),
            "theirs": torchmetrics.Accuracy("multiclass", num_classes=4),
            "ours": MeterMetric(idk=False, figure="accuracy"),
            "cooled": MeterMetric(idk=False, figure="ece", temperature=2),
            "no_twos": MeterMetric(idk=False, figure="accuracy", ignore_index=2),
        }
    ).clone()
    # The first batch does not tell the last metric from the others.
    for _ in range(2):
        collection.reset()
        for rows in (LABELS != 2, LABELS == 2):
            collection.update(LOGITS[rows], LABELS[rows])
        got = collection.compute()
        assert got.pop("ours") == got.pop("theirs")
        assert got.pop("cooled") == pytest.approx(
            sf.calibration(LOGITS, LABELS, idk=False, temperature=2).ece
        )
        assert got.pop("no_twos") == pytest.approx((LOGITS.argmax(1) == LABELS)[LABELS != 2].float().mean())
        assert_figures(got, idk=False)


def test_an_unknown_figure_is_refused():
    with pytest.raises(ValueError, match="figure is 'mean_idk'; it must be one of accuracy, ece"):
        MeterMetric(idk=False, figure="mean_idk")


@pytest.mark.filterwarnings("ignore")
def test_lightning_logs_the_figure_of_the_whole_epoch():
    lightning = pytest.importorskip("lightning")

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.ece = MeterMetric(idk=True, figure="ece")

        def validation_step(self, batch):
            self.ece(*batch)
            self.log("ece", self.ece)

    trainer = lightning.Trainer(accelerator="cpu", logger=False, enable_progress_bar=False)
    module = Module()
    for batches, rows in ((BATCHES, slice(None)), (BATCHES[:1], slice(40))):
        (logged,) = trainer.validate(
            module, torch.utils.data.DataLoader(batches, batch_size=None), verbose=False
        )
        assert logged["ece"] == pytest.approx(
            sf.calibration(LOGITS[rows], LABELS[rows], idk=True).ece, abs=1e-6
        )


def test_over_two_ranks(two_ranks):
    for rank in range(2):
        alone, both, rows = json.loads((two_ranks / f"{rank}.json").read_text())
        assert_figures(alone, slice(40))
        assert_figures(both)
        assert rows == 90


if __name__ == "__main__":
    dist.init_process_group("gloo")
    rank = dist.get_rank()
    metric = MeterMetric(idk=True)
    results = []
    # At first only one rank has rows.
    for own in ([BATCHES[0]] * (rank == 0), [BATCHES[1 + rank]]):
        for batch in own:
            metric.update(*batch)
        results.append({name: value.item() for name, value in metric.compute().items()})
    Path(sys.argv[1], f"{os.environ['RANK']}.json").write_text(json.dumps([*results, metric.report().n]))
    dist.destroy_process_group()
