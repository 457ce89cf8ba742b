"""Time every case beside its rivals, in turns, and check each result against the oracle.

python -m bench.speed [--device cuda] [--out results.json]
"""

import argparse
import json
import platform
import re
import sys
from importlib.metadata import distributions
from pathlib import Path

import torch

from bench import cases, checks, contenders
from bench.cases import HOST_BOUND, Case
from bench.timing import interleave, replayed, synchronised
from socrates_fast.backends import Backend

_PACKAGES = ("torch", "triton", "numpy", "torchmetrics", "liger_kernel")


def machine(device: str) -> dict:
    installed = {each.name.replace("-", "_"): each.version for each in distributions()}
    processor = (
        re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
        if sys.platform == "linux"
        else None
    )
    return {
        "card": torch.cuda.get_device_name() if device == "cuda" else None,
        "processor": processor[1] if processor else platform.processor(),
        "instructions": torch.backends.cpu.get_cpu_capability(),
        "threads": torch.get_num_threads(),
        "versions": {name: installed[name] for name in _PACKAGES if name in installed},
    }


def measure(case: Case, device: str, backend: Backend, rounds: int, skip: list[str]) -> dict:
    logits, labels = contenders.batch(case.rows, case.columns, case.dtype, device)
    calls = {
        name: call
        for name, call in contenders.JOBS[case.job](logits, labels, backend).items()
        if name not in skip
    }
    result: dict = {"job": case.job, "rows": case.rows, "columns": case.columns}
    result |= {"dtype": str(case.dtype).removeprefix("torch."), "bytes": logits.nbytes}
    if case.job == "loss":
        result["error"] = checks.check_loss(logits, labels, backend)
        result["extra_bytes"] = peak_memory(calls["fused"], device)
    else:
        result["error"] = checks.check_metric(case.job, calls["fused"](), logits, labels)

    if case.job == "loss" and device == "cpu":
        calls["bfloat16"] = contenders.losses(logits.bfloat16(), labels, backend)["fused"]
    if case.job == "loss" and device == "cuda" and logits.numel() < HOST_BOUND:
        graphs = {f"{name}_graph": replayed(calls[name]) for name in ("fused", "eager", "cross_entropy")}
        calls = {name: synchronised(call) for name, call in calls.items()} | graphs
    return result | {"seconds": interleave(calls, rounds)}


def peak_memory(call, device: str) -> int | None:
    """The most that `call` holds beyond what was there before. On a CPU, as resident pages."""
    if device == "cuda":
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        call()
        return torch.cuda.max_memory_allocated() - before
    if sys.platform != "linux":
        return None

    def peak() -> int:
        return 1024 * int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1])

    Path("/proc/self/clear_refs").write_text("5")
    before = peak()
    call()
    return peak() - before


def scaling(case: Case, device: str, backend: Backend, rounds: int) -> dict:
    """The same job on ten times the rows."""
    calls = {
        str(rows): contenders.JOBS[case.job](
            *contenders.batch(rows, case.columns, case.dtype, device), backend
        )["fused"]
        for rows in (case.rows, 10 * case.rows)
    }
    return {"job": case.job, "columns": case.columns, "seconds": interleave(calls, rounds)}


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--device", choices=("cpu", "cuda"), default="cpu")
    parser.add_argument("--backend", default="auto")
    parser.add_argument("--out", type=Path)
    parser.add_argument("--rounds", type=int, default=15)
    parser.add_argument(
        "--only", default="", help="a regular expression for names such as loss-128x11-float32"
    )
    parser.add_argument("--skip", nargs="*", default=[], help="rivals to leave out")
    parser.add_argument("--shapes", choices=("named", "nearby", "tiny"), default="named")
    options = parser.parse_args()
    if options.device == "cpu":
        torch.set_num_threads(2)

    def chosen(listed: list[Case]) -> list[Case]:
        wanted = [case for case in listed if re.search(options.only, str(case))]
        return wanted if options.shapes == "named" else [getattr(case, options.shapes)() for case in wanted]

    settings = (options.device, options.backend, options.rounds)
    results = {"machine": machine(options.device), "rounds": options.rounds, "cases": []}
    for case in dict.fromkeys(
        chosen(cases.GPU if options.device == "cuda" or options.backend == "triton" else cases.CPU)
    ):
        results["cases"].append(measure(case, *settings, options.skip))
        seconds = results["cases"][-1]["seconds"]
        ratios = ", ".join(
            f"{name} {time / seconds['fused']:.2f}" for name, time in seconds.items() if name != "fused"
        )
        print(f"{case}: {seconds['fused'] * 1e6:,.0f} µs; as multiples of that: {ratios}", flush=True)
    if options.out is not None:
        results["scaling"] = [scaling(case, *settings) for case in chosen(cases.SCALED)]
        options.out.parent.mkdir(parents=True, exist_ok=True)
        options.out.write_text(json.dumps(results, indent=1) + "\n")


if __name__ == "__main__":
    main()
