"""Times some of the planner's candidates for one call."""

import math
from collections import Counter
from collections.abc import Iterable, Sequence
from functools import partial

import torch

import pytk._C as _C
from pytk._ops.call import Call
from pytk._timing import timer

_ROTATED = ("x", "w", "x_scale", "w_scale")
_MOST_SETS, _BURST_MICROSECONDS, _FINALISTS = 200, 500, 5
_REST_SECONDS_PER_BYTE_PRODUCT = 1e-14  # about seven times what the tensor cores take


def _elsewhere(tensor: torch.Tensor) -> torch.Tensor:
    """A copy with the same strides and alignment, so that the same kernels serve it."""
    size = tensor.element_size()
    span = 1 + sum(
        (extent - 1) * stride for extent, stride in zip(tensor.shape, tensor.stride(), strict=True)
    )
    first, lead = tensor.storage_offset() * size, tensor.data_ptr() % 16
    storage = torch.UntypedStorage(lead + span * size, device=tensor.device)
    storage[lead:].copy_(tensor.untyped_storage()[first : first + span * size])
    return tensor.new_empty(0).set_(storage, lead // size, tensor.shape, tensor.stride())


def input_sets(call: Call) -> list[Call]:
    """The call and enough copies of it that its inputs come from device memory, as a model's weights do."""
    tensors = {name: call[name] for name in _ROTATED if isinstance(call.get(name), torch.Tensor)}
    count = min(_MOST_SETS, timer.sets_to_rotate(sum(tensor.nbytes for tensor in tensors.values())))
    rotated = {name: tensor for name, tensor in tensors.items() if tensor.numel() > 1}
    return [call, *(call | {name: _elsewhere(t) for name, t in rotated.items()} for _ in range(count - 1))]


def likeliest(configs: Sequence["_C._Config"], most: int) -> list["_C._Config"]:
    """The best predicted, in order. Of those that differ only in their cluster's size, two stand for all."""
    seen: Counter[tuple[str, int, bool, bool]] = Counter()
    # The small-M families' predictions are only lower bounds.
    best = next((config for config in configs if config.family == "wgmma"), configs[0]).microseconds
    picked = []
    for config in configs:
        m, n, k = config.cluster
        kind = config.kernel, min(m * n, 3), k > 1, config.streams_k
        seen[kind] += 1
        if seen[kind] <= 2 and config.microseconds < 1.4 * best:
            picked.append(config)
    return picked[:most]


def time_configs(calls: Sequence[Call], configs: Sequence["_C._Config"]) -> list[float]:
    """Microseconds for each config, in shorter bursts than the benchmark's.

    A burst can only be slowed, by a drop of the clock, so the fastest counts. The first config and the
    fastest few are timed again, so that luck alone does not make a winner.
    """
    expected = max(config.microseconds for config in configs)
    calls = calls[: math.ceil(_BURST_MICROSECONDS / expected)]
    # Arithmetic heats the card, which would slow the next candidate's clock.
    heat = len(calls) * math.prod(_C._CheckedGemm(calls[0]).sizes) * calls[0]["x"].element_size()
    rest = min(timer.REST_SECONDS, heat * _REST_SECONDS_PER_BYTE_PRODUCT)

    def race(indices: Iterable[int], rounds: int) -> dict[int, float]:
        contestants = {i: [partial(_C._launch_gemm, call, configs[i]) for call in calls] for i in indices}
        return timer.race(contestants, 2 * expected, rounds, rest, min)

    times = race(range(len(configs)), 2)
    times |= race({0, *sorted(times, key=times.__getitem__)[:_FINALISTS]}, 3)
    return list(times.values())
