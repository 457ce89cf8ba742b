"""Where a VGG-16 training step spends its time, and what the fused loss gains in a whole step.

    python bench/step_profile.py [--device cuda --precision bf16 --cuda-graph]

Prints JSON. `profile` comes from torch.profiler over the trainer's own eager steps: on a GPU the time of its
kernels, on a CPU that of the host. `step_ms` is wall time, the three losses taking turns.
"""

import argparse
import itertools
import json
import statistics
import time
from collections.abc import Callable, Iterator
from dataclasses import replace

import numpy as np
import torch
import torch.nn.functional as F
from torch.autograd import DeviceType
from torch.profiler import ProfilerActivity, profile

from socrates_fast.training.config import Config
from socrates_fast.training.data.splits import Batch, TensorSplit
from socrates_fast.training.graph import Replayed
from socrates_fast.training.models import build_model
from socrates_fast.training.recipes import configure
from socrates_fast.training.trainer import Trainer
from socrates_fast.training.world import World, join


class PlainCrossEntropy(torch.nn.Module):
    """The baseline, which fills no meter."""

    def forward(self, logits, labels, index, meter):
        return F.cross_entropy(logits.float(), labels)


def prepare(config: Config, world: World, steps: int) -> tuple[Trainer, Iterator[Batch]]:
    """A trainer on random images of CIFAR-10's shape, and that many batches."""
    random = np.random.default_rng(0)
    rows = config.batch_size * 32
    pixels = random.integers(0, 256, (rows, 32, 32, 3), np.uint8)
    split = TensorSplit.of(pixels, random.integers(0, 10, rows), None)
    trainer = Trainer(config, build_model(config, split.shape, 10), split, world)
    batches = list(itertools.islice(itertools.cycle(trainer.start_epoch(0)), steps))
    return trainer, trainer.train.batches(batches, world.device)


def wait(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.synchronize()


def busy_ms(work: Callable[[], object], device: torch.device, steps: int) -> float:
    """The profiled time of one call of `work`."""
    on_gpu = device.type == "cuda"
    work()
    wait(device)
    with profile(activities=[ProfilerActivity.CPU, *[ProfilerActivity.CUDA] * on_gpu]) as profiler:
        for _ in range(steps):
            with torch.profiler.record_function("work"):
                work()
        wait(device)
    if on_gpu:
        events = [
            e for e in profiler.events() if e.device_type == DeviceType.CUDA and not e.is_user_annotation
        ]
    else:
        events = [e for e in profiler.events() if e.name == "work"]
    return sum(event.time_range.elapsed_us() for event in events) / steps / 1000


def shares(config: Config, world: World, steps: int) -> dict:
    """Profile whole steps, then the same steps' data handling, and their loss with its meter."""
    trainer, batches = prepare(config, world, 2 * steps + 6)
    for _ in range(3):
        trainer.step(*next(batches))
    pixels, index = next(batches)
    labels = trainer.labels[index]
    dtype = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}[config.precision]
    logits = trainer.model(trainer.train.images(pixels)).detach().to(dtype).requires_grad_()

    def data() -> None:
        pixels, index = next(batches)
        trainer.augment(trainer.train.images(pixels), index)
        trainer.labels.index_select(0, index)

    def loss_and_metrics() -> None:
        loss = trainer.method.criterion(logits, labels, index, meter=trainer.meter)
        torch.autograd.grad(loss, logits)
        trainer.loss_sum.add_(loss.detach(), alpha=len(index))

    whole = busy_ms(lambda: trainer.step(*next(batches)), world.device, steps)
    parts = {work.__name__: busy_ms(work, world.device, steps) for work in (data, loss_and_metrics)}
    return {
        "step_ms": whole,
        **{f"{name}_ms": ms for name, ms in parts.items()},
        "share": sum(parts.values()) / whole,
    }


def step_times(config: Config, world: World, steps: int, rounds: int, cuda_graph: bool) -> dict:
    warm_up = 5 if world.device.type == "cuda" else 1
    contenders = {}
    # The oracle's checks wait for the device, so it cannot be captured.
    for name in ("fused", "cross_entropy") if cuda_graph else ("fused", "oracle", "cross_entropy"):
        backend = "reference" if name == "oracle" else "auto"
        trainer, batches = prepare(replace(config, backend=backend), world, warm_up + steps * rounds)
        if name == "cross_entropy":
            trainer.method.criterion = PlainCrossEntropy()
        step = Replayed(trainer.step, config.batch_size) if cuda_graph else trainer.step
        for _ in range(warm_up):
            step(*next(batches))
        contenders[name] = step, batches

    times: dict[str, list[float]] = {name: [] for name in contenders}
    for _ in range(rounds):
        for name, (step, batches) in contenders.items():
            wait(world.device)
            started = time.perf_counter()
            for _ in range(steps):
                step(*next(batches))
            wait(world.device)
            times[name].append((time.perf_counter() - started) / steps * 1000)
    return {
        name: {"median": statistics.median(ms), "min": min(ms), "max": max(ms)} for name, ms in times.items()
    }


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--device", default="auto")
    parser.add_argument("--precision", default="fp32")
    parser.add_argument("--model", default="vgg16")
    parser.add_argument("--batch-size", type=int, default=128)
    parser.add_argument("--steps", type=int, help="in the profile and in each round: 20 on a GPU, 2 on a CPU")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--cuda-graph", action="store_true", help="also time the steps replayed as a graph")
    options = parser.parse_args()

    settings = {"model": options.model, "precision": options.precision, "batch_size": options.batch_size}
    config = configure(recipe="socrates-paper", lr=0.01, **settings)
    torch.backends.cudnn.benchmark = True
    with join(options.device) as world:
        on_gpu = world.device.type == "cuda"
        steps = options.steps or (20 if on_gpu else 2)
        result = {
            **settings,
            "device": torch.cuda.get_device_name() if on_gpu else f"cpu, {torch.get_num_threads()} threads",
            "torch": torch.__version__,
            "step_ms": step_times(config, world, steps, options.rounds, False),
        }
        if options.cuda_graph and on_gpu:
            result["graph_step_ms"] = step_times(config, world, steps, options.rounds, True)
        # Last, because the profiler slows the launches that come after it.
        result["profile"] = shares(config, world, steps)
    print(json.dumps(result, indent=2))


if __name__ == "__main__":
    main()
