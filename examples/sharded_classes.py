"""A million classes, sharded over two processes. Run it again with more --epochs, and it resumes.

torchrun --standalone --nproc-per-node 2 examples/sharded_classes.py --checkpoint million
"""

from argparse import ArgumentParser
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import get_optimizer_state_dict, set_optimizer_state_dict
from torch.distributed.tensor import DTensor, init_device_mesh
from torch.distributed.tensor.parallel import ColwiseParallel, parallelize_module
from torch.utils.data import DataLoader, TensorDataset

import socrates_fast as sf

WIDTH = 32


def parse():
    parser = ArgumentParser(description=__doc__)
    parser.add_argument("--checkpoint", type=Path, required=True)
    parser.add_argument("--classes", type=int, default=1_000_000)
    parser.add_argument("--samples", type=int, default=2048)
    parser.add_argument("--epochs", type=int, default=2)
    return parser.parse_args()


def points(options):
    """A stand-in for your data: noisy copies of 64 classes that are spread over all the shards."""
    group = torch.randint(64, (options.samples,))
    inputs = torch.randn(64, WIDTH)[group] + 0.5 * torch.randn(options.samples, WIDTH)
    return TensorDataset(inputs, group * options.classes // 64)


def train(options):
    mesh = init_device_mesh("cpu", (dist.get_world_size(),))
    torch.manual_seed(0)  # Every rank has the same encoder and the same batches.
    data = points(options)
    encoder = nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.LayerNorm(WIDTH))
    head = parallelize_module(nn.Linear(WIDTH, options.classes + 1), mesh, ColwiseParallel())
    model = nn.ModuleDict({"encoder": encoder, "head": head})
    # Plain tensors and DTensors cannot share a group of the optimizer.
    optimizer = torch.optim.AdamW([{"params": part.parameters()} for part in model.values()], lr=0.02)
    criterion = sf.SocratesLoss(options.samples)

    def state():
        optimizer_state = get_optimizer_state_dict(model, optimizer)
        return {"model": model.state_dict(), "optimizer": optimizer_state, "loss": criterion.state_dict()}

    # A checkpoint gets its .metadata last, so one that was interrupted is passed over.
    if finished := sorted(options.checkpoint.glob("epoch-*/.metadata")):
        saved = state()
        dcp.load(saved, checkpoint_id=finished[-1].parent)
        model.load_state_dict(saved["model"])
        set_optimizer_state_dict(model, optimizer, saved["optimizer"])
        criterion.load_state_dict(saved["loss"])  # The running targets and the epoch.

    for epoch in range(criterion.epoch or 0, options.epochs):
        meter = sf.Meter(idk=True)
        order = torch.Generator().manual_seed(epoch)
        for inputs, labels, index in DataLoader(sf.WithIndex(data), 256, shuffle=True, generator=order):
            hidden = DTensor.from_local(encoder(inputs), mesh)
            loss = criterion.linear(hidden, head.weight, labels, index, bias=head.bias, meter=meter)
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
        criterion.set_epoch(epoch + 1)
        dcp.save(state(), checkpoint_id=options.checkpoint / f"epoch-{epoch:04}")
        if dist.get_rank() == 0:
            accuracy = meter.compute().accuracy
            target = criterion.targets.mean()
            print(f"epoch {epoch}: loss {loss.item():.5f}, accuracy {accuracy:.3f}, mean target {target:.5f}")
    return criterion


if __name__ == "__main__":
    options = parse()
    dist.init_process_group("gloo")
    train(options)
    dist.destroy_process_group()
