"""The figures against their definitions by brute force, against other libraries, and as published."""

import itertools
import math
from fractions import Fraction

import numpy as np
import pytest
import torch
from pytest import approx  # noqa: PT013

import socrates_fast as sf
from socrates_fast.metrics import COVERAGE_GRID


def drawn(seed):
    """Scores with no ties, some or many, and outcomes that are more often right at a higher score."""
    random = np.random.default_rng(seed)
    score = random.random(random.choice([1, 2, 7, 60, 300])).round(random.choice([1, 2, 7]))
    return score.astype(random.choice([np.float32, np.float64])), random.random(len(score)) < score


def gaps(confidence, correct, ends):
    """Each bin's share of the rows, and its gap, for bins that end at `ends` and are not empty."""
    bins = [(confidence > low) & (confidence <= high) for low, high in itertools.pairwise([-1, *ends])]
    return np.array(
        [(x.mean(), abs(correct[x].mean() - confidence[x].mean(dtype=float))) for x in bins if x.any()]
    ).T


def aurc(score, correct):
    return np.mean([1 - correct[score >= threshold].mean() for threshold in score])


def model(seed, rows=500, classes=7):
    random = torch.Generator().manual_seed(seed)
    logits = 2 * torch.randn(rows, classes, generator=random)
    return logits, (1.5 * logits).softmax(1).multinomial(1, generator=random)[:, 0]


@pytest.mark.parametrize("seed", range(25))
def test_calibration_by_brute_force(seed):
    score, correct = drawn(seed)
    bins = (1, 4, 10, 15)[seed % 4]
    report = sf.Report.from_scores(score, correct, bins=bins)
    n = len(score)
    share, gap = gaps(score, correct, [score.dtype.type(m / bins) for m in range(1, bins + 1)])
    assert (report.ece, report.mce, report.accuracy) == approx(
        (share @ gap, gap.max(), correct.mean()), abs=1e-12
    )
    share, gap = gaps(
        score, correct, [np.sort(score)[math.ceil(Fraction(n * m, bins)) - 1] for m in range(1, bins + 1)]
    )
    assert report.adaptive_ece == approx(share @ gap, abs=1e-12)


@pytest.mark.parametrize("seed", range(25))
def test_risk_coverage_by_brute_force(seed):
    score, correct = drawn(seed)
    curve = sf.RiskCoverage.from_scores(score, correct)
    n = len(score)
    thresholds = np.unique(score)[::-1]
    accepted, errors = (
        np.array([(rows & (score >= x)).sum() for x in thresholds]) for rows in (True, ~correct)
    )
    assert curve.threshold.tolist() == thresholds.tolist()
    assert (curve.coverage.tolist(), curve.risk.tolist()) == (
        (accepted / n).tolist(),
        (errors / accepted).tolist(),
    )
    assert (curve.aurc, *curve.aurc_bounds) == approx([aurc(score, correct)] * 3, abs=1e-12)
    assert curve.augrc == approx(np.trapezoid([0, *errors / n], [0, *accepted / n]), abs=1e-12)
    assert curve.excess_aurc == approx(curve.aurc - aurc(np.arange(n), np.sort(correct)), abs=1e-12)
    for coverage in COVERAGE_GRID:
        point = np.flatnonzero(100 * accepted >= round(100 * coverage) * n)[0]
        assert curve.risk_at(coverage) == errors[point] / accepted[point]

    order = np.random.default_rng(seed).permutation(n)
    assert (
        sf.Report.from_scores(score[order], correct[order]).to_dict()["scores"]
        == (sf.Report.from_scores(score, correct).to_dict()["scores"])
    )


def test_scores_of_every_size_and_sign_are_ranked():
    sizes = np.array([0, 1e-45, 1e-38, 1e-10, 1, 1 + 2e-7, 3e38, np.inf], dtype=np.float32)
    score = np.repeat(np.concatenate([sizes, -sizes]), 3)
    correct = np.random.default_rng(0).random(len(score)) < 0.5
    curve = sf.RiskCoverage.from_scores(score, correct)
    assert curve.threshold.tolist() == np.unique(score)[::-1].tolist()
    assert curve.aurc == approx(aurc(score, correct), abs=1e-12)


@pytest.mark.parametrize("score", ["confidence", "gap", "idk"])
@pytest.mark.parametrize("resolution", [1, 5, 4096])
@pytest.mark.parametrize("seed", range(3))
def test_a_binned_curve_lies_on_the_exact_one_and_bounds_its_aurc(seed, resolution, score):
    logits, labels = model(seed)
    logits = (logits, logits.round(), 30 * logits)[seed]
    settings = {"idk": True, "score": score}
    exact = sf.risk_coverage(logits, labels.clamp(max=5), **settings)
    binned = sf.risk_coverage(logits, labels.clamp(max=5), resolution=resolution, **settings)
    assert set(zip(binned.coverage, binned.risk, strict=True)) <= set(
        zip(exact.coverage, exact.risk, strict=True)
    )
    key = sf.scores(logits, idk=True).key(score).double().numpy()
    assert binned.accepted.tolist() == [(key >= edge).sum() for edge in binned.key]
    low, high = binned.aurc_bounds
    assert low <= min(exact.aurc, binned.aurc) <= max(exact.aurc, binned.aurc) <= high


def test_the_bounds_are_the_best_and_worst_orders_within_the_bins():
    """Every ranking of two bins of rows, ties included."""
    correct = np.array([1, 0, 1, 0, 0, 1, 1], bool)
    floor = np.array([9, 9, 9, 0, 0, 0, 0])
    orders = itertools.product(itertools.product(range(3), repeat=3), itertools.product(range(4), repeat=4))
    keys = np.array([upper + lower for upper, lower in orders]) + floor
    accepted = keys[:, None, :] >= keys[:, :, None]
    areas = ((accepted & ~correct).sum(2) / accepted.sum(2)).mean(1)
    curve = sf.RiskCoverage(np.array([9, 0]), np.array([3, 7]), np.array([1, 3]), binned=True)
    assert curve.aurc_bounds == approx((areas.min(), areas.max()), abs=1e-9)


def test_torchmetrics_and_scikit_learn_agree(backend, device):
    from sklearn import calibration, metrics

    peer = pytest.importorskip("torchmetrics.functional.classification").multiclass_calibration_error
    logits, labels = model(0)
    report = sf.evaluate(logits.to(device), labels, idk=False, backend=backend)
    q = logits.double().softmax(1)
    confidence = q.amax(1)
    correct = q.argmax(1) == labels
    accuracy = metrics.accuracy_score(labels, q.argmax(1))
    assert report.accuracy == accuracy
    assert (report.ece, report.mce) == approx(
        [peer(q, labels, 7, 15, norm).item() for norm in ("l1", "max")], abs=1e-6
    )
    assert report.nll == approx(metrics.log_loss(labels, q), abs=1e-6)
    assert report.brier == approx(metrics.brier_score_loss(labels, q), abs=1e-6)

    right, mean = calibration.calibration_curve(correct, confidence, n_bins=15)
    filled = report.calibration.count > 0
    assert report.calibration.accuracy[filled] == approx(right)
    assert report.calibration.confidence[filled] == approx(mean, abs=1e-6)
    right, mean = calibration.calibration_curve(correct, confidence, n_bins=10, strategy="quantile")
    adaptive = sf.evaluate(logits.to(device), labels, idk=False, bins=10, backend=backend).adaptive_ece
    assert adaptive == approx(np.abs(right - mean).mean(), abs=1e-6)

    # The precision of "is right" is 1 − risk, and AUGRC is a function of the area under the ROC curve.
    precision = metrics.precision_recall_curve(correct, confidence)[0]
    assert report.aurc == approx(1 - precision[:-1].mean(), abs=1e-6)
    auroc = metrics.roc_auc_score(correct, confidence)
    error = 1 - accuracy
    assert report.augrc == approx((1 - auroc) * accuracy * error + error**2 / 2, abs=1e-6)


@pytest.mark.parametrize(
    ("name", "bins", "figures"),
    [
        ("cifar10-resnet110", 15, (0.9356, 0.0475035, 0.2957990)),
        ("birds-resnet50", 15, (0.731446, 0.0235350, 0.2728824)),
        ("imagenet-resnext101", 20, (0.79312, 0.0807363, 0.1919471)),
    ],
)
def test_published_figures(shared_data, name, bins, figures):
    true, predicted, confidence = np.loadtxt(
        shared_data / "predictions" / f"{name}.csv", str, delimiter=",", skiprows=1
    ).T
    report = sf.Report.from_scores(confidence.astype(float), true == predicted, bins=bins)
    assert (report.accuracy, report.ece, report.mce) == approx(figures, abs=1e-6)


@pytest.mark.parametrize(
    ("name", "figures"),
    [
        ("cifar10", (0.9294, 0.0326, 0.00849)),
        ("20news", (0.9234, 0.2011, 0.0131)),
        ("imdb", (0.8958, 0.0404, 0.0284)),
    ],
)
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_real_probabilities(shared_data, name, figures, dtype):
    with np.load(shared_data / "predictions" / f"{name}-probs.npz") as file:
        probs = file["probs"].astype(dtype)
        labels = file["labels"]
    report = sf.evaluate(probs, labels, idk=False, kind="probs")
    assert (report.accuracy, report.ece, report.aurc) == approx(figures, abs=5e-5)
    low, high = sf.risk_coverage(probs, labels, idk=False, kind="probs", resolution=4096).aurc_bounds
    assert low <= report.aurc <= high < low + 1e-3


def test_bootstrap_intervals_have_the_width_that_theory_gives():
    logits, labels = model(0, rows=2000)
    report = sf.evaluate(logits, labels, idk=False, bootstrap=400)
    per_row = {
        "accuracy": (logits.argmax(1) == labels).double(),
        "nll": torch.nn.functional.cross_entropy(logits, labels, reduction="none"),
    }
    for name, values in per_row.items():
        mean = values.mean().item()
        half = 1.96 * values.std().item() / math.sqrt(2000)
        assert report.intervals[name] == approx((mean - half, mean + half), abs=0.25 * half)
    for name in ("ece", "adaptive_ece", "brier", "aurc", "excess_aurc", "augrc"):
        assert report.intervals[name][0] < getattr(report, name) < report.intervals[name][1]
    assert "95% intervals from 400 resamples" in str(report)


def test_bootstrap_follows_its_seed_and_leaves_the_figures_alone():
    plain, one, same, other = (
        sf.evaluate(*model(1), idk=False, bootstrap=resamples, seed=seed).to_dict()
        for resamples, seed in [(0, 0), (20, 0), (20, 0), (20, 1)]
    )
    assert one == same != other
    assert one | {"bootstrap": None} == plain


def test_bootstrap_bins_a_probability_on_an_edge_as_the_report_does():
    """Each bin holds one confidence that is too low and one too high, so a misplaced row would show."""
    top = np.repeat(np.arange(55, 96, 5) / 100, 1000)
    probs = np.column_stack([top, np.tile((1 - top)[:, None] / 3, 3)]).astype(np.float16)
    labels = (
        np.random.default_rng(0).random(len(top)) > top + np.where(top * 20 % 2 > 0.5, 0.2, -0.2)
    ).astype(int)
    report = sf.evaluate(probs, labels, idk=False, kind="probs", bins=10, bootstrap=50)
    assert report.intervals["ece"][0] < report.ece < report.intervals["ece"][1]


@pytest.mark.parametrize("score", ["confidence", "gap"])
def test_equal_shares_of_votes_tie_in_float64(score):
    random = np.random.default_rng(0)
    votes = random.multinomial(20, [0.5, 0.2, 0.1, 0.1, 0.1], 2000)
    labels = random.integers(2, size=2000)
    second, first = np.sort(votes)[:, -2:].T
    whole = sf.RiskCoverage.from_scores(first - second * (score == "gap"), votes.argmax(1) == labels)
    curve = sf.risk_coverage(votes / 20, labels, idk=False, kind="probs", score=score)
    assert (curve.coverage.tolist(), curve.aurc) == (whole.coverage.tolist(), whole.aurc)
