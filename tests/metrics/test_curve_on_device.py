"""The curve that stays on a GPU. Its code is plain torch, so without one it runs on CPU tensors."""

import copy
import pickle

import numpy as np
import pytest
import torch

import socrates_fast as sf
from socrates_fast.metrics.curves import COVERAGE_GRID, CurveOnDevice, sorted_points

ARRAYS = {"key", "accepted", "errors"}


def figures(curve):
    risks = map(curve.risk_at, COVERAGE_GRID)
    return [curve.n, curve.aurc, *curve.aurc_bounds, curve.augrc, curve.excess_aurc, *risks]


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_it_gives_the_hosts_figures_and_fetches_only_what_is_read(device):
    key = torch.randn(5000).round(decimals=2)
    key[:3] = torch.inf
    correct = torch.rand(5000) < key.sigmoid()
    host = sf.RiskCoverage.from_keys(key, correct)
    if device == "cpu":
        curve = CurveOnDevice(*sorted_points(key, correct))
    else:
        curve = sf.RiskCoverage.from_keys(key.cuda(), correct.cuda())
    assert figures(curve) == pytest.approx(figures(host), rel=1e-12)
    assert repr(curve) == repr(host)
    assert not ARRAYS & vars(curve).keys()

    np.testing.assert_array_equal(curve.coverage, host.coverage)
    assert ARRAYS & vars(curve).keys() == {"accepted"}
    for stored in (pickle.loads(pickle.dumps(curve)), copy.deepcopy(curve)):
        assert type(stored) is sf.RiskCoverage
        np.testing.assert_array_equal(stored.threshold, host.threshold)
