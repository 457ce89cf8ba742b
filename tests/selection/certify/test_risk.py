import math
import re

import numpy as np
import pytest
from scipy import stats

from experiments.certify import DELTA, MODELS, simulate
from socrates_fast.selection import UnreachableTarget
from socrates_fast.selection.certify.binomial import passing_rows
from socrates_fast.selection.certify.risk import fit_pooled
from socrates_fast.selection.fits import Target
from socrates_fast.selection.outcomes import Outcomes


def fit(key, correct=None, *, risk=None, coverage=None, delta=0.05):
    key = np.asarray(key, dtype=float)
    correct = np.ones(len(key), bool) if correct is None else np.asarray(correct, dtype=bool)
    return fit_pooled(Outcomes(key, correct), Target.checked(risk, coverage, delta))


def test_an_overconfident_model_keeps_most_of_the_best_coverage():
    model = MODELS["overconfident, 10 classes"]
    assert model.truth[2][0] == pytest.approx(0.25, abs=0.01)
    outcome = simulate(model, 5000, 0.1, fits=1000)
    assert outcome.missed <= DELTA
    assert outcome.coverage >= 0.85 * model.best_coverage(0.1)


@pytest.mark.parametrize("name", ["8 distinct scores", "most confident 3% often wrong"])
def test_ties_and_confident_errors_break_nothing(name):
    outcome = simulate(MODELS[name], 5000, 0.1, fits=100)
    assert outcome.missed <= DELTA
    assert outcome.reached > 0.5


@pytest.mark.parametrize("name", ["risk just over the target", "risk wavers about the target"])
@pytest.mark.parametrize("rows", [400, 1000])
def test_the_worst_cases_miss_no_more_than_delta(name, rows):
    # Here the bound is tight, so allow the sampling error of the simulation.
    fits = 1000
    outcome = simulate(MODELS[name], rows, 0.1, fits)
    assert 0 < outcome.missed * fits <= stats.binom.isf(0.01, fits, DELTA)


def test_the_sequence_stops_at_the_first_failure():
    correct = np.random.default_rng(0).random(1000) > np.linspace(0, 0.4, 1000)
    p_values = stats.binom.cdf(np.cumsum(~correct), np.arange(1, 1001), 0.1)
    first_failure = 100 + np.argmax(p_values[99:] > 0.05)
    assert passing_rows(-np.arange(1000.0), correct, 100, 0.1, 0.05) == first_failure - 1 > 100
    correct[:20] = False
    assert passing_rows(-np.arange(1000.0), correct, 100, 0.1, 0.05) == 0


def test_the_order_of_tied_rows_does_not_matter():
    generator = np.random.default_rng(0)
    key = generator.integers(6, size=3000)
    correct = generator.random(3000) > 0.3 - 0.05 * key
    fits = [
        fit(key[order], correct[order], risk=0.1) for order in (np.argsort(correct), np.argsort(~correct))
    ]
    assert fits[0] == fits[1] == fit(key, correct, risk=0.1)
    assert fits[0][1].level > 0.04


def test_a_few_hundred_rows_certify_an_accurate_model():
    outcome = simulate(MODELS["accurate"], 300, 0.05, fits=200)
    assert outcome.reached > 0.95
    assert outcome.coverage > 0.85


@pytest.mark.parametrize("rows", [59, 60, 93, 200])
def test_59_right_rows_are_enough_for_five_percent(rows):
    threshold, reached = fit(np.arange(rows), risk=0.05)
    assert (threshold, reached.coverage, reached.risk) == (-math.inf, 1, 0)
    assert reached.bound <= 0.05


@pytest.mark.parametrize("rows", [1, 20, 58])
def test_fewer_are_unreachable_and_the_message_says_how_many_it_takes(rows):
    with pytest.raises(UnreachableTarget, match="about 59 accepted rows") as caught:
        fit(np.arange(rows), risk=0.05)
    assert caught.value.more == 59 - rows


def test_a_poor_model_is_told_from_a_small_sample():
    with pytest.raises(UnreachableTarget, match=r"better model.*certify a risk of 0\.35") as caught:
        fit(np.zeros(1000), np.arange(1000) % 4, risk=0.05)
    assert (caught.value.more, caught.value.certifiable_risk) == (None, 0.35)
    with pytest.raises(UnreachableTarget, match="rows in all") as caught:
        fit(np.zeros(200), np.arange(200) % 40, risk=0.05)
    suggested = int(re.search(r"about (\d+) rows", str(caught.value))[1])
    assert fit(np.zeros(2 * suggested), np.arange(2 * suggested) % 40, risk=0.05)[1].coverage == 1


def test_the_threshold_is_midway_and_ignores_row_order():
    key = np.arange(200.0)
    correct = np.arange(200) >= 100
    order = np.random.default_rng(0).permutation(200)
    threshold, reached = fit(key, correct, risk=0.05)
    assert threshold % 1 == 0.5
    assert (reached.accepted, reached.errors) == (
        (key >= threshold).sum(),
        (~correct[key >= threshold]).sum(),
    )
    assert fit(key[order], correct[order], risk=0.05) == (threshold, reached)


def test_coverage_is_read_as_a_decimal():
    assert fit(np.arange(10000), coverage=0.07)[1].accepted == 700


def test_keys_that_differ_by_rounding_stay_together():
    threshold, reached = fit([3, 1 + 2e-7, 1, -1], coverage=0.5)
    assert (threshold, reached.accepted) == (0, 3)


def test_densely_packed_keys_are_still_cut():
    assert fit(np.arange(100_000) * 1e-6, coverage=0.5)[1].coverage == pytest.approx(0.5, abs=2e-3)


@pytest.mark.parametrize("key", [[math.inf, 3], [3, -math.inf], [math.inf, -math.inf], [math.inf, 1e30]])
def test_infinite_keys_get_a_finite_threshold(key):
    threshold, _ = fit(np.repeat(key, 2), coverage=0.5)
    assert key[0] > threshold > key[1]


@pytest.mark.parametrize(
    ("target", "message"),
    [
        ({}, "exactly one"),
        ({"risk": 0.1, "coverage": 0.5}, "exactly one"),
        ({"risk": 5}, "fraction"),
        ({"risk": 1e-300}, "fraction"),
        ({"risk": math.nan}, "fraction"),
        ({"coverage": 0}, "fraction"),
        ({"risk": 0.1, "delta": 0.95}, "delta is 0.95"),
    ],
)
def test_bad_targets_are_refused(target, message):
    with pytest.raises(ValueError, match=message):
        fit([1, 2], **target)
