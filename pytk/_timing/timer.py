"""The one timer. docs/performance.md gives the method and its reasons."""

import math
import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

import torch

Key = TypeVar("Key")
Call = Callable[[], object]

ROUNDS = 7
REST_SECONDS = 0.03
ROTATED_BYTES = 450_000_000  # nine times L2; with three, part of x survived there until its next turn
_ENOUGH_CALLS, _ENOUGH_MICROSECONDS = 200, 1000


def sets_to_rotate(input_bytes: int) -> int:
    return min(math.ceil(ROTATED_BYTES / input_bytes), 1000)


def capture(
    calls: Sequence[Call], least_microseconds: float, pool: Any = None
) -> tuple[torch.cuda.CUDAGraph, int]:
    """A graph of whole turns through `calls`, and its length. A call takes `least_microseconds` or more."""
    wanted = min(_ENOUGH_CALLS, math.ceil(_ENOUGH_MICROSECONDS / least_microseconds))
    turns = math.ceil(wanted / len(calls))
    graph, stream = torch.cuda.CUDAGraph(), _side_stream()
    stream.wait_stream(torch.cuda.current_stream())
    # Not torch.cuda.graph, which empties the allocator's cache each time.
    with torch.cuda.stream(stream):
        calls[0]()
        graph.capture_begin(pool)
        try:
            for call in list(calls) * turns:
                call()
        finally:
            graph.capture_end()
    torch.cuda.current_stream().wait_stream(stream)
    return graph, turns * len(calls)


_streams: dict[int, torch.cuda.Stream] = {}


def _side_stream() -> torch.cuda.Stream:
    """One for each device, since cuBLAS keeps a workspace for every stream it meets."""
    device = torch.cuda.current_device()
    if device not in _streams:
        _streams[device] = torch.cuda.Stream()
    return _streams[device]


def _replay_microseconds(graph: torch.cuda.CUDAGraph, warm: int = 1, timed: int = 1) -> float:
    start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
    for _ in range(warm):
        graph.replay()
    start.record()
    for _ in range(timed):
        graph.replay()
    end.record()
    end.synchronize()
    return start.elapsed_time(end) * 1000 / timed


def race(
    contestants: Mapping[Key, Sequence[Call]],
    least_microseconds: float,
    rounds: int = ROUNDS,
    rest: float = REST_SECONDS,
    typical: Callable[[list[float]], float] = statistics.median,
) -> dict[Key, float]:
    """Microseconds a call, in bursts. Each contestant has one call for each input set."""
    # The graphs never run at once, so they can share the memory that their calls take.
    pool = torch.cuda.graph_pool_handle()
    graphs = {name: capture(calls, least_microseconds, pool) for name, calls in contestants.items()}
    names = list(graphs)
    samples: dict[Key, list[float]] = {name: [] for name in names}
    for turn in range(rounds):
        first = turn % len(names)
        for name in names[first:] + names[:first]:
            graph, length = graphs[name]
            torch.cuda.synchronize()
            time.sleep(rest)
            samples[name].append(_replay_microseconds(graph) / length)
    return {name: typical(times) for name, times in samples.items()}


def sustained(calls: Sequence[Call], least_microseconds: float, seconds: float = 0.5) -> float:
    """Microseconds a call once the card has run flat out for `seconds` and settled at its power limit."""
    graph, length = capture(calls, least_microseconds)
    replays = math.ceil(seconds * 1e6 / _replay_microseconds(graph))
    return _replay_microseconds(graph, replays, replays) / length


def host_race(contestants: Mapping[Key, Call], rounds: int = ROUNDS, waits: bool = False) -> dict[Key, float]:
    """Median host microseconds an eager call. The bursts are too short to fill the launch queue.

    With `waits`, for whole models, the time includes the GPU's.
    """
    burst = 5 if waits else 300
    samples: dict[Key, list[float]] = {name: [] for name in contestants}
    for _ in range(rounds):
        for name, call in contestants.items():
            call()
            torch.cuda.synchronize()
            start = time.perf_counter()
            for _ in range(burst):
                call()
            if waits:
                torch.cuda.synchronize()
            samples[name].append((time.perf_counter() - start) * 1e6 / burst)
    torch.cuda.synchronize()
    return {name: statistics.median(times) for name, times in samples.items()}
