import gc

import pytest


@pytest.fixture(autouse=True)
def _no_forced_collection(monkeypatch):
    """The trainers collect garbage before each run, which takes longer than these runs do."""
    monkeypatch.setattr(gc, "collect", lambda *generation: 0)


@pytest.fixture
def two_ranks(torchrun, request, tmp_path):
    """Run the test's own file as a script in two processes, which are given the test's folder."""
    assert "no sync of the running targets" not in torchrun(request.path, tmp_path).stderr
    return tmp_path
