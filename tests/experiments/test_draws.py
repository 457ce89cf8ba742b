import json

import pytest
import torch

from experiments import draws


def test_the_study_of_draws_runs_and_resumes(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(draws, "CHECKS", 2)
    monkeypatch.setattr(torch, "set_num_threads", lambda _: None)
    (text := tmp_path / "text.txt").write_text(
        " ".join(f"w{word}" for word in torch.randint(600, (2000,)).tolist())
    )
    out = tmp_path / "draws.json"
    arguments = f"{text} --out {out} --seeds 1 --classes 600 --steps 2".split()
    draws.main(arguments)
    first = capsys.readouterr().out
    for curves in json.loads(out.read_text())["runs"].values():
        # At 600 classes, 256 draws are exact and 32 are not.
        assert curves["256 draws"][1]["all"] == curves["exact"][1]["all"] != curves["32 draws"][1]["all"]
    draws.main(arguments)
    again = capsys.readouterr().out
    assert first.endswith(again)
    assert again.count("draws |") == 4
    with pytest.raises(SystemExit):
        draws.main([*arguments, "--steps", "3"])
