import numpy as np
import pytest
from scipy import stats

from socrates_fast.selection.certify.binomial import boundary, corners, crossing_probability, upper_bound


def toss_by_toss(found, rows, risk):
    """The crossing probability from the whole distribution of errors, after every single toss."""
    alive = np.ones(1)
    reached = 0.0
    for tosses in range(1, rows + 1):
        alive = np.convolve(alive, [1 - risk, risk])
        wrong = np.arange(tosses + 1)
        inside = found.certifies(tosses - wrong, wrong)
        reached += alive[inside].sum()
        alive[inside] = 0
    return reached


@pytest.mark.parametrize(("rows", "risk"), [(100, 0.05), (400, 0.3), (3000, 0.1), (300, 0.9), (4000, 0.002)])
@pytest.mark.parametrize("delta", [0.3, 0.05, 1e-6])
def test_the_boundary_spends_at_most_delta(rows, risk, delta):
    found = boundary(rows, risk, delta)
    exact = toss_by_toss(found, rows, risk)
    assert exact <= delta
    assert crossing_probability(found, risk) == pytest.approx(exact, rel=1e-6, abs=1e-14)


def test_the_boundary_wastes_little_of_delta():
    assert toss_by_toss(boundary(3000, 0.1, 0.05), 3000, 0.1) > 0.048


def test_each_corner_has_the_fewest_right_rows_that_pass_the_binomial_test():
    found = corners(2000, 0.1, 0.01)
    assert len(found.right) > 50
    assert (stats.binom.cdf(found.wrong, found.right + found.wrong, 0.1) <= 0.01).all()
    assert (stats.binom.cdf(found.wrong, found.right + found.wrong - 1, 0.1) > 0.01).all()


@pytest.mark.parametrize(("errors", "rows"), [(0, 59), (7, 200), (5, 5)])
def test_upper_bound_is_clopper_pearson(errors, rows):
    expected = stats.binomtest(errors, rows, alternative="less").proportion_ci(0.95).high
    assert upper_bound(errors, rows, 0.05) == pytest.approx(expected)
