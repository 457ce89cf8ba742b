"""What the running targets and the meter need of `torch.distributed`."""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor


def world_size(group: Any) -> int:
    """The number of ranks in `group`; 1 outside a distributed run."""
    return dist.get_world_size(group) if dist.is_available() and dist.is_initialized() else 1


def sendable(tensor: Tensor, group: Any) -> Tensor:
    """`tensor` on a kind of device that every rank of `group` agrees on, even one that has seen no batch."""
    # With no backend named, `get_backend` says "undefined", whereas the configuration lists the devices.
    if "cpu:" in dist.get_backend_config(group):
        return tensor.cpu()
    return tensor.to(torch.accelerator.current_accelerator()) if tensor.is_cpu else tensor
