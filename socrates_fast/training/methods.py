"""A training method: a model, its loss, and whatever state the loss keeps."""

from typing import Any

import torch
from torch import Tensor, nn

from socrates_fast import losses
from socrates_fast.metrics import Meter
from socrates_fast.training.cclsc import Contrast
from socrates_fast.training.config import Config
from socrates_fast.training.models import Classifier

_DTYPES = {"fp32": None, "bf16": torch.bfloat16, "fp16": torch.float16}
_WIDE_ROW = 2048  # columns


def _build_criterion(config: Config, samples: int, class_weights: Tensor | None, overwrite: bool) -> Any:
    method = config.method
    options = method.constants | {key: getattr(config, name) for key, name in method.options.items()}
    if method.running_targets:
        options["num_samples"] = samples
    if method.has_warmup and not method.contrast:
        options["warmup_epochs"] = config.warmup_epochs
    return getattr(losses, method.criterion)(
        **options,
        weight=class_weights,
        backend=config.backend,
        # Mixed labels carry their own smoothing.
        label_smoothing=0.0 if config.mixup else config.label_smoothing,
        overwrite=overwrite,
    )


def balancing_weights(labels: Tensor, classes: int) -> Tensor:
    """Return the class weights with which every class counts alike."""
    return len(labels) / (classes * labels.bincount(minlength=classes).clamp(min=1))


class Method(nn.Module):
    """A model with its loss: takes a batch of training images, and gives the loss.

    Args:
        config: The run's settings.
        model: The network.
        samples: The number of training images.
        full_batch: The usual size of this rank's batches. Only that size is compiled.
        class_weights: A weight for each class, if any.
        on_cpu: Whether it will train on a CPU.
    """

    lowest_targets: Tensor | None

    def __init__(
        self,
        config: Config,
        model: Classifier,
        samples: int,
        full_batch: int,
        class_weights: Tensor | None = None,
        on_cpu: bool = True,
    ) -> None:
        super().__init__()
        self.config = config
        self.model = model
        self.full_batch = full_batch
        # Overwriting slows narrower rows down, and a GPU reuses memory anyway.
        overwrite = on_cpu and model.head.out_features > _WIDE_ROW
        self.criterion = _build_criterion(config, samples, class_weights, overwrite)
        # For `suspects`. The last targets would not do: one rises again once a wrong label is memorised.
        self.register_buffer("lowest_targets", torch.ones(samples) if config.method.running_targets else None)
        self.contrast = None
        if config.method.contrast:
            self.contrast = Contrast(
                model, config.queue_size, config.contrast_temperature, config.encoder_momentum
            )
        self.compiled = torch.compile(model.features_and_logits, dynamic=False) if config.compile else None
        self.warming_up = config.warmup_epochs > 0

    def set_epoch(self, epoch: int) -> None:
        """Begin an `epoch`, counted from 0, which may end the warm-up."""
        self.criterion.set_epoch(epoch)
        self.warming_up = epoch < self.config.warmup_epochs
        if self.contrast is not None and epoch == self.config.warmup_epochs:
            self.contrast.encoder.load_state_dict(self.model.state_dict())

    def end_epoch(self) -> None:
        """Share the running targets among the ranks, and record each sample's lowest so far."""
        self.criterion.sync()
        if self.lowest_targets is not None:
            self.lowest_targets.clamp_(max=self.criterion.targets)

    def forward(self, images: Tensor, labels: Tensor, index: Tensor, meter: Meter | None = None) -> Tensor:
        """Return the loss of the training rows `index`, and add their predictions to the `meter`."""
        # An epoch's one short batch is not worth a second compilation.
        compiled = self.compiled if len(images) == self.full_batch else None
        with self._autocast(images):
            features, logits = (compiled or self.model.features_and_logits)(images)
        # Nothing may keep the logits beyond this call, or the gradient could not take their memory.
        loss = self.criterion(logits, labels, index, meter=meter)
        if self.contrast is not None and not self.warming_up:
            loss = loss + self.config.contrast_weight * self.contrast(features, logits, labels)
            with self._autocast(images):
                self.contrast.observe(self.model, images, labels)
        return loss

    def _autocast(self, images: Tensor) -> torch.autocast:
        dtype = _DTYPES[self.config.precision]
        # CUDA graphs cannot be captured with autocast's cache of weights.
        return torch.autocast(images.device.type, dtype, enabled=dtype is not None, cache_enabled=False)
