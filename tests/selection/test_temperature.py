import math

import pytest
import torch
from torch.nn import functional as F

import socrates_fast as sf

FOUR = torch.tensor([[4.0, 0, -1000]]).repeat(4, 1)


def test_the_closed_form_case():
    assert sf.fit_temperature(FOUR, torch.tensor([0, 0, 0, 1]), idk=False) == pytest.approx(
        3.640957, abs=1e-6
    )


def test_with_every_row_right_it_warns_and_stays_bounded():
    with pytest.warns(UserWarning, match="every row is right"):
        assert sf.fit_temperature(FOUR, torch.zeros(4, dtype=torch.long), idk=False) == 1


def test_with_every_row_wrong_it_warns_and_stops_at_the_limit():
    with pytest.warns(UserWarning, match="limit"):
        assert sf.fit_temperature(FOUR[:, :2], torch.ones(4, dtype=torch.long), idk=False) == 1e4


@pytest.mark.parametrize("scale", [0.005, 1, 300])
def test_it_finds_the_optimum_over_the_real_classes(scale):
    truth = 2 * torch.randn(3000, 100)
    labels = torch.multinomial(truth.softmax(1), 1)[:, 0]
    logits = torch.cat([truth * scale, 50 * torch.randn(3000, 1)], 1).requires_grad_()
    found = sf.fit_temperature(logits, labels, idk=True)
    nll = [
        F.cross_entropy(logits[:, :-1].double() / t, labels)
        for t in (found, found * 1.0001, found / 1.0001, 1)
    ]
    assert found == pytest.approx(scale, rel=0.05)
    assert nll[0] == min(nll)


def test_probabilities_with_zeros_fit_on_the_rows_that_can_move():
    probs = FOUR.softmax(1)[[0, 0, 0, 0, 0]].numpy()
    with pytest.warns(UserWarning, match="1 rows give their label a probability of 0"):
        found = sf.fit_temperature(probs, torch.tensor([0, 0, 0, 1, 2]), idk=False, kind="probs")
    assert found == pytest.approx(4 / math.log(3), abs=1e-5)


def test_bad_input_is_named():
    logits = FOUR.clone()
    logits[2, 1] = math.nan
    with pytest.raises(ValueError, match="row 2"):
        sf.fit_temperature(logits, torch.tensor([0, 0, 0, 1]), idk=False)
    with pytest.raises(ValueError, match="idk column"):
        sf.fit_temperature(FOUR, torch.tensor([0, 0, 0, 2]), idk=True)
    with pytest.raises(ValueError, match="no rows"):
        sf.fit_temperature(FOUR[:0], torch.zeros(0, dtype=torch.long), idk=False)
