"""The Hugging Face `Trainer` with one of this package's losses in place of the model's own."""

import warnings
from collections.abc import Iterator, Mapping
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import Trainer, TrainerCallback

from socrates_fast.integrations.huggingface.head import plain_head, tapped
from socrates_fast.integrations.huggingface.models import has_idk_token, is_causal, named_outputs
from socrates_fast.integrations.huggingface.state import read_state, write_state
from socrates_fast.losses.criterion import Criterion

Batch = dict[str, Any]

_FOR_THE_LOSS = ("labels", "shift_labels", "index")


class SocratesTrainer(Trainer):
    """A `Trainer` for a sequence, token or causal model, with `criterion` as its loss.

    Where the loss stores targets, training samples need an "index", from `WithIndex` or a column of that
    name. It reaches the loss and never the model. The loss's state is saved beside the optimiser's, so the
    model's own files stay as they were.

    `causal` says whether a position predicts the next label. By default it does in a model that can
    generate and has no encoder. Such a model's head is fused with the loss where that changes no result,
    unless `fuse_head` is False. Other arguments are `Trainer`'s.
    """

    loss_is_scaled_for_ga = True

    def __init__(
        self,
        *args: Any,
        criterion: Criterion,
        causal: bool | None = None,
        fuse_head: bool = True,
        **kwargs: Any,
    ) -> None:
        if criterion.reduction != "mean":
            raise ValueError(f"the criterion's reduction is {criterion.reduction!r}; it must be 'mean'")
        self.criterion = criterion
        self._first_state = {name: value.clone() for name, value in criterion.state_dict().items()}
        self._heads: dict[bool, nn.Linear | None] = {}  # by whether the model is in training mode
        super().__init__(*args, **kwargs)
        if self.label_smoother is not None or self.compute_loss_func is not None:
            raise ValueError(
                "the criterion is the loss: leave out label_smoothing_factor and compute_loss_func, and "
                "give the criterion label_smoothing"
            )
        self.causal = is_causal(self.model) if causal is None else causal
        self._may_be_causal = causal is None and not hasattr(self.model, "can_generate")
        # These keep the head's weight in pieces or in copies, outside the model's own forward.
        scattered = self.is_fsdp_enabled or self.is_deepspeed_enabled or self.args.n_gpu > 1
        self._fuse_head = fuse_head and self.causal and not scattered
        if is_causal(self.model) and criterion.idk and not has_idk_token(self.model):
            warnings.warn(
                "the loss takes the vocabulary's last token for idk; add one with add_idk_label(model)",
                stacklevel=2,
            )
        self.label_names = ["labels"]
        self.model_accepts_loss_kwargs = True  # How releases without `loss_is_scaled_for_ga` are told so.
        criterion.to(self.args.device)
        self.add_callback(_Epochs(criterion))

    @property
    def head_is_fused(self) -> bool:
        """Whether the training steps so far went through `criterion.linear`."""
        return self._heads.get(True) is not None

    def train(self, *args: Any, **kwargs: Any) -> Any:
        self._heads.clear()  # The model may have changed since it was last looked at.
        return super().train(*args, **kwargs)

    def evaluation_loop(self, *args: Any, **kwargs: Any) -> Any:
        self._heads.pop(False, None)
        return super().evaluation_loop(*args, **kwargs)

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
            total += self._weight_of(self._labels_and_index(batch)[0].to(device))
        return batches, self.accelerator.reduce(total, "mean")

    def compute_loss(
        self,
        model: nn.Module,
        inputs: Batch,
        return_outputs: bool = False,
        num_items_in_batch: Tensor | int | None = None,
    ) -> Any:
        labels, index = self._labels_and_index(inputs)
        head = None if return_outputs else self._head_to_fuse(inputs)
        if head is None:
            outputs = self._outputs(model, inputs)
            # A model's classes are last, wherever the criterion expects them.
            logits = outputs["logits"].movedim(-1, self.criterion.class_dim)
            placed = labels.movedim(-1, self.criterion.class_dim) if labels.is_floating_point() else labels
            loss = self.criterion(logits, placed, index)
        else:
            with tapped(head) as hidden_states:
                outputs = self._outputs(model, inputs)
            with self.accelerator.autocast():
                loss = self.criterion.linear(hidden_states.pop(), head.weight, labels, index, bias=head.bias)
        if outputs.get("aux_loss") is not None:
            loss = loss + self._router_weight() * outputs["aux_loss"]
        if model.training and num_items_in_batch is not None:
            # This batch's share of the step, so that batches of unequal size add up to one large batch.
            loss = loss * (self._weight_of(labels) / num_items_in_batch).nan_to_num(0.0)
        return (loss, outputs) if return_outputs else loss

    def prediction_step(self, model: nn.Module, inputs: Batch, *args: Any, **kwargs: Any) -> Any:
        prediction_loss_only = args[0] if args else kwargs.get("prediction_loss_only")
        if prediction_loss_only and self._fuse_head and "labels" in inputs:
            with torch.no_grad(), self.compute_loss_context_manager():
                return self.compute_loss(model, self._prepare_inputs(inputs)), None, None
        # A batch without labels goes straight to the model.
        inputs = {name: value for name, value in inputs.items() if name != "index"}
        with named_outputs(self.model):
            return super().prediction_step(model, inputs, *args, **kwargs)

    def _outputs(self, model: nn.Module, batch: Batch) -> Mapping[str, Any]:
        inputs = {name: value for name, value in batch.items() if name not in (*_FOR_THE_LOSS, "return_dict")}
        with named_outputs(self.model):
            outputs = model(**inputs)
        if isinstance(outputs, Mapping):
            return outputs
        return {"logits": outputs if isinstance(outputs, Tensor) else outputs[0]}

    def _head_to_fuse(self, batch: Batch) -> nn.Linear | None:
        if not self._fuse_head:
            return None
        model = self.accelerator.unwrap_model(self.model, keep_torch_compile=False)
        if model.training not in self._heads:
            self._heads[model.training] = plain_head(model, lambda: self._outputs(model, batch)["logits"])
        return self._heads[model.training]

    def _labels_and_index(self, batch: Batch) -> tuple[Tensor, Tensor | None]:
        """Those of each row of the logits."""
        index = batch.get("index")
        if self.causal and "shift_labels" in batch:
            return batch["shift_labels"], index
        if "labels" not in batch:
            raise ValueError(
                f"a batch has {', '.join(batch)} and no labels; name that column 'label' or 'labels'"
            )
        labels = batch["labels"]
        if self._may_be_causal:
            self._refuse_copied_labels(labels, batch.get("input_ids"))
        if not self.causal or labels.ndim == 1 or labels.is_floating_point():
            return labels, index
        if index is not None and index.shape == labels.shape:
            index = index.roll(-1, -1)
        return F.pad(labels[..., 1:], (0, 1), value=self.criterion.ignore_index), index

    def _refuse_copied_labels(self, labels: Tensor, tokens: Tensor | None) -> None:
        """A model of the user's own does not say its kind. Unshifted, it would learn to copy its input."""
        counted = labels != self.criterion.ignore_index
        if tokens is None or labels.shape != tokens.shape:
            copied = False
        else:
            copied = bool(counted.any() and (labels == tokens)[counted].all())
        if copied:
            raise ValueError(
                f"the labels are the input_ids, and {type(self.model).__name__} does not say whether it "
                "is a causal language model: pass causal=True to shift them, or causal=False"
            )
        self._may_be_causal = False

    def _weight_of(self, labels: Tensor) -> Tensor:
        """What the criterion's mean divides by. A label out of range is left for the criterion to name."""
        weight = self.criterion.weight
        if labels.is_floating_point():
            if weight is None:
                return labels.new_full((), labels[..., 0].numel(), dtype=torch.float32)
            real = labels[..., : len(weight)].float()
            return (real @ weight.float() / real.sum(-1)).sum()
        counted = labels != self.criterion.ignore_index
        if weight is None:
            return counted.sum()
        return (counted * weight.float()[labels.long().clamp(0, len(weight) - 1)]).sum()

    def _router_weight(self) -> float:
        """A mixture of experts adds its load-balancing loss only to a loss of its own."""
        model: Any = self.model
        for name in ("router_aux_loss_coef", "aux_loss_coef"):
            for owner in (model, model.config.get_text_config()):
                if hasattr(owner, name):
                    return getattr(owner, name)
        raise ValueError("the model returns an aux_loss; give its weight as model.router_aux_loss_coef")

    def _set_signature_columns_if_needed(self) -> None:
        super()._set_signature_columns_if_needed()
        columns: Any = self._signature_columns
        columns += [name for name in _FOR_THE_LOSS if name not in columns]

    # The `on_save` callback would be too late: by then older checkpoints have been deleted.
    def _save_optimizer_and_scheduler(self, output_dir: str) -> None:
        super()._save_optimizer_and_scheduler(output_dir)
        self.criterion.sync()
        if self.args.should_save:
            write_state(self.criterion.state_dict(), output_dir)

    def _load_optimizer_and_scheduler(self, checkpoint: str | None) -> None:
        super()._load_optimizer_and_scheduler(checkpoint)
        if checkpoint is not None:
            self.criterion.load_state_dict(read_state(checkpoint))


class _Epochs(TrainerCallback):
    def __init__(self, criterion: Criterion) -> None:
        self.criterion = criterion
        self.epoch = 0

    def on_train_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self.epoch = int(state.epoch or 0)

    def on_epoch_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        # Counted here, because `state.epoch` falls short of a whole number when an epoch ends early.
        self.criterion.set_epoch(self.epoch)
        self.epoch += 1

    def on_train_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self.criterion.sync()
