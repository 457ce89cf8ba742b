"""A moving average of a model's weights."""

import copy
from collections.abc import Iterable

from torch import Tensor
from torch.optim.swa_utils import get_ema_multi_avg_fn, update_bn

from socrates_fast.training.models import Classifier


class Average:
    """Keeps in `model` a moving average of the weights of the `followed` model."""

    def __init__(self, followed: Classifier) -> None:
        self.model = copy.deepcopy(followed).requires_grad_(False)
        self.followed = list(followed.parameters())
        self.weights: list[Tensor] = list(self.model.parameters())

    def follow(self, step: int) -> None:
        """Move the average after a `step`, which is counted from 0 over the whole run."""
        # This decay averages over about the last tenth of the steps, which suits a run of any length.
        get_ema_multi_avg_fn((step + 1) / (step + 10))(self.weights, self.followed, None)

    def measure_batch_norm(self, images: Iterable[Tensor]) -> None:
        """Measure BatchNorm's statistics again, because averaged weights give other activations."""
        update_bn(images, self.model)
