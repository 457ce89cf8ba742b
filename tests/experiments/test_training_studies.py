"""The studies of training methods, at toy size, so that a long run does not die on a typo."""

# ruff: noqa: F811

import json
import sys

import pytest

from experiments import evidence
from experiments import methods as study
from socrates_fast.workflows import training
from tests.training.conftest import _no_plots, blobs, train  # noqa: F401


def test_the_experiments_go_on_where_they_stopped(cli, train, blobs, tmp_path, monkeypatch, capsys):
    def call_here(command, stdout, stderr, env):
        status, out, err = cli(*command[3:])
        stdout.write(out)
        stderr.write(err)
        return status

    # A process for each command would spend most of a minute on imports.
    monkeypatch.setattr(study.subprocess, "call", call_here)
    done = train("ce-0", loss="ce", epochs=1).report_path
    written = done.stat().st_mtime_ns
    flags = "--methods ce --seeds 2 --epochs 1 --views 2 --batch-size 32 --flip --device cpu"
    monkeypatch.setattr(sys, "argv", ["script", "--data", str(blobs), "--out", str(tmp_path), *flags.split()])
    assert study.main() == 0
    assert done.stat().st_mtime_ns == written
    assert "| cross-entropy + temperature scaling | 2 |" in capsys.readouterr().out
    methods = json.loads((tmp_path / "comparison.json").read_text())["methods"]
    assert methods["cross-entropy"]["seeds"] == [0, 1]
    assert "min_gap" in json.loads((tmp_path / "ce-0" / "views.json").read_text())["rankings"]


def test_the_evidence_is_the_same_after_a_stop(blobs, tmp_path, monkeypatch, capsys):
    def gather(out, *more):
        flags = (
            "--model small-cnn --epochs 2 --train-rows 70 --tune-rows 30 --val-rows 50 --risk 0.5 --seeds 1"
        )
        flags += " --methods ce sat --noise 0.2 --jobs 1 --device cpu"
        monkeypatch.setattr(
            sys, "argv", ["script", "--data", str(blobs), "--out", str(out), *flags.split(), *more]
        )
        evidence.main()
        return json.loads((out / "evidence.json").read_text())["runs"]

    def stop_in_epoch_two(trainer, run, history, record=training._record):
        if len(history) == 2:
            raise KeyboardInterrupt
        record(trainer, run, history)

    with monkeypatch.context() as patch:
        patch.setattr(training, "_record", stop_in_epoch_two)
        with pytest.raises(KeyboardInterrupt):
            gather(tmp_path / "stopped")
    ce, _ = gather(tmp_path / "stopped")
    assert "| sat | best, averaged |" in capsys.readouterr().out
    assert gather(tmp_path / "whole", "--methods", "ce") == [ce]
    report = json.loads((tmp_path / "whole" / "ce-flipped-0.2-seed-0" / "report.json").read_text())
    assert ce["models"]["best, averaged"]["aurc"] == pytest.approx(report["aurc"])
    with pytest.raises(SystemExit, match="begun with other settings"):
        gather(tmp_path / "whole", "--epochs", "3")
