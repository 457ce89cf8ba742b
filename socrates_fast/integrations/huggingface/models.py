"""The kinds of Transformers model, and how each gains an idk output."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

import torch
from torch import nn
from transformers import PreTrainedModel

from socrates_fast.losses import add_idk_output

Model = TypeVar("Model", bound=nn.Module)

IDK_LABEL = "idk"


def is_causal(model: Any) -> bool:
    """Whether each position predicts the next token. PEFT's wrappers answer for the model inside."""
    return hasattr(model, "can_generate") and model.can_generate() and not model.config.is_encoder_decoder


def is_classifier(model: nn.Module) -> bool:
    return any(each.__name__.endswith("Classification") for each in type(model).__mro__)


@contextmanager
def named_outputs(model: Any) -> Iterator[None]:
    """Suspend `return_dict=False`. Passing True would not reach the model's parts, which read the config."""
    if getattr(getattr(model, "config", None), "return_dict", True):
        yield
        return
    model.config.return_dict = True
    try:
        yield
    finally:
        model.config.return_dict = False


def add_idk_label(model: Model) -> Model:
    """Give a sequence classifier, a token classifier or a causal language model an idk output, in place.

    It comes last, and starts as the mean of the other logits, so no prediction changes. A classifier names
    it "idk" in `config.id2label`. A language model gains a token, `config.idk_token_id`, which no tokenizer
    knows. The model saves and loads as usual, and one that has the output already is left alone.

    >>> from transformers import GPT2Config, GPT2LMHeadModel
    >>> model = add_idk_label(GPT2LMHeadModel(GPT2Config(n_embd=12, n_layer=1)))
    >>> model.config.idk_token_id, model.lm_head.weight is model.transformer.wte.weight
    (50257, True)
    """
    if isinstance(model, PreTrainedModel) and is_classifier(model):
        _add_class(model)
    elif isinstance(model, PreTrainedModel) and is_causal(model):
        _add_token(model)
    else:
        raise TypeError(
            "add_idk_label takes a Transformers sequence classifier, token classifier or causal language "
            f"model, not {type(model).__name__}. Call it before wrapping the model, as PEFT and DDP do; "
            "for any other model, use add_idk_output on its last layer"
        )
    return model


def has_idk_token(model: Any) -> bool:
    idk = getattr(model.config, "idk_token_id", None)
    if idk is not None and idk != (last := model.config.get_text_config().vocab_size - 1):
        raise ValueError(
            f"idk is token {idk}, but it must be the last, {last}: resize the embeddings first, and call "
            "add_idk_label after"
        )
    return idk is not None


def _add_class(model: Any) -> None:
    config = model.config
    classes = config.num_labels
    if classes < 2 or config.problem_type in ("regression", "multi_label_classification"):
        raise ValueError(
            f"this model has num_labels={classes} and problem_type={config.problem_type!r}; an idk output "
            "needs one that picks a single class out of two or more"
        )
    names = [config.id2label[number] for number in range(classes)]
    if IDK_LABEL in names[:-1]:
        raise ValueError(f"class {names.index(IDK_LABEL)} is named {IDK_LABEL!r} already; rename it")
    if names[-1] == IDK_LABEL:
        return
    heads = [
        name
        for name, layer in model.named_modules()
        if isinstance(layer, nn.Linear)
        and layer.out_features == classes
        and not name.startswith(f"{model.base_model_prefix}.")
    ]
    if not heads:
        raise TypeError(f"{type(model).__name__} has no nn.Linear with {classes} outputs for a head")
    model.set_submodule(heads[-1], add_idk_output(model.get_submodule(heads[-1])))
    config.id2label = dict(enumerate([*names, IDK_LABEL]))
    config.label2id = {name: number for number, name in config.id2label.items()}
    for part in model.modules():
        if vars(part).get("num_labels") == classes:
            part.num_labels = classes + 1


def _add_token(model: Any) -> None:
    if has_idk_token(model):
        return
    head = model.get_output_embeddings()
    tokens = len(model.get_input_embeddings().weight)
    if not isinstance(head, nn.Linear) or head.out_features != tokens:
        raise TypeError(
            f"{type(model).__name__} has {tokens} tokens and the head {head}; an idk token needs an "
            "nn.Linear with an output for each"
        )
    # The random rows are replaced, so drawing them should not shift the user's random numbers.
    with torch.random.fork_rng(devices=[head.weight.device] if head.weight.is_cuda else []):
        model.resize_token_embeddings(tokens + 1, mean_resizing=False)
    head = model.get_output_embeddings()
    with torch.no_grad():
        for values in (model.get_input_embeddings().weight, head.weight, head.bias):
            if values is not None:
                values[-1] = values[:-1].mean(0)
    model.config.idk_token_id = tokens
