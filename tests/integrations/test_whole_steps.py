"""The three examples of a whole step, and the command that times them, at tiny sizes."""

import json

import pytest
import torch

import socrates_fast as sf
from bench import steps, tables
from examples import many_classes, segmentation

WORDS = ["[UNK]", "one", "two", "three", "four", "five"]


@pytest.fixture
def language_model_folder(tmp_path):
    transformers = pytest.importorskip("transformers")
    tokenizers = pytest.importorskip("tokenizers")
    tokenizer = tokenizers.Tokenizer(
        tokenizers.models.WordLevel({x: n for n, x in enumerate(WORDS)}, "[UNK]")
    )
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer).save_pretrained(tmp_path / "model")
    config = transformers.GPT2Config(
        vocab_size=len(WORDS), n_positions=32, n_embd=24, n_layer=1, bos_token_id=0, eos_token_id=0
    )
    transformers.GPT2LMHeadModel(config).save_pretrained(tmp_path / "model")
    return tmp_path / "model"


def test_the_segmentation_example_learns():
    report = segmentation.main(["--classes", "3", "--side", "64", "--images", "24", "--epochs", "2"])
    assert report.n == 16 * 63 * 64
    assert report.accuracy > 0.7


def test_the_example_with_many_classes_learns():
    report = many_classes.main(["--classes", "50", "--samples", "1024", "--batch-size", "64"])
    assert report.accuracy > 0.9


def test_the_language_model_example_learns_to_count(tmp_path, language_model_folder, capsys):
    from examples import language_model

    (tmp_path / "text.txt").write_text("one two three four five " * 700)
    flags = [tmp_path / "text.txt", "--model", language_model_folder, "--out", tmp_path, "--length", 28]
    text = language_model.main(list(map(str, [*flags, "--lr", 0.02])))
    assert text.split() == (WORDS[1:] * 6)[:28]
    printed = capsys.readouterr().out
    assert "fused with the loss: True" in printed
    assert "38 are offered, and 38 right" in printed
    assert sf.Selector.load(tmp_path / "selector.json").accepts([1.0]).tolist() == [True]


def test_each_step_is_measured_and_tabulated(tmp_path, language_model_folder):
    common = [
        "--out",
        str(tmp_path / "steps.json"),
        "--rounds",
        "1",
        "--threads",
        str(torch.get_num_threads()),
    ]
    for example, flags in {
        "language_model": f"--model {language_model_folder} --length 8",
        "segmentation": "--classes 3 --side 32 --batch-size 2",
        "many_classes": "--classes 20000 --batch-size 8",
    }.items():
        steps.main([*common, "--only", example, "--", *flags.split()])
    results = json.loads((tmp_path / "steps.json").read_text())
    assert list(results["cases"]) == list(steps.EXAMPLES)
    # The head's weight and Adam's two averages of it last, and its gradient comes and goes.
    weight = 4 * 20000 * many_classes.WIDTH
    assert 3.9 * weight < results["cases"]["many_classes"]["peak_bytes"]["cross_entropy"] < 7 * weight
    assert "| A small encoder, 20,000 classes, batch 8 |" in tables.step_table(results)
