"""Audits on classes that the model has never seen, and on images with no labels."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from sklearn.metrics import roc_auc_score

import socrates_fast as sf
from socrates_fast import workflows
from socrates_fast.predictions import Reading, limits
from socrates_fast.runs.run import Run

NAMES = np.array(["cat", "dog", "fox", "owl"])


@pytest.fixture(autouse=True)
def _in_a_new_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def month():
    """Saves a selector, and gives later rows of which the last 40 are owls, with their right figures."""
    logits = 4 * torch.randn(1000, 3, dtype=torch.float64)
    labels = torch.multinomial(logits.softmax(1), 1)[:, 0].numpy()
    selector = sf.Selector.fit(logits, labels, idk=False, risk=0.1, classes=NAMES[:3].tolist())
    selector.save("s.json")
    logits[-40:] /= 2
    labels[-40:] = 3
    _, confidence, accept = selector(logits)
    unseen = {"n": 40, "accepted": int(accept[-40:].sum()), "auroc": roc_auc_score(labels < 3, confidence)}
    return logits.numpy(), labels, unseen, (logits.argmax(1).numpy() == labels)[:-40].mean()


def write_table(path, **columns):
    rows = zip(*(column.tolist() for column in columns.values()), strict=True)
    Path(path).write_text("\n".join(",".join(map(str, row)) for row in [columns, *rows]))


@pytest.mark.parametrize(
    "arguments",
    [
        "t.csv --by site",
        "top.csv --by site",
        "x.npy --labels y.npy --unseen",
        "x.npy --labels y.txt --chunked",
    ],
)
def test_a_new_class_is_counted_by_the_audit_alone(cli, month, monkeypatch, arguments):
    logits, labels, unseen, accuracy = month
    monkeypatch.setattr(limits, "CHUNK_BYTES", 8000)
    own = {"label": NAMES[labels], "site": np.where(labels == 3, "barn", "town")}
    write_table("t.csv", **own, **{f"logit_{NAMES[k]}": logits[:, k] for k in (2, 0, 1)})
    confidence = torch.tensor(logits).softmax(1).amax(1)
    write_table("top.csv", **own, pred=NAMES[logits.argmax(1)], confidence=confidence)
    np.save("x.npy", logits)
    np.save("y.npy", labels)
    Path("y.txt").write_text("\n".join(NAMES[labels]))

    got = json.loads(cli("evaluate", *arguments.split(), "--selector", "s.json", "--json")[1])
    assert got["audit"]["unseen"] == pytest.approx(unseen)
    assert (got["n"], got["audit"]["n"], got["accuracy"]) == (960, 1000, pytest.approx(accuracy))
    assert got["unseen_classes"] == ["3" if "--unseen" in arguments else "owl"]
    if "--by" in arguments:
        barn = got["groups"][0]
        assert (barn["n"], barn["accuracy"], barn["risk"]) == (40, None, 1)


def test_a_number_beyond_the_classes_is_an_error_unless_it_is_declared(cli, month):
    logits, labels, _, _ = month
    np.savez("p.npz", logits=logits, labels=labels)
    status, _, err = cli("evaluate", "p.npz", "--selector", "s.json")
    assert (status, "pass --unseen" in err) == (2, True)
    assert "add --selector" in cli("evaluate", "p.npz", "--unseen")[2]
    found = workflows.evaluate("p.npz", selector="s.json", unseen=True, fit_temperature=True, profile=True)
    assert found.report.n + found.audit.unseen.n == 750
    assert found.rankings["confidence"].accuracy == found.report.accuracy

    np.save("x.npy", logits[-40:])
    np.save("y.npy", labels[-40:])
    for chunked in (False, True):
        found = workflows.evaluate(
            "x.npy", reading=Reading(labels="y.npy"), selector="s.json", unseen=True, chunked=chunked
        )
        assert (found.report, found.audit.unseen.n, found.audit.unseen.auroc) == (None, 40, None)


@pytest.fixture
def images():
    """A run with a selector, and in new/ 30 of its test images, of which the last 5 are called letters."""
    run = Run.open(shutil.copytree(Path(__file__).parents[1] / "samples" / "run", "run"))
    selector = workflows.threshold("run", coverage=0.6).selector
    images, labels = next(run.batches("test", 30))
    pixels = (images[:, 0] * 255).round().byte().numpy()
    names = [*map(str, labels[:25].tolist()), *["letter"] * 5]
    for row, name in enumerate(names):
        Path("new", name).mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels[row]).save(f"new/{name}/{row:02}.png")
    np.savez("new.npz", images=pixels, labels=names)
    np.savez("numbered.npz", images=pixels, labels=[*labels[:25], *[12] * 5])
    return selector.audit(run.load_model()(torch.tensor(pixels)[:, None] / 255), names)


@pytest.mark.parametrize("data", ["new", "new.npz", "numbered.npz"])
def test_images_of_a_new_class_do_not_stop_an_audit(cli, images, data):
    numbered = data == "numbered.npz"
    found = workflows.evaluate("run", data=data, selector="run/selector.json", unseen=numbered)
    assert (found.audit.accepted, found.audit.errors, found.report.n) == (images.accepted, images.errors, 25)
    assert vars(found.audit.unseen) == pytest.approx(vars(images.unseen))
    assert found.unseen_classes == ["label 12" if numbered else "letter"]
    assert f"true: {found.unseen_classes[0]} (unseen)" in [
        lines[1] for lines in found.sheet_sections()[0].captions
    ]
    status, _, err = cli("evaluate", "run", "--data", data)
    assert (status, ("label 12" if numbered else "add --selector") in err) == (2, True)


def test_a_folder_with_no_labels_gets_its_coverage_checked(cli, images):
    Path("loose/monday").mkdir(parents=True)
    for file in Path("new").glob("*/*.png"):
        shutil.copy(file, "loose/monday")
    audit = ("--selector", "run/selector.json")
    status, out, err = cli("evaluate", "run", "--data", "loose/monday", *audit, "--json")
    got = json.loads(out)["audit"]
    assert (status, got["n"], got["accepted"], got["status"]) == (0, 30, images.accepted, None)
    assert "read 30 images of loose/monday: no labels" in err
    assert "add --selector" in cli("evaluate", "run", "--data", "loose/monday")[2]

    with pytest.warns(UserWarning, match="if 'monday' is a class that the model lacks, add --unseen"):
        found = workflows.evaluate("run", data="loose", selector="run/selector.json")
    assert (found.audit.accepted, found.audit.unseen) == (images.accepted, None)
    (abstentions,) = found.sheet_sections()
    assert abstentions.title.endswith(f"of {30 - images.accepted}")
    status, out, _ = cli("evaluate", "run", "--data", "loose", *audit, "--unseen")
    assert (status, f"({images.accepted} of 30 rows)" in out) == (0, True)
