"""Simulated models whose true risk is known at every threshold."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, cached_property

import numpy as np
import torch
from scipy import special

import socrates_fast as sf
from socrates_fast.selection.outcomes import Outcomes, Samples

_CELLS = 200_000


@dataclass(frozen=True)
class Model:
    """An input is a quantile u in [0, 1]. `key` rises with u, and `error` is the chance of a wrong answer."""

    key: Callable[[np.ndarray], np.ndarray]
    error: Callable[[np.ndarray], np.ndarray]

    @cached_property
    def truth(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Keys in rising order, with the true coverage and risk of accepting each and all above it."""
        u = (np.arange(_CELLS) + 0.5) / _CELLS
        accepted = np.arange(_CELLS, 0, -1)
        return self.key(u), accepted / _CELLS, np.cumsum(self.error(u)[::-1])[::-1] / accepted

    def at(self, threshold: float) -> tuple[float, float]:
        """The true coverage and risk of a threshold key."""
        keys, coverage, risk = self.truth
        cell = min(np.searchsorted(keys, threshold), _CELLS - 1)
        return coverage[cell], risk[cell]

    def best_coverage(self, risk: float) -> float:
        keys, coverage, true_risk = self.truth
        starts = np.unique(keys, return_index=True)[1]
        return float(coverage[starts][true_risk[starts] <= risk].max(initial=0))

    def draw(self, random: np.random.Generator, rows: int) -> Outcomes:
        u = random.random(rows)
        return Outcomes(self.key(u), random.random(rows) >= self.error(u))


@dataclass(frozen=True)
class Images(Model):
    """A model of pixels. Each is an input of `Model`, so the pooled truth is the same.

    A Gaussian copula ties the keys of one image together with the correlation `keys_tied`, and its errors
    with `errors_tied`. With `padded`, each image keeps a random number of pixels, as texts do of tokens.
    """

    keys_tied: float = 0.3
    errors_tied: float = 0.3
    pixels: int = 32
    padded: bool = False

    def draw(self, random: np.random.Generator, rows: int) -> Outcomes:
        sizes = random.integers(1, self.pixels + 1, rows) if self.padded else np.full(rows, self.pixels)

        def uniform(tied: float) -> np.ndarray:
            shared = np.repeat(random.standard_normal(rows), sizes)
            normal = tied**0.5 * shared + (1 - tied) ** 0.5 * random.standard_normal(len(shared))
            return torch.special.ndtr(torch.from_numpy(normal)).numpy()

        u = uniform(self.keys_tied)
        correct = uniform(self.errors_tied) >= self.error(u)
        return Outcomes(self.key(u), correct, samples=Samples(rows, self.pixels, sizes))


@dataclass(frozen=True)
class Classes:
    """A model for each predicted class, and the share of the inputs that are predicted as it."""

    models: tuple[Model, ...]
    shares: tuple[float, ...]

    def draw(self, random: np.random.Generator, rows: int) -> Outcomes:
        """For `Images`, all pixels of an image are predicted as one class."""
        counts = random.multinomial(rows, self.shares)
        parts = [model.draw(random, count) for model, count in zip(self.models, counts, strict=True)]
        samples = parts[0].samples
        if samples is not None:
            samples = Samples(rows, samples.positions, np.concatenate([part.samples.sizes for part in parts]))
        return Outcomes(
            np.concatenate([part.key for part in parts]),
            np.concatenate([part.correct for part in parts]),
            np.repeat(np.arange(len(parts)), [*map(len, parts)]),
            samples,
        )


class Population:
    """A finite set of overconfident logits with an idk output. Rows are drawn from it with replacement.

    Each row's scale is distorted by up to `distortion`, which misleads the confidence and not `pnorm`.
    """

    def __init__(self, distortion: float, rows: int = 10_000, classes: int = 10) -> None:
        random = np.random.default_rng(0)
        truth = 4.1 * random.standard_normal((rows, classes))
        scale = 2.5 * distortion ** random.uniform(-1, 1, (rows, 1))
        self.logits = np.c_[scale * truth, random.standard_normal(rows)].astype(np.float32)
        self.labels = (truth + random.gumbel(size=truth.shape)).argmax(1)

    def draw(self, random: np.random.Generator, rows: int) -> tuple[np.ndarray, np.ndarray]:
        drawn = random.integers(len(self.labels), size=rows)
        return self.logits[drawn], self.labels[drawn]

    def at(self, selector: sf.Selector) -> tuple[float, float]:
        """The true coverage and risk of a selector."""
        label, _, accept = (field.numpy() for field in selector(self.logits))
        return accept.mean(), (label != self.labels)[accept].mean()


def flat(error: float) -> Model:
    return Model(lambda u: u, lambda u: np.full_like(u, error))


def _binary(spread: float, overconfidence: float) -> Model:
    """Two classes with a normal log-odds, which the model reports multiplied by `overconfidence`."""

    def margin(u: np.ndarray) -> np.ndarray:
        return spread * special.ndtri((1 + u) / 2)

    return Model(lambda u: overconfidence * margin(u), lambda u: special.expit(-margin(u)))


def _many(classes: int, spread: float, overconfidence: float) -> Model:
    """Normal logits, which the model reports multiplied by `overconfidence`. A cell of u is one input."""

    @cache
    def errors() -> np.ndarray:
        logits = spread * np.random.default_rng(0).standard_normal((_CELLS, classes))
        reported = special.softmax(overconfidence * logits, 1).max(1)
        return 1 - special.softmax(logits, 1).max(1)[np.argsort(reported)]

    return Model(lambda u: u, lambda u: errors()[(u * _CELLS).astype(int)])


def _wavering(u: np.ndarray) -> np.ndarray:
    """The error whose mean over [u, 1] is 0.1 + 0.003 sin(12 ln(1 − u)), so it often crosses 10%."""
    phase = 12 * np.log1p(-u)
    return 0.1 + 0.003 * (np.sin(phase) + 12 * np.cos(phase))


_TEN = _many(10, 4.1, 2.5)
_JUST_OVER = flat(0.1001)
_SEGMENTER = Model(lambda u: u, lambda u: 0.01 + 0.45 * (1 - u) ** 3)
MODELS = {
    "overconfident, 10 classes": _TEN,
    "overconfident, 2 classes": _binary(1.7, 2.5),
    "8 distinct scores": Model(lambda u: np.floor(8 * u), _TEN.error),
    "most confident 3% often wrong": Model(_TEN.key, lambda u: np.where(u > 0.97, 0.4, _TEN.error(u))),
    "accurate": _binary(14, 1.5),
    "risk wavers about the target": Model(lambda u: u, _wavering),
    "risk just over the target": _JUST_OVER,
    "correlated pixels": Images(_SEGMENTER.key, _SEGMENTER.error),
    "strongly correlated pixels": Images(_SEGMENTER.key, _SEGMENTER.error, 0.6, 0.8),
    "overconfident pixels": Images(_TEN.key, _TEN.error),
    "padded tokens": Images(_SEGMENTER.key, _SEGMENTER.error, padded=True),
    "images right or wrong throughout": Images(_JUST_OVER.key, _JUST_OVER.error, 1, 1, pixels=4),
}
CLASS_MODELS = {
    "a rare class is worse": Classes((_SEGMENTER, _SEGMENTER, _TEN), (0.45, 0.45, 0.1)),
    "4 classes just over the target": Classes((_JUST_OVER,) * 4, (0.25,) * 4),
    "50 classes": Classes((MODELS["accurate"],) * 50, (0.02,) * 50),
    "pixels of 2 classes": Classes((MODELS["correlated pixels"], MODELS["overconfident pixels"]), (0.5, 0.5)),
}
