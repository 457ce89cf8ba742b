"""The trainer's scripts in bench/, at toy size, so that a long run does not die on a typo."""

import json
import sys

from bench import experiments, step_profile


def test_the_experiments_go_on_where_they_stopped(cli, train, blobs, tmp_path, monkeypatch, capsys):
    def call_here(command, stdout, stderr, env):
        status, out, err = cli(*command[3:])
        stdout.write(out)
        stderr.write(err)
        return status

    # A process for each command would spend most of a minute on imports.
    monkeypatch.setattr(experiments.subprocess, "call", call_here)
    done = train("ce-0", loss="ce", epochs=1).report_path
    written = done.stat().st_mtime_ns
    flags = "--methods ce --seeds 2 --epochs 1 --views 2 --batch-size 32 --flip --device cpu"
    monkeypatch.setattr(sys, "argv", ["script", "--data", str(blobs), "--out", str(tmp_path), *flags.split()])
    assert experiments.main() == 0
    assert done.stat().st_mtime_ns == written
    assert "| cross-entropy + temperature scaling | 2 |" in capsys.readouterr().out
    methods = json.loads((tmp_path / "comparison.json").read_text())["methods"]
    assert methods["cross-entropy"]["seeds"] == [0, 1]
    assert "min_gap" in json.loads((tmp_path / "ce-0" / "views.json").read_text())["rankings"]


def test_the_step_profile_covers_each_part(monkeypatch, capsys):
    flags = "--model small-cnn --batch-size 4 --rounds 1 --device cpu"
    monkeypatch.setattr(sys, "argv", ["script", *flags.split()])
    step_profile.main()
    result = json.loads(capsys.readouterr().out)
    assert list(result["step_ms"]) == ["fused", "oracle", "cross_entropy"]
    assert min(result["profile"].values()) > 0
