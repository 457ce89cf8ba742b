"""A head whose classes are sharded over two ranks of one thread, against `loss_parallel` and one process.

    python bench/sharded.py [--shape 2048 256 200001] [--rounds 3]

The contenders take turns. While rank 0 runs the whole head on two threads, rank 1 waits. Memory is the peak
resident size of the larger rank, less its gradients, and only Linux reports it.
"""

import os
import tempfile
from argparse import ArgumentParser
from statistics import median
from time import perf_counter

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch.distributed.tensor import DTensor, Shard, distribute_tensor, init_device_mesh
from torch.distributed.tensor.parallel import loss_parallel
from torch.utils._python_dispatch import TorchDispatchMode

import socrates_fast as sf
from socrates_fast.benchmarking.memory import peak_memory
from socrates_fast.verification.hardware import describe, machine

RANKS = 2
DRAWS = 256


class Collectives(TorchDispatchMode):
    """Counts the collectives that run, and the bytes that this rank puts into them."""

    def __init__(self):
        super().__init__()
        self.sizes = []

    def __torch_dispatch__(self, operation, types, arguments=(), options=None):
        if DTensor in types:
            return NotImplemented  # It comes back as operations on local tensors.
        if "c10d" in operation.namespace and not any(x in operation.name() for x in ("wait", "wrap")):
            sent = arguments[1] if "allgather" in operation.name() else arguments[0]
            self.sizes.append(sum(x.nbytes for x in sent) if isinstance(sent, list) else sent.nbytes)
        return operation(*arguments, **(options or {}))


def contenders(rows, width, columns):
    mesh = init_device_mesh("cpu", (RANKS,))
    torch.manual_seed(0)
    hidden = torch.randn(rows, width, requires_grad=True)
    weight = (torch.randn(columns, width) / width**0.5).requires_grad_()
    shard = distribute_tensor(weight.detach(), mesh, [Shard(0)]).requires_grad_()
    labels = torch.randint(columns - 1, (rows,))
    index = torch.arange(rows)
    criterion = sf.SocratesLoss(rows)

    def ours(draws=None):
        loss = criterion.linear(DTensor.from_local(hidden, mesh), shard, labels, index, draws=draws)
        torch.autograd.grad(loss, (hidden, shard))[0].sum()  # Using it waits for its all-reduce.

    def theirs():
        with loss_parallel():
            loss = F.cross_entropy(F.linear(DTensor.from_local(hidden, mesh), shard), labels)
            torch.autograd.grad(loss, (hidden, shard))[0].sum()

    def one_process():
        if dist.get_rank() == 0:
            torch.set_num_threads(RANKS)
            torch.autograd.grad(sf.SocratesLoss(None).linear(hidden, weight, labels), (hidden, weight))
            torch.set_num_threads(1)

    calls = {"sharded": ours, f"sharded, {DRAWS} draws": lambda: ours(DRAWS), "loss_parallel": theirs}
    return calls, one_process, hidden.nbytes + shard.to_local().nbytes


def seconds(call):
    dist.barrier()
    start = perf_counter()
    call()
    dist.barrier()
    return perf_counter() - start


def measure(rank, store, options):
    torch.set_num_threads(1)
    dist.init_process_group("gloo", init_method=f"file://{store}", rank=rank, world_size=RANKS)
    rows, width, _ = options.shape
    sharded, one_process, gradients = contenders(*options.shape)
    with Collectives() as collectives:
        sharded["sharded"]()
    memory = {}
    for name, call in sharded.items():
        peak = torch.tensor((peak_memory(call, torch.device("cpu")) or torch.nan) - float(gradients))
        dist.all_reduce(peak, dist.ReduceOp.MAX)
        memory[name] = f"{peak.item() / 2**20:.0f} MiB a rank"
    calls = sharded | {"one process": one_process}
    turns = [{name: seconds(call) for name, call in calls.items()} for _ in range(options.rounds)]
    if rank == 0:
        print("×".join(map(str, options.shape)), "on", describe(machine("cpu")))
        times = {name: median(turn[name] for turn in turns) for name in calls}
        for name, time in times.items():
            print(f"{name:20} {time:7.2f} s {time / times['sharded']:6.2f}×  {memory.get(name, '')}")
        each = (sum(collectives.sizes) - 4 * rows * width) / rows
        print(f"{len(collectives.sizes)} collectives; {each:.2f} bytes a row and rank beyond the gradient")
    dist.destroy_process_group()


if __name__ == "__main__":
    parser = ArgumentParser(description=__doc__)
    parser.add_argument(
        "--shape", type=int, nargs=3, default=(2048, 256, 200_001), help="rows, width, columns"
    )
    parser.add_argument("--rounds", type=int, default=3)
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo0" if os.uname().sysname == "Darwin" else "lo")
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.spawn(measure, (f"{folder}/store", parser.parse_args()), RANKS)
