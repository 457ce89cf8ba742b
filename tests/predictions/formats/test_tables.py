"""Each format gives its cells whole, at a cost that follows the file, or names what is wrong with it."""

import tracemalloc

import duckdb
import numpy as np
import pytest

from socrates_fast.predictions import limits, read_predictions, stream_predictions

ROW = "0,0.75,0.25,text\n"


@pytest.fixture
def read(tmp_path):
    def read(text, name="table.csv", **options):
        (tmp_path / name).write_text(text)
        return read_predictions(tmp_path / name, kind="probs", **options)

    return read


@pytest.mark.parametrize("later", [ROW, ROW.replace("text", 'text"'), ROW.replace("text", '"text"')])
def test_a_quotation_mark_left_open_far_down_is_refused(read, later):
    with pytest.raises(ValueError, match="quotation mark that opens in line 29902 is left open"):
        read("label,a,b,note\n" + ROW * 29900 + ROW.replace("text", '"text') + ROW * 50 + later + ROW * 48)


def test_quotation_marks_that_close_are_text(read):
    notes = ['"Hi" he said', '5" disk', '"two\nlines, 0.5 each"']
    data = read("label,a,b,note\n" + "".join(ROW.replace("text", note) for note in notes), keep=["note"])
    assert data.kept["note"].tolist() == ["Hi he said", '5" disk', "two\nlines, 0.5 each"]


@pytest.mark.parametrize(("name", "separator"), [("t.tsv", "\t"), ("t.csv", ";")])
def test_commas_in_a_list_do_not_split_it(read, name, separator):
    text = "label|tokens|a|b\n" + "0|[91, 20, 33, 4, 5, 6]|0.75|0.25\n" * 9
    assert read(text.replace("|", separator), name).values.tolist() == [[0.75, 0.25]] * 9


def test_a_row_that_says_true_is_no_header(read):
    assert read("confidence,correct\n0.9,true\n0.6,false\n").correct.tolist() == [True, False]


def test_one_long_cell_costs_only_its_own_length(read):
    text = "label,a,b,id\n" + ROW * 10_000 + ROW.replace("text", "x" * 200_000)
    tracemalloc.start()
    try:
        data = read(text, keep=["id"])
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert len(data.ids[-1]) == 200_000
    assert peak < 30 * len(text)


def test_32000_columns(read):
    header = ",".join(f"p{number}" for number in range(32_000))
    data = read(f"label,{header}\n" + f"31999,{'0,' * 31_999}1\n" * 2)
    assert (data.values.shape, data.values[:, -1].tolist()) == ((2, 32_000), [1, 1])
    assert len(str(data.summary)) < 300


def test_parquet_past_a_limit_is_refused_from_its_metadata(tmp_path, monkeypatch):
    path = tmp_path / "t.parquet"
    duckdb.sql("SELECT 0::TINYINT AS label FROM range(50000001)").write_parquet(str(path))
    # Only the footer is left to read.
    with path.open("r+b") as file:
        file.write(b"PAR1" + bytes(1000))
    with pytest.raises(ValueError, match="50,000,001 rows, and the limit is 50,000,000"):
        read_predictions(path)
    duckdb.sql("SELECT 0 AS label, 0.5 AS a, 0.5 AS b").write_parquet(str(path))
    monkeypatch.setattr(limits, "MAX_PARQUET_COLUMNS", 2)
    with pytest.raises(ValueError, match="3 columns, and the limit is 2"):
        read_predictions(path)


def test_a_file_larger_than_memory_is_read_in_chunks(tmp_path):
    np.lib.format.open_memmap(tmp_path / "x.npy", "w+", np.float32, (2**24, 2**10))
    np.lib.format.open_memmap(tmp_path / "y.npy", "w+", np.uint8, (2**24,))
    chunk = next(stream_predictions(tmp_path / "x.npy", labels=tmp_path / "y.npy"))
    assert 0 < chunk.values.nbytes <= 32 << 20


def test_running_out_of_memory_is_not_called_damage(write, model, cli, monkeypatch):
    def fail(*_, **__):
        raise MemoryError

    monkeypatch.setattr(np.lib.format, "read_array", fail)
    path = write({"logits": model.logits, "labels": model.labels}, "a.npz")
    assert cli("evaluate", path) == (2, "", f"error: there is not enough memory to read {path}\n")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('{"label": 0, "probs": [1, 0]}\n\n{"label": 0, "pro', "line 3 is not JSON"),
        ('[{"label": 0, "probs": [1, 0]}]', "line 1 is not an object"),
        (
            '{"label": 0, "probs": [1, 0]}\n{"label": 0, "probs": [1]}',
            "row 1 has 1 numbers in column 'probs'",
        ),
        ('{"label": 0, "probs": [1, 0]}\n{"label": 0}', "row 1 has '' in column 'probs', not a list"),
        (
            '{"label": 0, "probs": [1, 0]}\n{"probs": [1, 0]}',
            "row 1 is cut short or has nothing in column 'label'",
        ),
    ],
)
def test_bad_json_lines_are_refused_with_their_cause(read, text, message):
    with pytest.raises(ValueError, match=message):
        read(text, "t.jsonl")


def test_a_null_in_parquet_is_named(write):
    with pytest.raises(ValueError, match=r"row 1 .* in column 'label'"):
        read_predictions(write({"label": [0, None], "probs": [[1.0, 0], [1, 0]]}, "t.parquet"))
    with pytest.raises(ValueError, match=r"row 1 .* in column 'b'"):
        read_predictions(
            write({"label": [0, 1], "a": [0.5, 0.5], "b": [0.5, None]}, "t.parquet"), kind="probs"
        )


def test_a_workbook_says_which_sheet_was_read(write):
    import openpyxl

    path = write({"confidence": [0.9], "correct": [True]}, "t.xlsx")
    book = openpyxl.load_workbook(path)
    book.create_sheet("test").append(["confidence", "correct"])
    book.save(path)
    with pytest.warns(UserWarning, match=r"sheet 'Sheet' is read, and \['test'\] are not"):
        assert read_predictions(path).correct.tolist() == [True]
    path.write_bytes(path.read_bytes()[:-30])
    with pytest.raises(ValueError, match="truncated"):
        read_predictions(path)


def test_a_title_as_wide_as_the_table(read):
    assert read("Model,resnet,\nAccuracy,0.93,0.01\nlabel,a,b\n0,0.75,0.25\n").values.tolist() == [
        [0.75, 0.25]
    ]
