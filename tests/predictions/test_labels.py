"""One-hot labels, and labels of classes that the model lacks."""

import numpy as np
import pytest

from socrates_fast.predictions import KnownModel, Reading, limits, read_predictions, stream_predictions

pytestmark = pytest.mark.filterwarnings("error")
SHUFFLED = np.random.default_rng(0).permutation(120)


def by_class(values, names, pattern="{}"):
    return {pattern.format(name): column for name, column in zip(names, values.T, strict=True)}


@pytest.mark.parametrize("name", ["p.npz", "t.jsonl", "t.csv"])
def test_one_hot_rows(read_back, model, name):
    marks = np.eye(3, dtype=int)[model.labels]
    assert read_back({"logits": model.logits, "labels": marks}, name).labels.tolist() == model.labels.tolist()
    for row, found in (([0, 0, 0], "no ones"), ([1, 0, 1], "2 ones"), ([2, 1, 0], "a value other")):
        marks[7] = row
        with pytest.raises(ValueError, match=f"in row 7 have {found}"):
            read_back({"logits": model.logits, "labels": marks}, name)
    with pytest.raises(ValueError, match="have 4 columns; one-hot labels would have 3"):
        read_back({"logits": model.logits, "labels": np.eye(4, dtype=int)[model.labels]}, name)


def test_one_hot_pixels(read_back, model):
    logits = model.logits.reshape(6, 20, 3).swapaxes(1, 2)
    marks = np.eye(3, dtype=bool)[model.labels].reshape(6, 20, 3).swapaxes(1, 2)
    data = read_back({"logits": logits, "labels": marks}, "p.npz", class_dim=1)
    assert data.labels.ravel().tolist() == model.labels.tolist()


@pytest.mark.parametrize(
    ("name", "pattern", "dtype", "classes"),
    [
        ("y.xlsx", "{}", int, ["oak", "elm", "ash"]),
        ("y.csv", "species_{}", bool, ["oak", "elm", "ash"]),
        ("y.parquet", "{}", float, ["gold", "C", "C++"]),
    ],
)
def test_one_hot_columns_of_a_second_file_go_by_name(read_back, write, model, name, pattern, dtype, classes):
    others = {"id": model.ids[SHUFFLED], "site": ["N", "S"] * 60, "is_test": [0, 1] * 60}
    marks = np.eye(3, dtype=dtype)[model.labels[SHUFFLED]]
    labels = write(others | by_class(marks[:, ::-1], classes[::-1], pattern), name)
    outputs = {"id": model.ids, "is_test": [1] * 120} | by_class(model.probs, classes, "prob_{}")
    data = read_back(outputs, labels=labels, id="id")
    assert (data.labels.tolist(), data.classes) == (model.labels.tolist(), classes)


@pytest.mark.parametrize("header", ["", "oak,elm,ash", "1,2,3"])
def test_one_hot_columns_go_in_order_beside_unnamed_outputs(tmp_path, model, monkeypatch, header):
    monkeypatch.setattr(limits, "CHUNK_BYTES", 4000)
    labels = model.labels.clip(max=1)
    np.save(tmp_path / "x.npy", model.logits)
    np.savetxt(tmp_path / "y.csv", np.eye(3)[labels], "%d", ",", header=header, comments="")
    chunks = stream_predictions(tmp_path / "x.npy", labels=tmp_path / "y.csv", idk=False)
    assert np.concatenate([chunk.labels for chunk in chunks]).tolist() == labels.tolist()


def test_one_hot_columns_beside_the_outputs_need_a_flag(read_back, model):
    columns = by_class(np.eye(3)[model.labels], range(3), "y{}") | by_class(model.probs, range(3), "prob{}")
    with pytest.raises(ValueError, match=r"pass --label NAME, .* --label FIRST\.\.LAST"):
        read_back(columns)
    assert read_back(columns, label="y0..y2").labels.tolist() == model.labels.tolist()


def test_one_hot_rows_count_from_zero_under_headers_that_count_from_one(read_back, tmp_path, model):
    rows = model.labels > 0
    np.save(tmp_path / "y.npy", np.eye(3)[model.labels[rows]])
    data = read_back(by_class(model.probs[rows], "123", "prob{}"), labels=tmp_path / "y.npy")
    assert data.labels.tolist() == model.labels[rows].tolist()


@pytest.mark.parametrize("pattern", ["{}", "logit_{}"])
def test_names_that_the_model_lacks_follow_its_classes(write, model, pattern):
    names = np.r_[["fir"] * 50, ["yew"] * 5, model.names[55:]]
    path = write({"label": names} | by_class(model.logits, model.classes, pattern))
    known = KnownModel(model.classes.tolist(), "logits", "names")
    data = read_predictions(path, model=known, reading=Reading(ignore_index=4))
    assert (data.unseen, data.classes) == (["fir", "yew"], ["oak", "elm", "ash"])
    assert data.labels.tolist() == [3] * 50 + [5] * 5 + model.labels[55:].tolist()
    path = write({"label": ["fir"] * 120} | by_class(model.logits, model.classes, pattern))
    with pytest.raises(ValueError, match="none of the labels 'fir' is a class"):
        read_predictions(path, model=known)


def test_numbers_that_the_model_lacks_must_be_asked_for(tmp_path, model, monkeypatch):
    monkeypatch.setattr(limits, "CHUNK_BYTES", 4000)
    labels = np.r_[9, model.labels[1:-2], 3, 9]
    np.save(tmp_path / "x.npy", model.logits)

    def read(labels, unseen):
        np.save(tmp_path / "y.npy", labels)
        known = KnownModel(["0", "1", "2"], "logits", unseen)
        return list(stream_predictions(tmp_path / "x.npy", labels=tmp_path / "y.npy", model=known))

    chunks = read(labels, "all")
    assert (chunks[0].labels[0], chunks[-1].labels[-2:].tolist(), chunks[-1].unseen) == (
        3,
        [4, 3],
        ["9", "3"],
    )
    with pytest.raises(ValueError, match=r"label 9 in row 0 is out of range.*--unseen"):
        read(labels, "names")
    with pytest.raises(ValueError, match="label -9 in row 0 is out of range"):
        read(-labels, "all")


def test_an_unseen_class_beside_one_probability(write):
    path = write({"label": ["stay", "churn", "died"], "p": [0.1, 0.9, 0.5]})
    known = KnownModel(["stay", "churn"], "probs", "names")
    data = read_predictions(path, model=known, reading=Reading(positive="churn"))
    assert (data.labels.tolist(), data.unseen) == ([0, 1, 2], ["died"])


def test_a_selector_names_the_classes_of_unnamed_outputs(write, model):
    path = write({"logits": model.logits, "labels": model.names}, "p.npz")
    data = read_predictions(path, model=KnownModel(model.classes.tolist(), "logits"))
    assert data.labels.tolist() == model.labels.tolist()
