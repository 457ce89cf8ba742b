from collections import deque

import torch
import torch.nn.functional as F
from torch import nn

from socrates_fast.training.cclsc import Contrast, Queue
from socrates_fast.training.config import Config
from socrates_fast.training.methods import Method
from socrates_fast.training.models import Classifier


def tiny_model():
    return Classifier(nn.Sequential(nn.Flatten(), nn.Linear(4, 6)), nn.Linear(6, 3), 1)


def plain_loss(features, logits, labels, right, wrong, temperature):
    """The formula, one sample and one queue entry at a time."""
    total = 0
    for feature, row, label in zip(features.double(), logits, labels, strict=True):
        positives, negatives = (
            [
                (F.cosine_similarity(feature, key.double(), 0) / temperature).exp()
                for key, c in queue
                if c == label
            ]
            for queue in (right, wrong)
        )
        terms = [-(positive / (positive + sum(negatives))).log() for positive in positives]
        if terms:
            total = total + row.detach().softmax(0).max() * sum(terms) / len(terms)
    return total / len(labels)


def test_a_queue_is_first_in_first_out_even_when_a_batch_overflows_it():
    queue = Queue(5, 1)
    plain = deque([-1] * 5, maxlen=5)
    start = 0
    for rows, share in [(3, 0.5), (4, 0.0), (4, 1.0), (20, 0.7), (2, 0.5)]:
        numbers = torch.arange(start, start := start + rows)
        chosen = torch.rand(rows) < share
        queue.push(numbers[:, None] + 1.0, numbers, chosen)
        plain.extend(numbers[chosen].tolist())
        assert queue.predicted.tolist() == (queue.features[:, 0] - 1).tolist() == list(plain)


def test_training_follows_the_formula():
    config = Config(
        loss="ccl-sc", queue_size=7, contrast_weight=0.7, contrast_temperature=0.1, encoder_momentum=0.8
    )
    model = tiny_model()
    encoder = tiny_model()
    encoder.load_state_dict(model.state_dict())
    method = Method(config, model, 8, 8)
    optimizer = torch.optim.SGD(model.parameters(), 0.2)
    method.set_epoch(0)
    right = deque(maxlen=7)
    wrong = deque(maxlen=7)
    terms = []
    for _ in range(8):
        images = torch.randn(8, 1, 2, 2)
        labels = torch.randint(3, (8,))
        features, logits = model.features_and_logits(images)
        terms.append(plain_loss(features, logits, labels, right, wrong, 0.1))
        expected = F.cross_entropy(logits, labels) + 0.7 * terms[-1]
        gradients = torch.autograd.grad(expected, list(model.parameters()))
        with torch.no_grad():
            for slow, fast in zip(encoder.parameters(), model.parameters(), strict=True):
                slow.copy_(0.8 * slow + 0.2 * fast)
            for key, row, label in zip(*encoder.features_and_logits(images), labels, strict=True):
                (right if row.argmax() == label else wrong).append((key, row.argmax()))

        loss = method(images, labels, torch.arange(8))
        optimizer.zero_grad()
        loss.backward()
        torch.testing.assert_close(loss, expected.float())
        torch.testing.assert_close(tuple(weight.grad for weight in model.parameters()), gradients)
        optimizer.step()
    assert terms[0] == 0
    assert min(terms[2:]) > 0.05


def test_the_warm_up_is_cross_entropy_and_the_encoder_starts_where_it_ends():
    method = Method(Config(loss="ccl-sc", warmup_epochs=1), model := tiny_model(), 8, 8)
    images = torch.randn(8, 1, 2, 2)
    labels = torch.randint(3, (8,))
    method.set_epoch(0)
    for _ in range(2):
        torch.testing.assert_close(
            method(images, labels, torch.arange(8)), F.cross_entropy(model(images), labels)
        )
    nn.init.normal_(model.head.weight)
    method.set_epoch(1)
    assert torch.equal(method.contrast.encoder.head.weight, model.head.weight)


def test_nothing_depends_on_a_value():
    """Meta tensors have no values, so anything that would make a GPU wait fails on them."""
    with torch.device("meta"):
        model = tiny_model()
        images = torch.empty(8, 1, 2, 2)
        labels = torch.empty(8, dtype=torch.long)
        contrast = Contrast(model, 7, 0.5, 0.9)
        loss = contrast(*model.features_and_logits(images), labels)
        contrast.observe(model, images, labels)
        loss.backward()
    assert model.body[1].weight.grad.shape == (6, 4)
