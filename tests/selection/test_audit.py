import json

import numpy as np
import pytest
import torch
from scipy import stats

import socrates_fast as sf
from bench.certify import DELTA, MODELS, at_flat_risk, simulate_alarms, simulate_violations
from socrates_fast.selection.fits import Target


def rows(accepted, errors, refused=0, predicted=0):
    margin = torch.tensor([5.0] * accepted + [0.1] * refused)
    labels = (predicted + (torch.arange(len(margin)) < errors)) % 2
    return torch.eye(2)[predicted] * margin[:, None], labels


def joined(*parts):
    return map(torch.cat, zip(*parts, strict=True))


@pytest.fixture
def selector():
    logits, labels = rows(800, 8, 200)
    labels[800:] = 1
    return sf.Selector.fit(logits, labels, idk=False, risk=0.05, classes=["a", "b"])


@pytest.mark.parametrize(("errors", "violated"), [(67, False), (68, True)])
def test_a_violation_is_an_exact_test_at_one_percent(selector, errors, violated):
    exact = stats.binomtest(errors, 1000, 0.05, alternative="greater")
    audit = selector.audit(*rows(1000, errors, 250))
    assert audit.violated is violated is bool(exact.pvalue <= 0.01)
    assert (audit.coverage, audit.risk, audit.error_rate) == (0.8, errors / 1000, errors / 1250)
    assert audit.shifted is False
    assert audit.interval == pytest.approx(stats.binomtest(errors, 1000).proportion_ci())
    assert [(each.name, each.coverage, each.risk) for each in audit.classes] == [
        ("a", 0.8, audit.risk),
        ("b", None, None),
    ]
    assert json.loads(json.dumps(audit.to_dict()))["violated"] is violated
    assert ("is violated" in str(audit)) is violated
    logits, labels = rows(1000, errors, 250)
    assert selector.audit_scores(logits.softmax(1)[:, 0], labels == 0, labels * 0) == audit


def test_without_labels_only_coverage_is_tested(selector):
    for refused, shifted in [(250, False), (150, True), (400, True)]:
        audit = selector.audit(rows(1000, 0, refused)[0])
        assert (audit.violated, audit.risk, audit.interval, audit.shifted) == (None, None, None, shifted)
    nothing = selector.audit(*rows(0, 0, 50))
    assert (nothing.coverage, nothing.risk, nothing.violated, nothing.shifted) == (0, None, False, True)


def test_one_bad_class_violates_a_certificate_by_class_and_not_a_pooled_one():
    fitting = [*joined(rows(500, 0), rows(500, 0, predicted=1))]
    new = [*joined(rows(2000, 20), rows(100, 20, predicted=1))]
    assert sf.Selector.fit(*fitting, idk=False, risk=0.05).audit(*new).violated is False
    audit = sf.Selector.fit(*fitting, idk=False, risk=0.05, per_class=True).audit(*new)
    assert [audit.violated, *(each.violated for each in audit.classes)] == [True, False, True]
    assert sf.Selector.fit(*fitting, idk=False, coverage=0.5).audit(*new).violated is None


def test_one_bad_image_is_no_evidence_however_many_pixels_it_has():
    logits = torch.tensor([5.0, 0]).repeat(200, 50, 1)
    labels = torch.zeros(200, 50, dtype=torch.long)
    logits[:, 40:, 0] = 0.1
    labels[:, 40:] = 1
    selector = sf.Selector.fit(logits, labels, idk=False, risk=0.05, class_dim=-1)
    labels[0] = 1
    audit = selector.audit(logits[:10], labels[:10])
    assert (audit.samples, audit.risk, audit.violated, audit.shifted) == (10, 0.1, False, False)
    assert audit.interval[0] < 0.05
    assert selector.audit(logits[:, :40], labels[:, :40]).shifted
    labels[:40] = 1
    assert selector.audit(logits, labels).violated
    assert selector.audit(logits, mask=torch.arange(50).expand(200, 50) >= 30).coverage == 0.5


@pytest.mark.parametrize("name", ["rows", "images"])
def test_a_doubled_risk_is_found_and_the_target_itself_is_not(name):
    trials = 40
    assert simulate_violations(at_flat_risk(0.1)[name], 1000, 0.05, trials) >= 0.95
    alarms = trials * simulate_violations(at_flat_risk(0.05)[name], 1000, 0.05, trials)
    assert alarms <= stats.binom.isf(0.01, trials, 0.01)


def test_unchanged_data_rarely_alarms():
    trials = 100
    alarms = simulate_alarms(MODELS["overconfident, 2 classes"], 3000, Target(0.1, None, DELTA), trials)
    assert trials * np.max(alarms) <= stats.binom.isf(0.01, trials, 0.01)
