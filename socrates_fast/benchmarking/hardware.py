"""The hardware and the versions that a figure was measured with."""

import platform
import re
from importlib.metadata import distributions
from pathlib import Path
from typing import Any

import torch

_PACKAGES = ("torch", "triton", "numpy", "torchmetrics", "liger_kernel")
_CPU_INFO = Path("/proc/cpuinfo")


def machine(device: torch.device | str) -> dict[str, Any]:
    installed = {each.name.replace("-", "_"): each.version for each in distributions()}
    processors = re.findall(r"model name\s*: (.*)", _CPU_INFO.read_text()) if _CPU_INFO.exists() else []
    return {
        "card": torch.cuda.get_device_name(device) if torch.device(device).type == "cuda" else None,
        "processor": processors[0] if processors else platform.machine(),
        "instructions": torch.backends.cpu.get_cpu_capability(),
        "threads": torch.get_num_threads(),
        "versions": {name: installed[name] for name in _PACKAGES if name in installed},
    }


def describe(machine: dict[str, Any]) -> str:
    hardware = machine["card"] or "{processor} with {instructions}, {threads} threads".format_map(machine)
    return f"{hardware}; {', '.join(f'{name} {version}' for name, version in machine['versions'].items())}"
