"""Fine-tune a language model on a text file, and certify when its completions can be offered.

    python examples/language_model.py book.txt

The last fifth of the text is held out. A completion is right if it is how that text goes on, and the model
offers only those above a confidence that keeps the error rate within --risk. Downloads 353 MB.
"""

from argparse import ArgumentParser
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, TrainingArguments, default_data_collator

import socrates_fast as sf
from socrates_fast.integrations.huggingface import SocratesTrainer, add_idk_label, answer_confidence

PROMPT_TOKENS = 16
ANSWER_TOKENS = 2


def parse(arguments=None):
    parser = ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path)
    parser.add_argument("--model", default="distilbert/distilgpt2")
    parser.add_argument("--out", default="runs/language-model")
    parser.add_argument("--length", type=int, default=256)
    parser.add_argument("--batch-size", type=int, default=4)
    parser.add_argument("--lr", type=float, default=5e-5)
    parser.add_argument("--risk", type=float, default=0.3)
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


def complete(model, prompts, tokens):
    """The next tokens of each prompt, and the confidence in all of them together."""
    prompts = prompts.to(model.device)
    output = model.generate(
        prompts,
        attention_mask=torch.ones_like(prompts),
        min_new_tokens=tokens,
        max_new_tokens=tokens,
        suppress_tokens=[model.config.idk_token_id],
        pad_token_id=model.config.eos_token_id,
        output_logits=True,
        return_dict_in_generate=True,
    )
    return output.sequences[:, -tokens:].cpu(), answer_confidence(model, output).cpu()


def certify(model, held_out, risk):
    """The certificate assumes independent prompts like those to come, which one text's only approximate."""
    width = PROMPT_TOKENS + ANSWER_TOKENS
    prompts, truth = held_out.unfold(0, width, width).split([PROMPT_TOKENS, ANSWER_TOKENS], 1)
    batches = [complete(model, batch, ANSWER_TOKENS) for batch in prompts.split(64)]
    answers, confidence = map(torch.cat, zip(*batches, strict=True))
    right = (answers == truth).all(1)
    print(f"{right.sum()} of {len(right)} completions are right")
    try:
        selector = sf.Selector.from_scores(confidence, right, risk=risk)
    except ValueError as error:
        raise SystemExit(f"no threshold can be certified: {error}") from None
    offered = selector.accepts(confidence)
    print(f"certified at a risk of {risk:.0%}: {offered.sum()} are offered, and {right[offered].sum()} right")
    return selector


def main(arguments=None):
    options = parse(arguments)
    tokenizer = AutoTokenizer.from_pretrained(options.model)
    tokens = torch.tensor(tokenizer.encode(options.text.read_text(encoding="utf-8"), verbose=False))
    training, held_out = tokens.tensor_split([len(tokens) * 4 // 5])
    if len(training) < options.length or len(held_out) < PROMPT_TOKENS + ANSWER_TOKENS:
        raise SystemExit(
            f"{options.text} has only {len(tokens)} tokens, too few for --length {options.length}"
        )
    blocks = training.unfold(0, options.length, options.length)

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

    selector = certify(model.eval(), held_out, options.risk)
    selector.save(Path(options.out, "selector.json"))

    prompt = blocks[:1, :8]
    text = tokenizer.decode(torch.cat([prompt, complete(model, prompt, 20)[0]], 1)[0])
    print(text)
    return text


if __name__ == "__main__":
    main()
