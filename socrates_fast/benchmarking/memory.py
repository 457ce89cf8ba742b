"""How much memory a call takes, and how much there is."""

import ctypes
import os
import re
from pathlib import Path

import torch

from socrates_fast.benchmarking.timing import Call, Prepared

_CLEAR_REFS = Path("/proc/self/clear_refs")
_CONTAINER_LIMITS = (Path("/sys/fs/cgroup/memory.max"), Path("/sys/fs/cgroup/memory/memory.limit_in_bytes"))


def peak_memory(call: Call, device: torch.device) -> int | None:
    """Run a call once, and return the most bytes that it held beyond what was there before.

    Args:
        call: What to run.
        device: Where to count. On a GPU that is torch's own count, and on a CPU the resident pages.

    Returns:
        The bytes, or None on a CPU under another system than Linux.
    """
    if isinstance(call, Prepared):
        call.prepare()
        call = call.run
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)
        before = torch.cuda.memory_allocated(device)
        call()
        return torch.cuda.max_memory_allocated(device) - before
    if not os.access(_CLEAR_REFS, os.W_OK):
        call()
        return None
    # Pages that the allocator kept from earlier calls would be reused, and not counted.
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)
    _CLEAR_REFS.write_text("5")
    before = _bytes_in("/proc/self/status", "VmHWM")
    call()
    return max(0, _bytes_in("/proc/self/status", "VmHWM") - before)


def free_memory(device: torch.device) -> int:
    """Return the bytes that are free on the device, within a container's limit."""
    if device.type == "cuda":
        torch.cuda.empty_cache()
        return torch.cuda.mem_get_info(device)[0]
    if not Path("/proc/meminfo").exists():
        return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    limits = [path.read_text().strip() for path in _CONTAINER_LIMITS if path.exists()]
    return min([_bytes_in("/proc/meminfo", "MemAvailable"), *(int(x) for x in limits if x != "max")])


def _bytes_in(path: str, field: str) -> int:
    return 1024 * int(re.findall(rf"{field}:\s*(\d+) kB", Path(path).read_text())[0])
