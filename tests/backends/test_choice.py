import sysconfig

import pytest
import torch
from torch._subclasses import FakeTensorMode

from socrates_fast import backends


def test_without_python_h_a_gpu_gets_the_oracle_and_one_warning(monkeypatch, tmp_path):
    pytest.importorskip("triton")
    for name in ("TRITON_INTERPRET", "CPATH", "C_INCLUDE_PATH"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setattr(sysconfig, "get_path", lambda *_: str(tmp_path))
    monkeypatch.setitem(backends._missing, "triton", backends._why_no_triton())
    monkeypatch.setattr(backends, "_warned", set())
    with FakeTensorMode(), pytest.warns(UserWarning, match="Python.h.*python3-dev") as caught:
        assert [backends.backend_for(torch.empty(1, 3, device="cuda")) for _ in range(2)] == ["reference"] * 2
    assert len(caught) == 1

    (tmp_path / "other").mkdir()
    (tmp_path / "other" / "Python.h").touch()
    monkeypatch.setenv("CPATH", str(tmp_path / "other"))
    assert backends._why_no_triton() is None
