"""Installing with no compiler, and running with no Triton. `.ci/wheel` checks the build with a compiler."""

import json
import os
import shutil
import subprocess
import sys
import sysconfig
import tarfile
import zipfile
from pathlib import Path

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import socrates_fast as sf

ROOT = Path(__file__).parents[2]


def run(*arguments, cwd, **environment):
    command = [sys.executable, *map(str, arguments)]
    result = subprocess.run(command, cwd=cwd, env=os.environ | environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    return result


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    """A folder with the sdist, and the wheel that it gives with neither a compiler nor torch."""
    pytest.importorskip("build")
    folder = tmp_path_factory.mktemp("built")
    generated = shutil.ignore_patterns(".*", "*.so", "*.egg-info", "__pycache__")

    def leave(parent, names):
        return generated(parent, names) | (
            {"build", "dist", "runs", "shared"} if Path(parent) == ROOT else set()
        )

    shutil.copytree(ROOT, folder / "source", ignore=leave)
    (folder / "torch.py").write_text("raise SystemExit('the build imported torch')")
    absent = {"CC": "no-such-compiler", "CXX": "no-such-compiler", "PYTHONPATH": str(folder)}
    run("-m", "build", "--no-isolation", "--outdir", ".", "source", cwd=folder, **absent)
    return folder


def test_the_sdist_has_every_source_and_the_wheel_only_the_packages(built):
    def files(folder, *suffixes):
        found = (path for path in (ROOT / folder).rglob("*") if path.suffix in suffixes)
        return {path.relative_to(ROOT).as_posix() for path in found}

    with tarfile.open(next(built.glob("*.tar.gz"))) as sdist:
        assert files("kernels", ".h", ".cpp") <= {name.partition("/")[2] for name in sdist.getnames()}
    with zipfile.ZipFile(next(built.glob("*.whl"))) as wheel:
        installed = {name for name in wheel.namelist() if ".dist-info/" not in name}
    sources = files("socrates_fast", ".py", ".typed", ".html", ".css", ".jinja") | files(
        "kernels", ".py", ".typed"
    )
    assert installed == {name.removeprefix("kernels/") for name in sources}
    assert {"socrates_fast/py.typed", "socrates_kernels/py.typed"} <= installed


def test_with_no_compiler_it_trains_on_the_oracle_and_says_so_once(built, tmp_path):
    shutil.unpack_archive(next(built.glob("*.whl")), tmp_path / "installed", "zip")
    # With -S no .pth file runs, so an editable install cannot lend the checkout's extension.
    path = os.pathsep.join([str(tmp_path / "installed"), sysconfig.get_path("purelib")])
    command = "-S -m socrates_fast train --device cpu --epochs 3 --out run --json"
    result = run(*command.split(), cwd=tmp_path, PYTHONPATH=path, PYTHONWARNINGS="always::UserWarning")
    assert result.stderr.count("slow reference backend") == result.stderr.count("C++ compiler") == 1
    assert json.loads((tmp_path / "run" / "config.json").read_text())["backend"] == "reference"
    assert json.loads(result.stdout)["accuracy"] > 0.8


WITHOUT_TRITON = """
import sys, torch
from torch._subclasses import FakeTensorMode

if sys.argv[1] == "Triton is not installed":
    sys.modules["triton"] = None
import socrates_fast as sf

def step(device):
    logits, labels = torch.tensor([[0.5, 0.3, 0.2]], device=device).log(), torch.tensor([0], device=device)
    print(sf.backend_for(logits), f"{sf.socrates_loss(logits, labels, None):.6f}")

step("cpu")
for _ in range(2):
    if torch.cuda.is_available():
        step("cuda")
    else:
        with FakeTensorMode():
            print(sf.backend_for(torch.empty(1, 3, device="cuda")))
"""


@pytest.mark.parametrize("lack", ["Triton is not installed", "Triton needs a C compiler"])
def test_with_no_triton_a_gpu_gets_the_oracle_and_one_warning(lack):
    script = ("-W", "always::UserWarning", "-c", WITHOUT_TRITON, lack)
    result = run(*script, cwd=ROOT, CC="no-such-compiler", TRITON_INTERPRET="0")
    on_cpu, *on_gpu = result.stdout.splitlines()
    assert on_cpu == "cpu 0.173287"
    assert on_gpu == ["reference 0.173287" if torch.cuda.is_available() else "reference"] * 2
    assert result.stderr.count(lack) == 1


def test_the_oracle_uses_nothing_that_apples_gpus_lack():
    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, operator, types, arguments=(), named=None):
            result = operator(*arguments, **(named or {}))
            used.add((operator.__name__.partition(".")[0], getattr(result, "dtype", None)))
            return result

    used = set()
    logits = torch.randn(2, 5, 3, requires_grad=True)
    criterion = sf.SocratesLoss(2, label_smoothing=0.1, weight=torch.ones(4), backend="reference")
    with Watch():
        criterion(logits, torch.zeros(2, 3, dtype=torch.int64), torch.arange(2)).backward()
    assert ("scatter_reduce", torch.int32) in used
    assert ("scatter_reduce", torch.int64) not in used
    assert not [name for name, dtype in used if dtype == torch.float64 or name == "_assert_async"]
