"""What one row of the benchmark is made of, and how it is run."""

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from pytk._timing import timer

Shape = tuple[int, ...]
OURS = "pytk"
# These are shown beside the peers, and are in no ratio that has a peer.
FLOOR, TORCHAO = "read", "torchao"


@dataclass(frozen=True)
class Contest:
    """Contestants on one shape. Each has a call for every input set, and its first is checked."""

    contestants: Mapping[str, Sequence[Callable[[], Any]]]
    error: Callable[[Any], float]  # of a result, relative to float64
    allowed_error: float
    flops: int
    input_bytes: int
    floor: Sequence[Callable[[], Any]] = ()

    def least_microseconds(self) -> float:
        """No Hopper card is faster than this, which lets the timer size its graphs."""
        return max(self.flops / 2e9, self.input_bytes / 5e6, 1)


@dataclass(frozen=True)
class Suite:
    name: str
    title: str
    shapes: Sequence[Shape]
    contest: Callable[[Shape], Contest]
    method: str = "burst"  # or "sustained", "host" or "eager"
    axes: str = "M,N,K"


@dataclass(frozen=True)
class Row:
    shape: Shape
    microseconds: dict[str, float]
    errors: dict[str, float]
    flops: int

    @property
    def ratio(self) -> float:
        """The fastest peer's time over ours."""
        peers = [time for name, time in self.microseconds.items() if name not in (OURS, FLOOR, TORCHAO)]
        return (min(peers) if peers else self.microseconds[FLOOR]) / self.microseconds[OURS]


def geometric_mean(rows: Sequence[Row]) -> float:
    return math.exp(sum(math.log(row.ratio) for row in rows) / len(rows))


def rotated(call: Callable[..., Any], sets: Sequence[tuple[Any, ...]]) -> list[Callable[[], Any]]:
    return [functools.partial(call, *tensors) for tensors in sets]


def relative_error(result: torch.Tensor, exact: torch.Tensor) -> float:
    return float((result.double() - exact).norm() / exact.norm())


def checked_errors(contest: Contest, where: str) -> dict[str, float]:
    errors = {}
    for name, calls in contest.contestants.items():
        # Contestants share their outputs, so one that wrote nothing would pass on its rival's result.
        result = calls[0]()
        for tensor in result if isinstance(result, tuple) else (result,):
            tensor.zero_()
        errors[name] = contest.error(calls[0]())
        if not errors[name] <= contest.allowed_error:
            raise RuntimeError(f"{name} is wrong on {where}: its relative error is {errors[name]:.2e}")
    return errors


def run_row(suite: Suite, shape: Shape, rounds: int) -> Row:
    contest = suite.contest(shape)
    errors = checked_errors(contest, f"{suite.name} {shape}")
    entrants, least = dict(contest.contestants), contest.least_microseconds()
    if suite.method in ("host", "eager"):
        firsts = {name: calls[0] for name, calls in entrants.items()}
        times = timer.host_race(firsts, rounds, waits=suite.method == "eager")
    elif suite.method == "sustained":
        times = {name: timer.sustained(calls, least) for name, calls in entrants.items()}
    else:
        times = timer.race(entrants | ({FLOOR: contest.floor} if contest.floor else {}), least, rounds)
    return Row(shape, times, errors, contest.flops)
