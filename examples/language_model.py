"""Fine-tune a causal language model on a text file, with an idk token. Downloads 353 MB.

python examples/language_model.py book.txt
"""

from argparse import ArgumentParser
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, TrainingArguments, default_data_collator

import socrates_fast as sf
from socrates_fast.integrations.huggingface import SocratesTrainer, add_idk_label


def parse(arguments=None):
    parser = ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path)
    parser.add_argument("--model", default="distilbert/distilgpt2")
    parser.add_argument("--out", default="runs/language-model")
    parser.add_argument("--length", type=int, default=256)
    parser.add_argument("--batch-size", type=int, default=4)
    parser.add_argument("--lr", type=float, default=5e-5)
    return parser.parse_args(arguments)


def training_arguments(options, **more):
    return TrainingArguments(
        options.out,
        per_device_train_batch_size=options.batch_size,
        learning_rate=options.lr,
        num_train_epochs=1,
        save_strategy="epoch",
        **more,
    )


def main(arguments=None):
    options = parse(arguments)
    tokenizer = AutoTokenizer.from_pretrained(options.model)
    tokens = torch.tensor(tokenizer.encode(options.text.read_text(encoding="utf-8"), verbose=False))
    if len(tokens) < options.length:
        raise SystemExit(f"{options.text} has {len(tokens)} tokens, fewer than --length {options.length}")
    blocks = tokens.unfold(0, options.length, options.length)

    model = add_idk_label(AutoModelForCausalLM.from_pretrained(options.model))
    trainer = SocratesTrainer(
        model,
        training_arguments(options),
        criterion=sf.SocratesLoss(None),  # One pass visits each token once, so no target is stored.
        train_dataset=[{"input_ids": block, "labels": block} for block in blocks],
        data_collator=default_data_collator,
        processing_class=tokenizer,
    )
    trainer.train()
    print("the head was fused with the loss:", trainer.head_is_fused)

    prompt = blocks[:1, :8].to(model.device)
    output = model.eval().generate(
        prompt,
        attention_mask=torch.ones_like(prompt),
        max_new_tokens=20,
        suppress_tokens=[model.config.idk_token_id],
    )
    text = tokenizer.decode(output[0])
    print(text)
    return text


if __name__ == "__main__":
    main()
