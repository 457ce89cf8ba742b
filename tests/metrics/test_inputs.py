"""Arrays as users have them give the same figures, and bad ones an error that names the row or the cause."""

import math

import numpy as np
import pytest
import torch

import socrates_fast as sf
from socrates_fast.metrics import MAX_BINS, MAX_RESOLUTION

NAN = math.nan
INF = math.inf
LOGITS = np.array([[2, 0, 1], [0, 3, 1], [1, 0, 4], [5, 1, 0]], dtype=np.float32)
LABELS = np.array([0, 0, 1, 0])


def stream(logits, labels, **settings):
    meter = sf.Meter(**settings)
    meter.update(logits[:1], labels[:1])
    meter.update(logits[1:], labels[1:])
    return meter.compute()


def read_only(array):
    array = array.copy()
    array.flags.writeable = False
    return array


@pytest.mark.parametrize("metric", [sf.calibration, sf.risk_coverage, sf.evaluate, stream])
@pytest.mark.parametrize(("rows", "width"), [(5, 3), (1100, 11), (5, 259)])
def test_the_first_nan_is_named(backend, device, metric, rows, width):
    logits = torch.zeros(rows, width, device=device)
    logits[rows - 2, -1] = logits[rows - 1, 0] = NAN
    with pytest.raises(ValueError, match=f"row {rows - 2} has a NaN"):
        metric(logits, np.zeros(rows, int), idk=True, backend=backend)


@pytest.mark.parametrize(
    ("row", "label", "kind", "message"),
    [
        ([NAN, 0, 0], 0, "logits", "row 1 has a NaN"),
        ([9, NAN, 0], 0, "logits", "row 1 has a NaN"),
        ([INF, 0, 0], 0, "logits", "row 1 has an infinite"),
        ([0, 0, INF], 0, "logits", "row 1 has an infinite"),
        ([-INF, -INF, 0], 0, "logits", "row 1 gives every real class a probability of 0"),
        ([0, 0, 0], 2, "logits", r"label 2 in row 1 .* \[0, 2\).*idk"),
        ([0, 0, 0], -1, "logits", "label -1 in row 1"),
        ([0, 0, 0], -100, "logits", "label -100 in row 1"),
        ([0, 0, 0], 2**32, "logits", f"label {2**32} in row 1"),
        ([0.5, 0.3, 0.18], 0, "probs", "row 1 sums to 0.98"),
        ([1.2, -0.2, 0], 0, "probs", "row 1 has a negative probability"),
        ([0.5, NAN, 0.5], 0, "probs", "row 1 has a NaN"),
    ],
)
def test_a_faulty_row_is_named(backend, device, row, label, kind, message):
    outputs = torch.tensor([[0.2, 0.3, 0.5], row, [0.2, 0.3, 0.5]], device=device)
    with pytest.raises(ValueError, match=message):
        sf.evaluate(outputs, torch.tensor([0, label, 1]), idk=True, kind=kind, backend=backend)


@pytest.mark.parametrize(
    "dress",
    [
        lambda x: x.tolist(),
        np.asfortranarray,
        read_only,
        lambda x: x[::-1].copy()[::-1],
        lambda x: x.astype(x.dtype.newbyteorder()),
        lambda x: x.astype(np.float16),
        lambda x: x.astype(np.float64),
        lambda x: x.astype(np.longdouble),
        lambda x: x.astype(np.uint8),
        lambda x: x.astype(np.uint64),
        lambda x: torch.tensor(x, dtype=torch.bfloat16, requires_grad=True),
    ],
)
@pytest.mark.filterwarnings("error")
def test_any_array_gives_the_same_report(dress):
    expected = sf.evaluate(LOGITS, LABELS, idk=True)
    found = sf.evaluate(dress(LOGITS), dress(LABELS), idk=True)
    assert (found.ece, found.nll, found.aurc) == pytest.approx(
        (expected.ece, expected.nll, expected.aurc), abs=1e-6
    )


def test_the_input_is_not_changed():
    probs = np.array([[0.7, 0.301], [0.2, 0.8]], dtype=np.float32)
    before = probs.copy()
    score = probs[:, 0].copy()
    sf.evaluate(probs, LABELS[:2], idk=False, kind="probs", temperature=2)
    sf.Report.from_scores(score, np.array([False, True]))
    assert (probs == before).all()
    assert (score == before[:, 0]).all()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"labels": LABELS[:3]}, "4 rows but 3 labels"),
        ({"labels": np.eye(4, 2)}, r"labels have shape \(4, 2\)"),
        ({"labels": LABELS + 0.5}, "label 0.5 in row 0 is not an integer"),
        ({"labels": np.array([0, 0, NAN, 0])}, "label nan in row 2"),
        ({"labels": np.array([0, 0, 1e30, 0])}, r"label 1e\+30 in row 2"),
        ({"labels": np.array(list("abab"))}, "labels must be numbers"),
        ({"labels": None}, "labels must be numbers"),
        ({"logits": LOGITS[:, 0]}, "two for a binary model"),
        ({"logits": LOGITS[:, :1]}, "two for a binary model"),
        ({"logits": LOGITS[None]}, r"labels must have shape \(1, 3\), not \(4,\)"),
        ({"logits": LOGITS[:0], "labels": LABELS[:0]}, "no rows"),
        ({"idk": None}, "idk is None"),
        ({"kind": "probabilities"}, "kind is 'probabilities'"),
        ({"bins": 0}, "bins is 0"),
        ({"bins": 2.5}, "bins is 2.5"),
        ({"bins": MAX_BINS + 1}, f"to {MAX_BINS}"),
        ({"temperature": 0}, "temperature is 0"),
        ({"temperature": NAN}, "temperature is nan"),
        ({"backend": "numpy"}, "backend is 'numpy'"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
@pytest.mark.parametrize("metric", [sf.calibration, sf.evaluate])
def test_the_cause_is_named(metric, change, message):
    with pytest.raises(ValueError, match=message):
        metric(**{"logits": LOGITS, "labels": LABELS, "idk": True} | change)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (
            lambda: sf.risk_coverage(LOGITS, LABELS, idk=False, score="idk"),
            "needs a model with an idk output",
        ),
        (lambda: sf.risk_coverage(LOGITS, LABELS, idk=True, score="margin"), "score is 'margin'"),
        (lambda: sf.risk_coverage(LOGITS, LABELS, idk=True, resolution=MAX_RESOLUTION + 1), "resolution"),
        (lambda: sf.risk_coverage(LOGITS, LABELS, idk=True).risk_at(90), "coverage is 90"),
        (lambda: sf.risk_coverage(LOGITS, LABELS, idk=True).risk_at(0), "coverage is 0"),
        (lambda: sf.evaluate(LOGITS, LABELS, idk=True, bootstrap=10**9), "bootstrap"),
        (lambda: sf.Calibration.from_scores([0.5, 95.0], [1, 0]), "row 1 is 95"),
        (lambda: sf.Calibration.from_scores([0.5, -0.1], [1, 0]), "row 1 is -0.1"),
        (lambda: sf.RiskCoverage.from_scores([0.5, NAN], [1, 0]), "row 1 is NaN"),
        (lambda: sf.RiskCoverage.from_scores([0.5, 0.6], [1, 2]), "correct is 2 in row 1"),
        (lambda: sf.RiskCoverage.from_scores([0.5, 0.6], [1]), "one length"),
        (lambda: sf.RiskCoverage.from_scores([], []), "no rows"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_other_refusals(call, message):
    with pytest.raises(ValueError, match=message):
        call()


def test_no_rows_have_no_scores(backend, device):
    scores = sf.scores(torch.zeros(0, 3, device=device), idk=True, backend=backend)
    assert [tuple(field.shape) for field in scores] == [(0,)] * 5
