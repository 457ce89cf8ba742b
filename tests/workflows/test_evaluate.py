import json

import numpy as np
import pytest
import torch

import socrates_fast as sf
from socrates_fast.predictions import limits
from socrates_fast.workflows import source


@pytest.fixture(autouse=True)
def _files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    logits = 2 * torch.randn(300, 4)
    labels = torch.multinomial(logits[:, :3].softmax(1), 1)[:, 0]
    np.savez("p.npz", logits=logits, labels=labels, idk=True)
    np.save("x.npy", logits.numpy())
    np.save("y.npy", labels.numpy())


@pytest.fixture
def report(cli):
    def report(*arguments):
        status, out, err = cli("evaluate", *arguments, "--json")
        assert status == 0, err
        content = json.loads(out, parse_constant=pytest.fail)
        assert content.pop("reading")["rows"] == content["n"]
        return content

    return report


@pytest.mark.parametrize(
    ("name", "bins", "n", "accuracy", "ece", "mce"),
    [
        ("cifar10-resnet110.csv", 15, 10000, 0.9356, 0.0475035, 0.2957990),
        ("birds-resnet50.csv", 15, 2897, 0.731446, 0.0235350, 0.2728824),
        ("imagenet-resnext101.csv", 20, 50000, 0.79312, 0.0807363, 0.1919471),
    ],
)
def test_published_figures_are_reproduced(report, shared_data, name, bins, n, accuracy, ece, mce):
    pytest.importorskip("duckdb")
    got = report(shared_data / "predictions" / name, "--bins", bins)
    assert [got[key] for key in ("n", "accuracy", "ece", "mce")] == pytest.approx(
        [n, accuracy, ece, mce], abs=1e-6
    )


@pytest.mark.parametrize(
    ("name", "accuracy", "ece", "aurc"),
    [
        ("cifar10", 0.9294, 0.0326, 0.00849),
        ("20news", 0.9234, 0.2011, 0.0131),
        ("imdb", 0.8958, 0.0404, 0.0284),
    ],
)
def test_real_probabilities_agree_to_the_digits_known(report, shared_data, name, accuracy, ece, aurc):
    got = report(shared_data / "predictions" / f"{name}-probs.npz")
    assert [round(got["accuracy"], 4), round(got["ece"], 4), float(f"{got['aurc']:.3g}")] == [
        accuracy,
        ece,
        aurc,
    ]


def test_the_flags_reach_the_library(report, cli):
    expected = sf.evaluate(
        np.load("x.npy"), np.load("y.npy"), idk=True, bins=7, temperature=2.0, bootstrap=20
    )
    flags = ("--bins", 7, "--temperature", 2, "--bootstrap", 20)
    assert report("p.npz", *flags) == json.loads(json.dumps(expected.to_dict()))
    assert report("x.npy", "--labels", "y.npy", "--idk", *flags) == report("p.npz", *flags)
    assert cli("evaluate", "p.npz", *flags)[:2] == (0, f"{expected}\n")


def test_a_table_gives_the_same_as_the_arrays(report):
    pytest.importorskip("duckdb")
    np.savetxt(
        "t.tsv", np.c_[np.load("y.npy"), np.load("x.npy")], delimiter="\t", header="label\ta\tb\tc\tidk"
    )
    table = report("t.tsv", "--kind", "logits", "--idk")
    arrays = report("p.npz")
    assert [table["ece"], table["aurc"]] == pytest.approx([arrays["ece"], arrays["aurc"]], abs=1e-6)


def test_a_large_file_is_read_in_chunks_and_marked(report, cli, monkeypatch):
    exact = report("p.npz")
    monkeypatch.setattr(source, "EXACT_BYTES", 1000)
    monkeypatch.setattr(limits, "CHUNK_BYTES", 4000)
    arguments = ("x.npy", "--labels", "y.npy", "--idk")
    binned = report(*arguments)
    assert (binned["binned"], exact["binned"], binned["n"]) == (True, False, 300)
    assert [binned["ece"], binned["nll"]] == pytest.approx([exact["ece"], exact["nll"]], abs=1e-6)
    assert report(*arguments, "--exact") == exact

    logits = np.load("x.npy")
    logits[222, 1] = np.nan
    np.save("x.npy", logits)
    for mode in ("--chunked", "--exact"):
        status, out, err = cli("evaluate", *arguments, mode)
        assert (status, out) == (2, "")
        assert "row 222" in err


def test_max_ece_is_a_gate(report, cli):
    ece = report("p.npz")["ece"]
    assert cli("evaluate", "p.npz", "--max-ece", ece)[0] == 0
    status, out, err = cli("evaluate", "p.npz", "--max-ece", ece * 0.99, "--json")
    assert (status, json.loads(out)["ece"]) == (1, ece)
    assert "above --max-ece" in err


@pytest.mark.filterwarnings("default")
def test_an_undeclared_idk_warns_on_stderr_only(cli):
    status, out, err = cli("evaluate", "x.npy", "--labels", "y.npy", "--json")
    assert (status, json.loads(out)["n"]) == (0, 300)
    assert "--idk" in err


def test_logits_of_views_compare_every_score(report, cli, tmp_path):
    logits = np.load("x.npy")
    np.savez("v.npz", logits=np.stack([logits, logits / 2]), labels=np.load("y.npy"), idk=True)
    got = report("v.npz", "--plots", "plots", "--plot-format", "pdf")
    assert got["aurc"] == got["rankings"]["confidence"]["aurc"] == report("p.npz")["aurc"]
    assert got["rankings"]["min_gap"]["aurc"] == pytest.approx(
        report("p.npz", "--temperature", 2, "--profile")["rankings"]["gap"]["aurc"]
    )
    drawn = {path.name for path in (tmp_path / "plots").iterdir()}
    assert drawn == {"confusion.pdf", "reliability.pdf", "risk_coverage.pdf", "profiles.pdf", "scores.pdf"}
    assert "Zoom into min_confidence in (0.4, 0.5]" in cli("evaluate", "v.npz", "--zoom", 0.45)[1]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("[bold]missing.npz", "[bold]missing.npz does not exist"),
        ("missing.npy", "missing.npy does not exist"),
        ("x.npy", "--labels"),
        ("x.npy --chunked", "--labels"),
        ("p.npz --bins 0", "--bins is 0"),
        ("p.npz --bins 1000000000", "--bins is 1000000000"),
        ("p.npz --bootstrap 1000000", "--bootstrap is 1000000"),
        ("p.npz --max-ece 5", "fraction"),
        ("p.npz --max-ece nan", "fraction"),
        ("p.npz --temperature 0", "temperature"),
        ("p.npz --views 25", "is a file"),
        ("p.npz --split val", "is a file"),
        ("p.npz --data p.npz", "is a file"),
        ("p.npz --fit-temperature --temperature 2", "not both"),
        ("p.npz --selector missing.json", "missing.json"),
        ("p.npz --chunked", "only a .npy"),
        ("p.npz --plots y.npy", "needs a folder"),
        ("p.npz --zoom 2", "confidence in (0, 1]"),
        ("x.npy --labels y.npy --chunked --bootstrap 9", "--exact"),
        ("x.npy --labels y.npy --kind probs --idk", "row 0"),
        ("p.npz --html p.npz", "must end in .html"),
        (".", "not a run folder"),
    ],
)
def test_bad_input_exits_2_with_one_message(cli, arguments, message):
    status, out, err = cli("evaluate", *arguments.split())
    assert (status, out, err.count("\n")) == (2, "", 1)
    assert message in err
