"""A moving average of a model's weights."""

import copy
from collections.abc import Iterable

from torch import Tensor
from torch.optim.swa_utils import get_ema_multi_avg_fn, update_bn

from socrates_fast.training.models import Classifier


class Average:
    def __init__(self, followed: Classifier) -> None:
        self.model = copy.deepcopy(followed).requires_grad_(False)
        self.followed = list(followed.parameters())
        self.weights: list[Tensor] = list(self.model.parameters())

    def follow(self, step: int) -> None:
        """Take in the weights after a step, counted from 0 over the whole run."""
        # The memory is about a tenth of the steps so far, which suits a run of any length.
        get_ema_multi_avg_fn((step + 1) / (step + 10))(self.weights, self.followed, None)

    def measure_batch_norm(self, images: Iterable[Tensor]) -> None:
        """Averaged weights give other activations than any of the models that they came from."""
        update_bn(images, self.model)
