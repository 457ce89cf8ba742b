"""The hardware and the versions that a figure was measured with."""

import platform
import re
from importlib.metadata import distributions
from pathlib import Path
from typing import Any

import torch

from socrates_fast import __version__

_PACKAGES = ("torch", "triton", "numpy", "torchmetrics", "liger_kernel")
_CPU_INFO = Path("/proc/cpuinfo")


def machine(device: torch.device | str) -> dict[str, Any]:
    """Record what this process runs on.

    Args:
        device: The device in use.

    Returns:
        The `card`, or None on a CPU; the `processor`, its `instructions` and torch's `threads`; and the
        `versions` of this package and of those that it is measured with.
    """
    installed = {each.name.replace("-", "_"): each.version for each in distributions()}
    processors = re.findall(r"model name\s*: (.*)", _CPU_INFO.read_text()) if _CPU_INFO.exists() else []
    return {
        "card": torch.cuda.get_device_name(device) if torch.device(device).type == "cuda" else None,
        "processor": processors[0] if processors else platform.machine(),
        "instructions": torch.backends.cpu.get_cpu_capability(),
        "threads": torch.get_num_threads(),
        "versions": {"socrates-fast": __version__}
        | {name: installed[name] for name in _PACKAGES if name in installed},
    }


def describe(machine: dict[str, Any]) -> str:
    """Return the hardware and the versions as one line.

    Args:
        machine: What the function `machine` returned.
    """
    hardware = machine["card"] or "{processor} with {instructions}, {threads} threads".format_map(machine)
    return f"{hardware}; {', '.join(f'{name} {version}' for name, version in machine['versions'].items())}"
