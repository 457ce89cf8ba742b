"""The ranking keys in plain torch ops, for a selector that must run where the kernels cannot."""

import torch
from torch import Tensor

from socrates_fast.metrics import Kind, Scores
from socrates_fast.reference.batch import widened


def portable_scores(values: Tensor, *, idk: bool, kind: Kind, temperature: float) -> Scores:
    """`sf.scores` over the last dimension, with no check of the values: a NaN row has NaN keys."""
    values = widened(values)
    logits = values.log() if kind == "probs" else values
    real = logits[..., :-1] if idk else logits
    prediction = real.argmax(-1, keepdim=True)
    top = real.gather(-1, prediction)
    is_top = torch.arange(real.shape[-1], device=real.device) == prediction
    others = ((real - top) / temperature).masked_fill(is_top, -torch.inf)

    # The other classes are summed relative to the runner-up, so that a wide margin does not underflow.
    second = others.amax(-1)
    tail = (others - second.clamp(min=torch.finfo(others.dtype).min)[..., None]).exp().sum(-1)
    confidence_key = -second - tail.log()
    gap_key = (-second.expm1()).log() - second - tail.log1p()
    rest = second.exp() * tail
    idk_key = (top[..., 0] - logits[..., -1]) / temperature + rest.log1p() if idk else None
    return Scores(
        prediction=prediction[..., 0],
        confidence=1 / (1 + rest),
        confidence_key=confidence_key,
        gap_key=gap_key,
        idk_key=idk_key,
    )
