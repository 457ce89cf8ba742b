"""Small Transformers models with random weights, and one batch of tokens."""

import torch
from transformers import AutoConfig, AutoModelForCausalLM

VOCABULARY = 13
SAMPLES = 8
LENGTH = 6
TOKENS = torch.randint(3, VOCABULARY, (SAMPLES, LENGTH), generator=torch.Generator().manual_seed(0))
# Samples count from one to five positions, so that batches and ranks weigh differently.
COUNTED = torch.arange(LENGTH) > torch.arange(SAMPLES)[:, None] % 5
SIZES = {
    "vocab_size": VOCABULARY,
    "hidden_size": 16,
    "intermediate_size": 16,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "head_dim": 8,
    "initializer_range": 0.2,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
_BART = {"decoder_layers": 1, "decoder_attention_heads": 2, "encoder_ffn_dim": 16, "decoder_ffn_dim": 16}
_T5 = {"d_ff": 16, "d_kv": 8, "num_decoder_layers": 1, "decoder_start_token_id": 0}
_SWITCH = {"num_layers": 2, "num_experts": 2, "num_sparse_encoder_layers": 1, "num_sparse_decoder_layers": 1}
MORE_SIZES = {
    "bart": _BART | {"init_std": 0.2},
    "whisper": _BART | {"num_mel_bins": 4, "max_source_positions": 5, "decoder_start_token_id": 1},
    "t5": _T5,
    "switch_transformers": _T5 | _SWITCH | {"num_hidden_layers": 2, "num_decoder_layers": 2},
    "bamba": {
        "mamba_n_heads": 4,
        "mamba_d_head": 8,
        "mamba_d_state": 4,
        "mamba_chunk_size": 4,
        "use_cache": False,
    },
}
TRAINING = {
    "use_cpu": True,
    "disable_tqdm": True,
    "per_device_train_batch_size": 3,
    "gradient_accumulation_steps": 3,
    "num_train_epochs": 2,
    "optim": "sgd",
    "learning_rate": 0.1,
    "lr_scheduler_type": "constant",
    "max_grad_norm": 0,
    "save_strategy": "no",
}


def tiny(family, auto=AutoModelForCausalLM, dropout=0.0, **options):
    torch.manual_seed(0)
    config = AutoConfig.for_model(family, **SIZES | MORE_SIZES.get(family, {}) | options)
    for name, value in config.to_dict().items():
        if ("drop" in name or "jitter" in name) and isinstance(value, float):
            setattr(config, name, dropout)
    return auto.from_config(config)


def rows(labels=TOKENS):
    return [
        {"input_ids": tokens, "labels": own.masked_fill(~counted, -100), "index": number}
        for number, (tokens, own, counted) in enumerate(zip(TOKENS, labels, COUNTED, strict=True))
    ]
