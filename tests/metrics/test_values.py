"""Small inputs whose results are known, chosen where metric libraries tend to go wrong."""

import json
import math
from fractions import Fraction

import numpy as np
import pytest
import torch
from pytest import approx  # noqa: PT013

import socrates_fast as sf
from socrates_fast.metrics import rows_for


@pytest.mark.parametrize(
    ("confidence", "bins", "ece", "mce"), [([0.95, 1.0], 10, 0.475, 0.475), ([0.75, 0.875], 4, 0.5625, 0.875)]
)
def test_bins_are_closed_on_the_right(backend, device, confidence, bins, ece, mce):
    top = torch.tensor(confidence, device=device)
    labels = torch.tensor([0, 1], device=device)
    probs = torch.stack([top, 1 - top], 1)
    for found in (
        sf.Calibration.from_scores(top, labels == 0, bins),
        sf.calibration(probs, labels, idk=False, bins=bins, kind="probs", backend=backend),
    ):
        assert (found.ece, found.mce) == approx((ece, mce), abs=1e-6)


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize("bins", [1, 7, 10, 15, 49])
def test_a_confidence_on_an_edge_in_its_own_dtype(dtype, bins):
    edges = (torch.arange(bins + 1, dtype=torch.float64) / bins).to(dtype)
    above = edges.nextafter(torch.full_like(edges, 2))[:-1]
    assert sf.Calibration.from_scores(edges, edges > 0, bins).count.tolist() == [2] + [1] * (bins - 1)
    assert sf.Calibration.from_scores(above, above > 0, bins).count.tolist() == [1] * bins


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.float16], ids=str)
@pytest.mark.parametrize(("bins", "others"), [(10, 9), (15, 20), (100, 200)])
def test_a_probability_on_an_edge_stays_in_its_bin(backend, device, dtype, bins, others):
    """As a forest of 100 trees, or a table with two decimals, gives them."""
    if dtype == torch.float64 and backend != "reference":
        pytest.skip("only the oracle takes float64")
    top = torch.arange(1, bins + 1, dtype=torch.float64) / bins
    top = top[:: 1 if bins < 100 or backend != "triton" else 7]
    probs = torch.cat([top[:, None], ((1 - top) / others)[:, None].expand(-1, others)], 1).to(device, dtype)
    labels = torch.zeros(len(top), dtype=torch.int64, device=device)
    found = sf.calibration(probs, labels, idk=False, bins=bins, kind="probs", backend=backend)
    assert found.count.tolist() == sf.Calibration.from_scores(top, top > 0, bins).count.tolist()


@pytest.mark.parametrize(("classes", "bins"), [(2, 10), (3, 15), (5, 10), (10, 10), (15, 15), (200, 200)])
def test_equal_logits_are_on_an_edge(backend, device, classes, bins):
    logits = torch.full((1, classes), 0.3, device=device)
    found = sf.calibration(logits, torch.tensor([0]), idk=False, bins=bins, backend=backend)
    assert found.count[bins // classes - 1] == found.right.sum() == 1


@pytest.mark.parametrize("batches", [[1], [3], [1, 2, 1]])
@pytest.mark.filterwarnings("ignore:the rows sum to 1")
def test_logits_that_look_like_probabilities_are_logits(backend, device, batches):
    meter = sf.Meter(idk=False, backend=backend)
    for rows in batches:
        logits = torch.tensor([[0.9, 0.1]] * rows, device=device)
        labels = torch.tensor([0] * rows)
        meter.update(logits, labels)
        assert sf.calibration(logits, labels, idk=False, backend=backend).ece == approx(0.310026, abs=1e-6)
    assert meter.compute().ece == approx(0.310026, abs=1e-6)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_counts_are_exact_beyond_float32(device):
    rows = 2**25
    logits = torch.tensor([math.log(3), 0], device=device).expand(rows, 2)
    labels = torch.tensor([0, 1], device=device).repeat(rows // 2)
    found = sf.calibration(logits, labels, idk=False)
    assert (found.count.max(), found.right.max(), found.ece) == (33_554_432, 2**24, approx(0.25, abs=1e-6))
    found = sf.Calibration.from_scores(torch.full((rows,), 0.75), labels.bool())
    assert (found.count.max(), found.ece) == (33_554_432, 0.25)


def test_a_meter_counts_beyond_32_bits(backend, device):
    meter = sf.Meter(idk=False, backend=backend)
    row = torch.tensor([[math.log(3), 0]] * 2, device=device)
    meter.update(row, torch.tensor([0, 1]))
    for _ in range(40):
        meter.merge(meter)
    meter.update(row, torch.tensor([0, 1]))
    report = meter.compute()
    assert report.n == report.curves["gap"].n == 2**41 + 2
    assert (report.ece, report.aurc, report.augrc) == approx((0.25, 0.5, 0.25), abs=1e-6)
    assert report.aurc_bounds == approx((0.5 - math.log(2) / 2, 0.5 + math.log(2) / 2), abs=1e-6)


def test_empty_bins_are_null(backend, device):
    logits = torch.tensor([[0, -math.inf]] * 10, device=device)
    content = sf.evaluate(logits, np.zeros(10), idk=False, backend=backend).to_dict()
    bins = json.loads(json.dumps(content, allow_nan=False))["calibration"]
    assert bins["accuracy"] == bins["confidence"] == [None] * 14 + [1]
    assert [content[name] for name in ("ece", "mce", "adaptive_ece", "nll", "brier", "aurc")] == [0] * 6


@pytest.mark.parametrize("score", ["confidence", "gap", "idk"])
@pytest.mark.parametrize("margins", [(30, 20), (2000, 1000)])
def test_saturated_rows_are_still_ranked(backend, device, score, margins):
    logits = torch.tensor([[margin, 0.0, 0.0] for margin in margins], device=device)
    curve = sf.risk_coverage(logits, torch.tensor([0, 1]), idk=True, score=score, backend=backend)
    assert curve.aurc == 0.25
    assert curve.key.tolist() == approx([m - math.log(2) * (score == "gap") for m in margins])


@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.float64])
@pytest.mark.parametrize("correct", [[True, False], [False, True]])
@pytest.mark.parametrize("scores", [(0.9, 0.9), (0.0, -0.0), (math.inf,) * 2, (-math.inf,) * 2])
def test_tied_scores_are_one_point(scores, correct, dtype):
    curve = sf.RiskCoverage.from_scores(np.array(scores, dtype), np.array(correct))
    assert (curve.aurc, curve.coverage.tolist(), curve.risk.tolist()) == (0.5, [1], [0.5])
    assert curve.threshold.tolist() == [dtype(scores[0])]


def test_aurc_is_a_mean_over_rows():
    curve = sf.RiskCoverage.from_scores(np.array([0.8, 0.7, 0.6]), np.array([1, 1, 0]))
    assert (curve.aurc, curve.augrc, curve.excess_aurc) == approx((1 / 9, 1 / 18, 0))


def test_scores_that_float32_cannot_tell_apart_are_ranked():
    for scores in np.array([1 + 1e-12, 1]), np.array([2**40 + 1, 2**40]):
        assert sf.RiskCoverage.from_scores(scores, np.array([True, False])).aurc == 0.25


def test_a_coverage_takes_the_whole_tie():
    curve = sf.RiskCoverage.from_scores(np.array([0.9, 0.8, 0.8, 0.1]), np.array([1, 1, 0, 0]))
    assert [curve.risk_at(x) for x in (1e-9, 0.25, 0.26, 0.5, 0.75, 0.76, 1)] == [
        0,
        0,
        1 / 3,
        1 / 3,
        1 / 3,
        0.5,
        0.5,
    ]


@pytest.mark.parametrize(
    "coverage", [0.07, np.float32(0.07), np.float64(0.07), Fraction(7, 100), torch.tensor(0.07)]
)
def test_a_coverage_is_a_decimal(coverage):
    assert rows_for(10_000, coverage) == 700
    curve = sf.RiskCoverage.from_scores(-np.arange(10_000), np.arange(10_000) != 700)
    assert curve.risk_at(coverage) == 0


def test_idk_is_never_predicted_but_competes_for_the_authors(backend, device):
    logits = torch.tensor([[0.3, 0.1, 0.6]], device=device).log()
    labels = torch.tensor([0])
    report = sf.evaluate(logits, labels, idk=True, backend=backend)
    assert (report.accuracy, report.ece, report.mean_idk) == approx((1, 0.25, 0.6), abs=1e-6)
    assert (report.nll, report.brier) == approx((-math.log(0.75), 0.125), abs=1e-6)
    assert (report.accuracy_with_idk, report.ece_with_idk) == approx((0, 0.6), abs=1e-6)
    assert sf.calibration(logits, labels, idk=False, backend=backend).ece == approx(0.6, abs=1e-6)
    scores = sf.scores(logits, idk=True, backend=backend)
    assert [scores.confidence.item(), scores.gap.item(), scores.idk.item()] == approx(
        [0.75, 0.5, 0.4], abs=1e-6
    )


def test_a_dominant_idk_does_not_wipe_out_the_classes(backend, device):
    logits = torch.tensor([[0, math.log(3), 1e4]], device=device)
    report = sf.evaluate(logits, torch.tensor([1]), idk=True, backend=backend)
    assert (report.ece, report.nll, report.mean_idk) == approx((0.25, -math.log(0.75), 1), abs=1e-6)


@pytest.mark.parametrize(("width", "tied"), [(4, (1, 3)), (101, (17, 80)), (2051, (1100, 2047))])
def test_the_first_of_tied_classes_is_predicted(backend, device, width, tied):
    logits = torch.zeros(2, width, device=device)
    logits[:, tied] = 1
    scores = sf.scores(logits, idk=False, backend=backend)
    assert (scores.prediction.tolist(), scores.gap.tolist()) == ([tied[0]] * 2, [0, 0])
    for label, accuracy in zip(tied, (1, 0), strict=True):
        assert sf.evaluate(logits, torch.tensor([label] * 2), idk=False, backend=backend).accuracy == accuracy


def test_an_infinite_nll_is_null_in_json_and_shown_in_the_table(backend, device):
    probs = torch.tensor([[1.0, 0.0], [0.4, 0.6]], device=device)
    report = sf.evaluate(probs, torch.tensor([1, 1]), idk=False, kind="probs", bootstrap=20, backend=backend)
    assert (report.nll, report.brier) == (math.inf, approx(1.16))
    assert json.loads(json.dumps(report.to_dict(), allow_nan=False))["nll"] is None
    assert next(line for line in str(report).splitlines() if line.startswith("NLL")).split()[1] == "inf"


def test_probabilities_are_renormalised(backend, device):
    probs = torch.tensor([[0.75, 0.25]], device=device) * 1.009
    found = sf.calibration(probs, torch.tensor([0]), idk=False, kind="probs", backend=backend)
    assert found.ece == approx(0.25, abs=1e-6)
