"""The processes that train together: one, or those that torchrun started."""

import importlib
import os
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel

T = TypeVar("T")


@dataclass(frozen=True)
class World:
    """This process's `device` and `rank`, among the `size` processes that train together."""

    device: torch.device
    rank: int = 0
    size: int = 1
    _wrappers: list[DistributedDataParallel] = field(default_factory=list, init=False, compare=False)

    def parallel(self, module: torch.nn.Module) -> Callable[..., Tensor]:
        """Wrap `module` so that its gradients are averaged over the ranks. The wrapper dies with `leave`."""
        if self.size == 1:
            return module
        self._wrappers.append(DistributedDataParallel(module))
        return weakref.proxy(self._wrappers[-1])

    def leave(self) -> None:
        """End the process group and its threads, which stop only when nothing holds the group.

        A gloo thread needs the GIL to drop a tensor. If it asks while Python exits, the process aborts.
        If a wrapper is the last holder, torch 2.11 waits for that thread with the GIL held, and hangs.
        """
        self._wrappers.clear()
        dist.destroy_process_group()

    def from_first(self, work: Callable[[], T]) -> T:
        """Do `work` on rank 0 while the others wait, and give every rank its result or its error."""
        if self.size == 1:
            return work()
        outcome: list[Any] = [None]
        if self.rank == 0:
            try:
                outcome = [work()]
            except (ValueError, OSError) as error:
                outcome = [error]
        dist.broadcast_object_list(outcome)
        if isinstance(outcome[0], Exception):
            raise outcome[0]
        return outcome[0]

    def in_turn(self, work: Callable[[], T]) -> T:
        """Do `work` on rank 0 before the others, so that whatever it downloads is fetched once."""
        results: list[T] = []
        self.from_first(lambda: results.append(work()))
        return results[0] if results else work()

    def sum(self, tensor: Tensor) -> Tensor:
        """Add `tensor` over the ranks, in place."""
        if self.size > 1:
            dist.all_reduce(tensor)
        return tensor

    def share_buffers(self, module: torch.nn.Module) -> None:
        """Give every rank the buffers of rank 0, whose checkpoint it is."""
        if self.size > 1:
            for buffer in module.buffers():
                dist.broadcast(buffer, 0)

    def training_batches(self, order: Tensor, batch_size: int) -> list[Tensor]:
        """Return this rank's part of each batch. Every row is used once: none is dropped or repeated."""
        if min(batch_size, len(order)) < 2 * self.size:
            raise ValueError(f"{self.size} processes need batches of at least {2 * self.size} images")
        batches = list(order.split(batch_size))
        if len(batches[-1]) < 2 * self.size:
            # BatchNorm cannot train on one row.
            batches[-2:] = [torch.cat(batches[-2:])]
        return [batch[self.rank :: self.size] for batch in batches]


@contextmanager
def join(device_name: str) -> Iterator[World]:
    """Choose this process's device and, under torchrun, join the other processes."""
    size = int(os.environ.get("WORLD_SIZE", 1))
    device = _device(device_name, int(os.environ.get("LOCAL_RANK", 0)) if size > 1 else None)
    if device.type == "cuda":
        torch.cuda.set_device(device)
    if size == 1:
        yield World(device)
        return
    if device.type == "mps":
        raise ValueError("mps trains in one process; start it without torchrun")
    # Imported after the group exists, this module would hold it for ever in its default arguments.
    importlib.import_module("torch.distributed.nn")
    # The others wait while rank 0 downloads a data set, which can outlast NCCL's ten minutes.
    dist.init_process_group("nccl" if device.type == "cuda" else "gloo", timeout=timedelta(hours=2))
    world = World(device, dist.get_rank(), size)
    try:
        yield world
    finally:
        world.leave()


def _device(name: str, local_rank: int | None) -> torch.device:
    gpus = torch.cuda.device_count() if name != "cpu" and torch.cuda.is_available() else 0
    if name == "auto":
        name = "cuda" if gpus else "cpu"
    if name == "cuda":
        name = f"cuda:{local_rank or 0}"
    present = ["cpu", *(f"cuda:{n}" for n in range(gpus)), *["mps"] * torch.backends.mps.is_available()]
    if name not in present:
        raise ValueError(f"there is no device {name!r} here; --device can be {', '.join(present)}")
    return torch.device(name)
