"""Compile, with no GPU, every kernel that the real launchers would launch, and describe the code as JSON.

    python tests/kernels/ahead_of_time.py sm_90 bfloat16

It is a program of its own, because Triton cannot compile in a process that has its interpreter on.
"""

import json
import re
import subprocess
import sys
import tempfile
from types import SimpleNamespace

import torch
import triton
from triton.backends.compiler import GPUTarget

from socrates_kernels.gpu import GpuKernels, shapes
from socrates_kernels.gpu.launch import Kernel
from socrates_kernels.interface import MEAN, SOCRATES_AUTHORS, LossSpec, Tally

TARGETS = {
    "sm_80": GPUTarget("cuda", 80, 32),
    "sm_90": GPUTarget("cuda", 90, 32),
    "gfx942": GPUTarget("hip", "gfx942", 64),
}


def launches(dtype):
    """One launch of each regime, recorded and not run, with an odd width that leads to it."""
    recorded, kernels = {}, GpuKernels()

    def record(kernel, programs, warps, tensors, numbers, constants):
        recorded.setdefault((kernel, warps, constants), ((*tensors, *numbers), case))

    Kernel.launch = record
    tables = (shapes.LOSS, shapes.ALONE, shapes.SCORES, shapes.SOFTMAX, shapes.GRADIENT)
    widths = [1001, 3, *sorted({shape.widest + 1 for table in tables for shape in table[:-1]})]
    cases = [(rows, width, False) for width in widths for rows in (128, 129)] + [(129, 1001, True)]
    for rows, width, strided in cases:
        case = {"width": width, "strided": strided}
        logits = torch.empty(width, rows, dtype=dtype).T if strided else torch.empty(rows, width, dtype=dtype)
        labels, tally = torch.empty(rows, dtype=torch.int64), Tally.zeros(logits.device, 15, 64, True)
        spec = LossSpec(SOCRATES_AUTHORS, True, MEAN, -100)
        for meter in (None, tally):
            loss, saved = kernels.loss_forward(logits, labels, torch.empty(rows), labels, None, spec, meter)
        kernels.loss_backward(logits, saved, loss, True)
        kernels.score_rows(logits, labels, True, 1.0, tally, 0, ())
        kernels.softmax_backward(logits, kernels.softmax_forward(logits, 1.0), 1.0)
    return recorded


def build(kernel, warps, constants, arguments, target):
    """Through Triton's own launch path, so that types and attributes are those of a real launch."""
    driver = {"get_current_device": int, "get_current_stream": int, "get_current_target": lambda: target}
    triton.runtime.driver.set_active(SimpleNamespace(**driver))
    compiled = kernel.jit.run(*arguments, *constants, num_warps=warps, grid=(1,), warmup=True)
    # `Kernel.launch` reuses the code for any sizes and addresses, so it must assume nothing of them.
    assert not any(compiled.src.attrs.values()), compiled.src.attrs
    assert len(compiled.src.constants) == len(constants)
    return compiled


def inspect_cubin(compiled):
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(compiled.asm["cubin"])
        file.flush()
        usage = subprocess.check_output(
            [triton.knobs.nvidia.cuobjdump.path, "-res-usage", file.name], text=True
        )
    sizes = {name.lower(): int(size) for name, size in re.findall(r"(REG|STACK|LOCAL):(\d+)", usage)}
    sixteen_bytes = r"\.global[.\w:]*\.(?:v4\.b32|v2\.b64)"
    ptx = compiled.asm["ptx"]
    return sizes | {
        "wide_loads": len(re.findall("ld" + sixteen_bytes, ptx)),
        "wide_stores": len(re.findall("st" + sixteen_bytes, ptx)),
        "narrow_in_loops": sum(
            len(re.findall(r"(?:ld|st)\.global(?!\S*\.v[24])", loop)) for loop in loops(ptx)
        ),
    }


def loops(ptx):
    """The text between each label and a branch back to it."""
    for label in re.finditer(r"^(\$L__BB\w+):", ptx, re.MULTILINE):
        if back := re.search(rf"bra(?:\.uni)?\s+{re.escape(label[1])};", ptx[label.end() :]):
            yield ptx[label.end() : label.end() + back.start()]


if __name__ == "__main__":
    target, dtype = sys.argv[1], getattr(torch, sys.argv[2])
    for (kernel, warps, constants), (arguments, case) in launches(dtype).items():
        compiled = build(kernel, warps, constants, arguments, TARGETS[target])
        code = {"bytes": len(compiled.kernel)} | (inspect_cubin(compiled) if target == "sm_90" else {})
        print(json.dumps({"kernel": kernel.jit.__name__, "constants": constants, **case, **code}), flush=True)
