import pytest

from socrates_fast.benchmarking import timing


@pytest.fixture(autouse=True)
def short_turns(monkeypatch):
    monkeypatch.setattr(timing, "_TURN_SECONDS", 1e-4)
    monkeypatch.setattr(timing, "_LEAST_ROUND_SECONDS", 0)


@pytest.fixture(autouse=True)
def no_code_generation(monkeypatch):
    """Dynamo still traces each formula whole. Inductor would take half a minute over the first."""
    import torch

    compile = torch.compile
    monkeypatch.setattr(
        torch, "compile", lambda function, **options: compile(function, backend="eager", **options)
    )
