import json

import numpy as np
import pytest

import socrates_fast as sf

RANDOM = np.random.default_rng(0)
LABELS = RANDOM.integers(3, size=200)
A, B = (RANDOM.normal(size=(200, 3)) + margin * np.eye(3)[LABELS] for margin in (2.5, 1))
NAMES = np.array(["oak", "elm", "ash"])
ROWS = np.arange(200)
SHUFFLED = RANDOM.permutation(200)


@pytest.fixture(autouse=True)
def _files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write("a.csv", A)
    write("b.csv", B, SHUFFLED, [2, 0, 1])


def write(name, logits, rows=ROWS, order=(0, 1, 2), key="id", labels=LABELS):
    header = ",".join([key, "label", *(f"logit_{NAMES[column]}" for column in order)])
    cells = np.c_[np.char.add("s", ROWS.astype(str)), NAMES[labels], logits[:, order]]
    np.savetxt(name, cells[rows], "%s", ",", header=header, comments="")


@pytest.fixture
def compared(cli):
    def compared(*arguments):
        status, out, err = cli("compare", *arguments, "--bootstrap", 50, "--json")
        assert (status, err.count("read 200 rows")) == (0, 2), err
        return json.loads(out)

    return compared


def test_rows_are_joined_by_id_and_classes_by_name(compared, cli):
    expected = sf.compare_predictions(A, B, LABELS, idk=False, bootstrap=50)
    np.savez("b.npz", logits=B, labels=LABELS)
    for other, joined in (("b.csv", True), ("b.npz", False)):
        got = compared("a.csv", other)
        assert (got["n"], got["joined"], got["reading"]["b"]["file"]) == (200, joined, other)
        for name, each in expected.differences.items():
            assert [got[name]["difference"], *got[name]["interval"]] == pytest.approx(
                [each.difference, *each.interval]
            )
    out = cli("compare", "a.csv", "b.csv", "--bootstrap", 0)[1]
    assert "200 rows, paired by id" in out
    assert f"{expected.accuracy.difference:+.4f}" in out.splitlines()[2]


def test_a_table_of_confidences_gives_no_nll(compared):
    confidence = np.exp(B).max(1) / np.exp(B).sum(1)
    np.savetxt("c.csv", np.c_[LABELS, B.argmax(1), confidence], delimiter=",", header="label,pred,conf")
    got = compared("a.csv", "c.csv")
    assert got["nll"] is None
    for name in ("accuracy", "ece", "aurc"):
        assert got[name]["b"] == pytest.approx(getattr(sf.evaluate(B, LABELS, idk=False), name))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("a.csv fewer.csv", "the ids 's0' are not in fewer.csv"),
        ("fewer.csv a.csv", "the ids 's0' are not in fewer.csv"),
        ("a.csv fewer.csv --id=", "200 rows and fewer.csv has 199"),
        ("a.csv unnamed.csv", "different labels, as at id"),
        ("a.csv swapped.csv", "different labels, as at id"),
        ("a.csv", "exactly two"),
        ("a.csv .", "exactly two"),
        ("a.csv missing.csv", "missing.csv does not exist"),
        ("a.csv b.csv --plots p", "are for runs"),
        ("a.csv b.csv --bootstrap 1000000", "bootstrap is 1000000"),
        (". --kind probs", "are for two files"),
    ],
)
def test_files_that_do_not_pair_up_are_refused(cli, arguments, message):
    write("fewer.csv", B, ROWS[1:])
    write("unnamed.csv", B, SHUFFLED, key="note")
    write("swapped.csv", np.roll(B, 1, 1), labels=(LABELS + 1) % 3)
    status, out, err = cli("compare", *arguments.split())
    assert (status, out, err.count("\n")) == (2, "", 1)
    assert message in err
