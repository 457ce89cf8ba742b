import csv
import json
import shutil
from pathlib import Path

import numpy as np
from PIL import Image
from sklearn.datasets import load_digits

from socrates_fast.runs import suspects
from socrates_fast.workflows import training as loop
from tests.release.inputs import write_images

RELEASE = Path(__file__).parents[1] / "samples" / "0.1.0"


def test_the_lowest_targets_are_the_flipped_digits(cli, tmp_path, monkeypatch):
    for module, plot in ((loop, "report_plots"), (loop, "history_plot"), (suspects, "sheet_plot")):
        monkeypatch.setattr(module, plot, lambda *_: [])
    loop.train(tmp_path, label_noise=0.2, epochs=5, device="cpu")
    status, out, err = cli("suspects", tmp_path, "--top", 150, "--csv")
    rows = list(csv.DictReader(out.splitlines()))
    assert (status, len(rows), list(rows[0])) == (0, 150, ["sample", "label", "target"])
    assert (np.diff([float(row["target"]) for row in rows]) >= 0).all()
    truth = load_digits().target
    flipped = sum(row["label"] != str(truth[int(row["sample"])]) for row in rows)
    assert flipped >= 0.85 * 150
    assert f"{flipped} of these 150 are among the 230 flipped" in err


def test_files_are_named_and_drawn(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_images(Path("images"))
    shutil.copytree(RELEASE / "socrates", "run")
    found = json.loads(cli("suspects", "run", "--top", 3, "--json")[1])
    assert [Path(each["sample"]).parent.name == each["label"] for each in found["suspects"]] == [True] * 3
    assert np.asarray(Image.open(found["sheet"])).std() > 0


def test_a_loss_with_no_targets_is_refused(cli):
    status, out, err = cli("suspects", RELEASE / "ccl-sc")
    assert (status, out) == (2, "")
    assert "train with --loss socrates or sat" in err
