"""Tensor subclasses, DataFrames, named labels, and probabilities that are passed as logits."""

import sys
import warnings

import numpy as np
import pandas as pd
import pytest
import torch
import torch.distributed as dist

import socrates_fast as sf
from socrates_fast.metrics.inputs import ProbabilitiesAsLogits


class Annotated(torch.Tensor):
    """Its `new_empty` has another signature than a tensor's, as that of MONAI's MetaTensor does."""

    def new_empty(self, size, dtype=None, device=None):
        return torch.empty(size, dtype=dtype, device=device).as_subclass(Annotated)


def outputs(rows=300, classes=3):
    labels = torch.randint(classes, (rows,))
    return torch.randn(rows, classes) + 3 * torch.eye(classes)[labels], labels


@pytest.mark.parametrize(
    "figure",
    [
        lambda z, y: sf.evaluate(z, y, idk=False).to_dict(),
        lambda z, y: sf.scores(z, idk=False).gap_key.tolist(),
        lambda z, y: sf.risk_coverage(z, y, idk=False).aurc,
        lambda z, y: sf.Selector.fit(z, y, idk=False, risk=0.1).threshold_key,
    ],
    ids=["evaluate", "scores", "risk_coverage", "Selector.fit"],
)
def test_a_tensor_subclass_gives_the_plain_figures(figure):
    logits, labels = outputs()
    assert figure(logits.as_subclass(Annotated), labels.as_subclass(Annotated)) == figure(logits, labels)


@pytest.mark.parametrize(
    ("classes", "header"),
    [(["cat", "dog", "eel"], "{}"), (["<=50K", ">50K"], "prob_{}"), (["C", "C++", "C#"], "p({})")],
)
def test_columns_and_labels_are_matched_by_name(classes, header):
    logits, labels = outputs(classes=len(classes))
    expected = sf.evaluate(logits, labels, idk=False, classes=classes).to_dict()
    frame = pd.DataFrame(logits.numpy(), columns=[*map(header.format, classes)]).iloc[:, ::-1]
    names = pd.Series(np.array(classes)[labels])
    assert expected["accuracy"] > 0.9
    assert sf.evaluate(frame, labels, idk=False, classes=classes).to_dict() == expected
    assert sf.evaluate(frame, names, idk=False, classes=classes).to_dict() == expected


def test_names_that_match_no_class_are_refused():
    frame = pd.DataFrame(np.eye(2) * 3, columns=["prob_50K", "other"])
    with pytest.raises(ValueError, match="ambiguous"):
        sf.evaluate(frame, [0, 1], idk=False, classes=["<=50K", ">50K"])
    with pytest.raises(ValueError, match="'cow' in row 1"):
        sf.evaluate(np.eye(2) * 3, ["cat", "cow"], idk=False, classes=["cat", "dog"])


@pytest.mark.parametrize("shape", [(50, 2), (50, 40), (4, 3, 5, 5)])
def test_probabilities_read_as_logits_get_a_warning(shape):
    probs = torch.randn(shape).softmax(1)
    labels = probs.argmax(1)
    with pytest.warns(ProbabilitiesAsLogits, match="kind='probs'"):
        ece = sf.calibration(probs, labels, idk=False).ece
    with warnings.catch_warnings(action="error"):
        assert ece == pytest.approx(sf.calibration(probs - 1, labels, idk=False).ece, abs=1e-6)
        sf.calibration(probs, labels, idk=False, kind="probs")
        probs[-1] *= 2
        sf.calibration(probs, labels, idk=False)


def test_a_meter_warns_of_probabilities_when_it_is_read():
    probs = torch.randn(50, 3).softmax(1)
    meter = sf.Meter(idk=False)
    with warnings.catch_warnings(action="error"):
        meter.update(probs, probs.argmax(1))
    with pytest.warns(ProbabilitiesAsLogits):
        meter.compute()


@pytest.mark.parametrize(
    "metric",
    [lambda z: sf.evaluate(z, [0, 1], idk=False), lambda z: sf.scores(z, idk=False)],
    ids=["evaluate", "scores"],
)
def test_a_dtensor_is_sent_to_the_meter(metric, monkeypatch):
    from torch.distributed.tensor import DeviceMesh, DTensor, Shard

    if sys.platform == "linux":
        monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    try:
        sharded = DTensor.from_local(torch.randn(2, 4), DeviceMesh("cpu", [0]), [Shard(1)])
        with pytest.raises(ValueError, match=r"DTensor.*use a Meter"):
            metric(sharded)
    finally:
        dist.destroy_process_group()
