"""The contrastive term of CCL-SC (Wu et al., 2024), in tensors of fixed shape, so with no host sync."""

import copy

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.optim.swa_utils import get_ema_multi_avg_fn

from socrates_fast.training.models import Classifier


class Queue(nn.Module):
    """The latest `size` unit features, oldest first, with their predicted class, or -1 while empty."""

    features: Tensor
    predicted: Tensor

    def __init__(self, size: int, width: int) -> None:
        super().__init__()
        self.register_buffer("features", torch.zeros(size, width))
        self.register_buffer("predicted", torch.full((size,), -1))

    def push(self, features: Tensor, predicted: Tensor, chosen: Tensor) -> None:
        """Append the rows that the mask `chosen` marks, and drop as many of the oldest."""
        # A stable sort moves the rows not chosen to the front, where they drop out before the oldest do.
        keep = torch.cat([torch.ones_like(self.predicted), chosen.long()]).argsort(stable=True)[len(chosen) :]
        self.features.copy_(torch.cat([self.features, features]).index_select(0, keep))
        self.predicted.copy_(torch.cat([self.predicted, predicted]).index_select(0, keep))


class Contrast(nn.Module):
    """Pulls a sample's features towards right predictions of its class, and away from wrong ones."""

    def __init__(self, model: Classifier, queue_size: int, temperature: float, momentum: float) -> None:
        super().__init__()
        self.encoder = copy.deepcopy(model).requires_grad_(False)
        self.right = Queue(queue_size, model.head.in_features)
        self.wrong = Queue(queue_size, model.head.in_features)
        self.temperature = temperature
        self.momentum = momentum

    def forward(self, features: Tensor, logits: Tensor, labels: Tensor) -> Tensor:
        """Return the batch's mean contrastive term, against the queues as they are now."""
        # `cat` copies, so the queues are free to move before the backward pass.
        keys = torch.cat([self.right.features, self.wrong.features])
        to_right, to_wrong = (F.normalize(features.float()) @ keys.T / self.temperature).chunk(2, 1)
        positive = self.right.predicted == labels[:, None]
        negative = self.wrong.predicted == labels[:, None]
        # A row of -inf would have a NaN gradient.
        negatives = to_wrong.masked_fill(~negative, -1e30).logsumexp(1, keepdim=True)
        mean = (F.softplus(negatives - to_right) * positive).sum(1) / positive.sum(1).clamp(min=1)
        return (logits.detach().float().softmax(1).amax(1) * mean).mean()

    @torch.no_grad()
    def observe(self, model: Classifier, images: Tensor, labels: Tensor) -> None:
        """Move the encoder towards `model`, and queue the encoder's features of the batch."""
        get_ema_multi_avg_fn(self.momentum)(_weights(self.encoder), _weights(model), None)
        features, logits = self.encoder.eval().features_and_logits(images)
        features = F.normalize(features.float())
        predicted = logits.argmax(1)
        self.right.push(features, predicted, predicted == labels)
        self.wrong.push(features, predicted, predicted != labels)


def _weights(model: nn.Module) -> list[Tensor]:
    return [tensor for tensor in (*model.parameters(), *model.buffers()) if tensor.is_floating_point()]
