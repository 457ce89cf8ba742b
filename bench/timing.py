"""Interleaved timing. These machines drift, so only times taken in turns can be compared."""

import random
import statistics
import time
from collections.abc import Callable

import torch

from bench.contenders import Contenders

_TURN_SECONDS = 0.01
_WARM_UP_CALLS = 3


def wait() -> None:
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()


def synchronised(call: Callable[[], object]) -> Callable[[], None]:
    def run() -> None:
        call()
        torch.cuda.synchronize()

    return run


def replayed(call: Callable[[], object]) -> Callable[[], None]:
    """`call` as a CUDA graph."""
    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    wait()
    with torch.cuda.stream(stream):
        for _ in range(_WARM_UP_CALLS):
            call()
    with torch.cuda.graph(graph, stream=stream):
        call()
    return graph.replay


def interleave(contenders: Contenders, rounds: int) -> dict[str, float]:
    """Seconds for one call of each: the median over rounds in which each has a turn, in a random order.

    Quick calls get up to ten times the `rounds`, because a noisy moment is longer than their turns.
    """
    once = {
        name: min(_time(call, 1) for _ in range(min(_WARM_UP_CALLS, rounds)))
        for name, call in contenders.items()
    }
    calls = {name: max(1, int(_TURN_SECONDS / seconds)) for name, seconds in once.items()}
    round_seconds = sum(calls[name] * seconds for name, seconds in once.items())
    order, turns = random.Random(0), {name: [] for name in contenders}
    for _ in range(rounds * min(max(int(0.5 / round_seconds), 1), 10)):
        for name in order.sample(list(contenders), len(contenders)):
            turns[name].append(_time(contenders[name], calls[name]))
    return {name: statistics.median(times) for name, times in turns.items()}


def _time(call: Callable[[], object], calls: int) -> float:
    wait()
    start = time.perf_counter()
    for _ in range(calls):
        call()
    wait()
    return (time.perf_counter() - start) / calls
