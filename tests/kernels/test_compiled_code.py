"""Every kernel regime, compiled ahead of time under the installed Triton and under 3.6."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

OLD_TRITON = Path(sys.prefix) / "triton-3.6"  # `make test` puts it there.
KERNELS = {"loss_rows", "finish_loss", "loss_gradient", "scan_logits", "tally_rows", "softmax_rows"}


def environment(triton):
    variables = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    if triton == "3.6":
        if not OLD_TRITON.is_dir():
            pytest.skip(f"{OLD_TRITON} is absent")
        variables["PYTHONPATH"] = os.pathsep.join([str(OLD_TRITON), variables.get("PYTHONPATH", "")])
    return variables


def compiled(target, dtype, triton="installed"):
    command = [sys.executable, Path(__file__).with_name("ahead_of_time.py"), target, dtype]
    output = subprocess.check_output(command, env=environment(triton), text=True)
    kernels = [json.loads(line) for line in output.splitlines()]
    assert {code["kernel"] for code in kernels} == KERNELS
    return kernels


@pytest.mark.parametrize(("target", "dtype"), [("sm_80", "float16"), ("gfx942", "bfloat16")])
def test_every_regime_compiles(target, dtype):
    assert all(code["bytes"] > 0 for code in compiled(target, dtype))


@pytest.mark.parametrize("triton", ["installed", "3.6"])
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_sm_90_has_no_spills_and_moves_16_bytes_at_odd_widths(dtype, triton):
    kernels = compiled("sm_90", dtype, triton)
    assert [code for code in kernels if code["stack"] or code["local"]] == []

    readers = [code for code in kernels if code["kernel"] not in ("finish_loss", "tally_rows")]
    wide = [code for code in readers if code["width"] >= 1001 and not code["strided"]]
    assert {code["kernel"] for code in wide if code["width"] == 1001} == {code["kernel"] for code in readers}
    for code in wide:
        assert code["wide_loads"] > 0, code
        assert code["narrow_in_loops"] == 0, code
        assert code["wide_stores"] > 0 or code["kernel"] in ("loss_rows", "scan_logits"), code
    # Strided columns cannot be loaded 16 bytes at a time, so here the same search must find narrow loads.
    assert any(code["narrow_in_loops"] for code in readers if code["strided"])


def test_the_interpreter_of_triton_3_6_runs_the_kernels():
    tests = [
        Path(__file__).with_name("test_launches.py"),
        "-q",
        "-k",
        "every_kernel",
        "-p",
        "no:cacheprovider",
    ]
    subprocess.run([sys.executable, "-m", "pytest", *tests], env=environment("3.6"), check=True)
