"""The Hugging Face `Trainer` with one of this package's losses in place of the model's own."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor, nn
from transformers import Trainer, TrainerCallback

from socrates_fast.losses import FocalLoss, GamblersLoss, SATLoss, SocratesLoss
from socrates_fast.storage import Format, atomic

Criterion = SocratesLoss | SATLoss | GamblersLoss | FocalLoss

STATE_FILE = "criterion.safetensors"
FORMAT = Format("socrates-fast criterion")


class SocratesTrainer(Trainer):
    """A `Trainer` for a classifier that takes `criterion` as its loss. Other arguments are `Trainer`'s.

    Training samples need an "index", from `WithIndex` or a column of that name. It reaches the loss and never
    the model. The loss's state is saved beside the optimiser's, so the model's own files stay as they were.
    """

    loss_is_scaled_for_ga = True

    def __init__(self, *args: Any, criterion: Criterion, **kwargs: Any) -> None:
        if criterion.reduction != "mean":
            raise ValueError(f"the criterion's reduction is {criterion.reduction!r}; it must be 'mean'")
        self.criterion = criterion
        self._first_state = {name: value.clone() for name, value in criterion.state_dict().items()}
        super().__init__(*args, **kwargs)
        if self.label_smoother is not None or self.compute_loss_func is not None:
            raise ValueError(
                "the criterion is the loss: leave out label_smoothing_factor and compute_loss_func"
            )
        self.label_names = ["labels"]
        self.model_accepts_loss_kwargs = True  # How releases without `loss_is_scaled_for_ga` are told so.
        criterion.to(self.args.device)
        self.add_callback(_Epochs(criterion))

    def call_model_init(self, trial: Any = None) -> nn.Module:
        """A new model, as in each trial of a search, starts from new targets."""
        self.criterion.load_state_dict(self._first_state)
        return super().call_model_init(trial)

    def get_batch_samples(
        self, epoch_iterator: Iterator, num_batches: int, device: torch.device
    ) -> tuple[list, Tensor]:
        """The batches of one optimiser step, and their weight on the average rank, since DDP averages."""
        batches, _ = super().get_batch_samples(epoch_iterator, num_batches, device)
        total = torch.zeros((), device=device)
        for batch in batches:
            total += self._weight_of(_labels_of(batch).to(device))
        return batches, self.accelerator.reduce(total, "mean")

    def compute_loss(
        self,
        model: nn.Module,
        inputs: dict[str, Any],
        return_outputs: bool = False,
        num_items_in_batch: Tensor | int | None = None,
    ) -> Any:
        labels = _labels_of(inputs)
        outputs = model(**{name: value for name, value in inputs.items() if name not in ("labels", "index")})
        loss = self.criterion(outputs["logits"], labels, inputs.get("index"))
        if model.training and num_items_in_batch is not None:
            # This batch's share of the step, so that batches of unequal size add up to one large batch.
            loss = loss * (self._weight_of(labels) / num_items_in_batch).nan_to_num(0.0)
        return (loss, outputs) if return_outputs else loss

    def prediction_step(self, model: nn.Module, inputs: dict[str, Any], *args: Any, **kwargs: Any) -> Any:
        # A batch without labels goes straight to the model.
        inputs = {name: value for name, value in inputs.items() if name != "index"}
        return super().prediction_step(model, inputs, *args, **kwargs)

    def _weight_of(self, labels: Tensor) -> Tensor:
        """What the criterion's mean divides by. A label out of range is left for the criterion to name."""
        counted, weight = labels != self.criterion.ignore_index, self.criterion.weight
        if weight is None:
            return counted.sum()
        return (counted * weight.float()[labels.long().clamp(0, len(weight) - 1)]).sum()

    def _set_signature_columns_if_needed(self) -> None:
        super()._set_signature_columns_if_needed()
        columns: Any = self._signature_columns
        if "index" not in columns:
            columns.append("index")

    # The `on_save` callback would be too late: by then older checkpoints have been deleted.
    def _save_optimizer_and_scheduler(self, output_dir: str) -> None:
        super()._save_optimizer_and_scheduler(output_dir)
        self.criterion.sync()
        if self.args.should_save:
            with atomic(Path(output_dir, STATE_FILE)) as partial:
                header = {key: str(value) for key, value in FORMAT.stamp.items()}
                save_file(self.criterion.state_dict(), partial, header)

    def _load_optimizer_and_scheduler(self, checkpoint: str | None) -> None:
        super()._load_optimizer_and_scheduler(checkpoint)
        if checkpoint is not None:
            self.criterion.load_state_dict(_read_state(Path(checkpoint, STATE_FILE)))


class _Epochs(TrainerCallback):
    def __init__(self, criterion: Criterion) -> None:
        self.criterion, self.epoch = criterion, 0

    def on_train_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self.epoch = int(state.epoch or 0)

    def on_epoch_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        # Counted here, because `state.epoch` falls short of a whole number when an epoch ends early.
        self.criterion.set_epoch(self.epoch)
        self.epoch += 1

    def on_train_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self.criterion.sync()


def _labels_of(batch: dict[str, Any]) -> Tensor:
    if "labels" not in batch:
        raise ValueError(
            f"a batch has {', '.join(batch)} and no labels; name that column 'label' or 'labels'"
        )
    return batch["labels"]


def _read_state(path: Path) -> dict[str, Tensor]:
    if not path.is_file():
        raise ValueError(
            f"cannot resume: {path} is missing, so another trainer wrote this checkpoint, or save_only_model "
            "was set. To start a new run from its weights, load them with from_pretrained"
        )
    try:
        with safe_open(path, "pt") as file:
            header = file.metadata() or {}
            version = header.get("version", "")
            header = {**header, "version": int(version) if version.isdecimal() else version}
            state = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118 (not a dict)
            return FORMAT.upgrade(header | {"state": state}, path)["state"]
    except SafetensorError as error:
        raise ValueError(f"cannot resume: {path} is damaged: {error}") from error
