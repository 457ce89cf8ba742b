"""The profile of a training step, at toy size."""

import json
import sys

from bench import step_profile


def test_the_step_profile_covers_each_part(monkeypatch, capsys):
    flags = "--model small-cnn --batch-size 4 --rounds 1 --device cpu"
    monkeypatch.setattr(sys, "argv", ["script", *flags.split()])
    step_profile.main()
    result = json.loads(capsys.readouterr().out)
    assert list(result["step_ms"]) == ["fused", "oracle", "cross_entropy"]
    assert min(result["profile"].values()) > 0
