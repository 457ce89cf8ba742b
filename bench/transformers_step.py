"""Forward and backward of Transformers models with `fuse_head`, beside the same models without it.

    python -m bench.transformers_step [--only gemma2] [--rounds 5]

A batch is 4×256 tokens. Memory is the step's peak beyond the weights and their gradients. Gemma 2 and T5 have
random weights; distilgpt2 is downloaded, and is also run with `criterion.linear` called by hand.
"""

import argparse
import copy
import re
from statistics import median

import torch
import torch.nn.functional as F
import transformers

import socrates_fast as sf
from socrates_fast import benchmarking
from socrates_fast.integrations.huggingface import fuse_head

BATCH = (4, 256)
WORDS = 128_000
DRAWS = 256


def gemma2():
    sizes = {"hidden_size": 256, "intermediate_size": 1024, "num_hidden_layers": 2, "head_dim": 64}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2}
    return transformers.Gemma2ForCausalLM(transformers.Gemma2Config(vocab_size=WORDS, **sizes, **heads))


def t5():
    sizes = {"d_model": 256, "d_ff": 1024, "num_layers": 2, "num_heads": 4}
    config = transformers.T5Config(vocab_size=WORDS, decoder_start_token_id=0, **sizes)
    return transformers.T5ForConditionalGeneration(config)


def distilgpt2():
    return transformers.AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2")


MODELS = {"gemma2": gemma2, "t5": t5, "distilgpt2": distilgpt2}


def contenders(name, model):
    tokens = torch.randint(model.config.vocab_size, BATCH)

    def own_loss(fuse, draws=None):
        # The copies share their weights.
        twin = copy.deepcopy(model, {id(each): each for each in model.parameters()})
        if fuse:
            fuse_head(twin, draws=draws)
        return lambda: twin(input_ids=tokens, labels=tokens, use_cache=False).loss

    def by_hand():
        hidden = model.base_model(input_ids=tokens, use_cache=False).last_hidden_state
        return criterion.linear(hidden, model.lm_head.weight, F.pad(tokens[:, 1:], (0, 1), value=-100))

    criterion = sf.CrossEntropyLoss()
    if name == "distilgpt2":
        return {"by hand": by_hand, "fuse_head": own_loss(True)}
    return {"unfused": own_loss(False), "fuse_head": own_loss(True), f"{DRAWS} draws": own_loss(True, DRAWS)}


def measure(name, rounds):
    torch.manual_seed(0)
    model = MODELS[name]().train()
    gradients = sum(each.nbytes for each in model.parameters())

    def step(loss):
        def run():
            torch.manual_seed(0)
            value = loss()
            value.backward()
            model.zero_grad()
            return value.item()

        return run

    steps = {title: step(loss) for title, loss in contenders(name, model).items()}
    losses = [run() for run in steps.values()]
    if max(losses) - min(losses) > 1e-4 * max(losses):
        raise SystemExit(f"the losses of {name} differ: {losses}")
    peaks = {title: benchmarking.peak_memory(run, torch.device("cpu")) for title, run in steps.items()}
    turns = benchmarking.take_turns(steps, rounds)
    first = next(iter(turns.values()))
    for title, seconds in turns.items():
        memory = "" if peaks[title] is None else f"{(peaks[title] - gradients) / 1e6:.0f} MB"
        speed = median(theirs / own for theirs, own in zip(first, seconds, strict=True))
        print(f"| {name} | {title} | {median(seconds):.2f} s | {speed:.2f}× | {memory} |")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--only", default="", help=f"a regular expression for {', '.join(MODELS)}")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--threads", type=int, default=2)
    options = parser.parse_args()
    torch.set_num_threads(options.threads)
    print(benchmarking.machine(torch.device("cpu")))
    print("| Model | Step | Time | Speed | Memory |\n|---|---|---|---|---|")
    for name in MODELS:
        if re.search(options.only, name):
            measure(name, options.rounds)


if __name__ == "__main__":
    main()
