"""`CrossEntropyLoss` and `cross_entropy` give torch's figures, or refuse."""

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

import socrates_fast as sf

WEIGHT = torch.linspace(1, 2, 5)
LABELS = torch.tensor([[0, 4, 1], [3, 3, 2]])
MIXED = (0.7 * F.one_hot(LABELS, 5) + 0.3 * F.one_hot(LABELS.flip(0), 5)).transpose(1, 2)


@pytest.mark.parametrize(
    ("labels", "options"),
    [
        (LABELS, {"weight": WEIGHT, "ignore_index": 3}),
        (LABELS, {"label_smoothing": 0.1, "reduction": "none"}),
        (MIXED, {"reduction": "sum"}),
    ],
    ids=["weighted", "smoothed", "mixed"],
)
def test_it_equals_torch(labels, options):
    logits = torch.randn(2, 5, 3, requires_grad=True)
    losses = [
        F.cross_entropy(logits, labels, **options),
        sf.cross_entropy(logits, labels, **options),
        sf.CrossEntropyLoss(**options)(logits, labels),
    ]
    right, *found = [(loss, *torch.autograd.grad(loss.sum(), logits)) for loss in losses]
    assert_close(found, [right, right])


def test_the_mean_of_no_rows_is_zero_and_there_is_no_state():
    criterion = sf.CrossEntropyLoss()
    assert criterion(torch.randn(2, 5), torch.tensor([-100, -100])) == 0
    assert not criterion.idk
    assert not criterion.state_dict()


def test_weights_that_torch_would_apply_differently_are_refused():
    with pytest.raises(ValueError, match="weight together with label_smoothing"):
        sf.CrossEntropyLoss(weight=WEIGHT, label_smoothing=0.1)
    with pytest.raises(ValueError, match="weight together with mixed labels"):
        sf.cross_entropy(torch.randn(2, 5, 3), MIXED, weight=WEIGHT)
