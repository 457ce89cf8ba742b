"""Interleaved timing. Machines drift, so only times taken in turns can be compared."""

import math
import random
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from time import perf_counter

import torch

Call = Callable[[], object]

_TURN_SECONDS = 0.01
_GRAPH_WARM_UP_CALLS = 3
# Quick rounds are repeated, so that one noisy moment cannot cover them all. Of very slow ones, fewer run.
_LEAST_ROUND_SECONDS = 0.25
_MOST_ROUND_SECONDS = 3.0
_FEWEST_ROUNDS = 3


@dataclass(frozen=True)
class Prepared:
    """A call that destroys its input. `prepare` makes a new one before each `run`, and is not timed."""

    prepare: Call
    run: Call

    def __call__(self) -> object:
        self.prepare()
        return self.run()


def wait() -> None:
    """Wait for the GPU, if one is in use."""
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()


def synchronised(call: Call) -> Call:
    """Return a call that also waits for the GPU.

    Args:
        call: What to run first.
    """

    def run() -> None:
        call()
        wait()

    return call if isinstance(call, Prepared) else run


def replayed(call: Call) -> Call:
    """Capture `call` in a CUDA graph, and return the graph's replay."""
    graph = torch.cuda.CUDAGraph()
    stream = torch.cuda.Stream()
    wait()
    with torch.cuda.stream(stream):
        for _ in range(_GRAPH_WARM_UP_CALLS):
            call()
    with torch.cuda.graph(graph, stream=stream):
        call()
    return graph.replay


def take_turns(contenders: Mapping[str, Call], rounds: int) -> dict[str, list[float]]:
    """Time some calls in rounds, in which each has a turn of about 10 ms, in a random order.

    Args:
        contenders: The calls by name. Each must have run once before.
        rounds: About how many rounds. Quick calls get more, and calls of many seconds as few as three.

    Returns:
        For each name, the seconds that one call took in each round.
    """
    calls = dict.fromkeys(contenders, 1)
    turns: dict[str, list[float]] = {name: [] for name in contenders}
    order = random.Random(0)
    start = perf_counter()
    done = 0
    while _wants_another(done, rounds, perf_counter() - start):
        for name in order.sample(list(contenders), len(contenders)):
            while (seconds := _time(contenders[name], calls[name])) * calls[name] < _TURN_SECONDS / 2:
                calls[name] = math.ceil(_TURN_SECONDS / seconds)
            turns[name].append(seconds)
        done += 1
    return turns


def _wants_another(done: int, rounds: int, elapsed: float) -> bool:
    if done >= rounds:
        return rounds > 1 and elapsed < rounds * _LEAST_ROUND_SECONDS
    return done < _FEWEST_ROUNDS or elapsed < rounds * _MOST_ROUND_SECONDS


def _time(call: Call, calls: int) -> float:
    if isinstance(call, Prepared):
        total = 0.0
        for _ in range(calls):
            call.prepare()
            total += _time(call.run, 1)
        return total / calls
    wait()
    start = perf_counter()
    for _ in range(calls):
        call()
    wait()
    return (perf_counter() - start) / calls
