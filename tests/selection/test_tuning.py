import numpy as np
import pytest
import torch
from scipy import stats

import socrates_fast as sf
from experiments.certify import DELTA, simulate_tuned
from experiments.certify_models import Population
from socrates_fast.selection import tuning


def test_auto_leaves_confidence_only_for_a_clearly_better_score():
    fits = 20
    outcome, chosen = simulate_tuned(Population(8), 4000, 0.2, fits, score="auto", fit_temperature=True)
    assert outcome.missed * fits <= stats.binom.isf(0.01, fits, DELTA)
    assert chosen["pnorm"] >= 0.9 * fits
    assert simulate_tuned(Population(1), 2000, 0.2, fits, score="auto")[1]["confidence"] >= 0.9 * fits


@pytest.mark.parametrize("shape", [(6000,), (1200, 5)])
def test_the_samples_that_tune_do_not_certify(shape):
    logits, labels = Population(8).draw(np.random.default_rng(0), 6000)
    logits = logits.reshape(*shape, -1)
    labels = labels.reshape(shape)
    options = {"idk": True, "risk": 0.2, "class_dim": -1}
    tuned = sf.Selector.fit(logits, labels, score="auto", fit_temperature=True, **options)
    quarter, rest = np.split(np.random.default_rng(0).permutation(len(labels)), [len(labels) // 4])
    temperature = sf.fit_temperature(logits[quarter], labels[quarter], idk=True, class_dim=-1)
    assert (tuned.score, tuned.temperature) == ("pnorm", pytest.approx(temperature))
    expected = sf.Selector.fit(logits[np.sort(rest)], labels[np.sort(rest)], score="pnorm", **options)
    assert tuned.fitted == expected.fitted


def test_two_classes_have_no_pnorm():
    logits = torch.randn(100, 2)
    labels = torch.randint(2, (100,))
    assert sf.Selector.fit(logits, labels, idk=False, score="auto", coverage=0.5).score == "confidence"
    with pytest.raises(ValueError, match="constant for 2 classes"):
        sf.Selector.fit(logits, labels, idk=False, score="pnorm", coverage=0.5)
    with pytest.raises(ValueError, match="constant for 2 classes"):
        sf.Selector(0.0, idk=False, score="pnorm")(logits)


def test_the_influence_of_rows_gives_the_standard_error_of_aurc():
    random = np.random.default_rng(0)
    keys = random.random((200, 500)).round(2)
    correct = random.random(keys.shape) < 0.5 + keys / 2
    areas, influences = zip(*map(tuning._aurc_and_influence, keys, correct), strict=True)
    assert np.linalg.norm(influences, axis=1).mean() == pytest.approx(np.std(areas), rel=0.1)
