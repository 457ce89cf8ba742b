import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from socrates_fast.storage import Format, atomic, write_json

SIZES = Format("sizes", (lambda old: old | {"mm": old["cm"] * 10}, lambda old: old | {"mm": [old["mm"]]}))


@pytest.mark.parametrize(
    "stored", [{"version": 1, "cm": 2}, {"version": 2, "mm": 20}, {"version": 3, "mm": [20]}]
)
def test_every_version_takes_only_the_steps_that_it_lacks(stored):
    today = SIZES.upgrade({"format": "sizes", **stored}, "file")
    assert (today["version"], today["mm"]) == (3, [20])


@pytest.mark.parametrize(
    ("stored", "message"),
    [
        ({"format": "colours", "version": 1}, "file is not a sizes file"),
        ({"version": 4}, "version 4, and this release reads up to 3; upgrade"),
        ({"version": "1"}, "version '1'"),
        ({"version": 1}, "file is damaged: it has no 'cm'"),
    ],
)
def test_what_cannot_be_upgraded_is_refused(stored, message):
    with pytest.raises(ValueError, match=message):
        SIZES.upgrade({"format": "sizes", **stored}, "file")


def test_a_folder_is_named_where_a_file_should_be(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(OSError, match=r"cannot write \.: it is a folder"):
        write_json(".", {})


def test_two_threads_write_one_path_at_once(tmp_path):
    both_writing = threading.Barrier(2, timeout=10)

    def write(text):
        with atomic(tmp_path / "file.txt") as partial:
            partial.write_text(text)
            both_writing.wait()

    with ThreadPoolExecutor(2) as pool:
        list(pool.map(write, ["one", "other"]))
    assert [path.read_text() for path in tmp_path.iterdir()] in (["one"], ["other"])
