"""pytk.tune: chooses a call's config by timing the candidates, in place of the planner's prediction."""

from collections.abc import Callable
from typing import Any

import torch

import pytk._C as _C
from pytk._jit import cache
from pytk._ops.call import call_of
from pytk._ops.explain import Explanation, explain
from pytk._ops.library import with_codes
from pytk._ops.run import repacked
from pytk._timing import winners
from pytk._timing.candidates import input_sets, likeliest, time_configs

_CANDIDATES = 64
# Timings of one config differ by about this much, so the planner's choice stays unless it loses by more.
_NOISE = 1.005


def tune(fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Explanation:
    """Times the candidates for `fn(*args, **kwargs)` and keeps the fastest. Returns how the call now runs.

    Calls of the same types, sizes and options then use it on this kind of card, in this process and in later
    ones. That may change their last bits. No argument is written.
    """
    call = with_codes(call_of(fn, *args, **kwargs))
    checked, x = _C._CheckedGemm(call), call["x"]
    if x.is_meta:
        raise ValueError(
            "tune runs the call, so its tensors cannot be on the meta device; explain takes those"
        )
    if not (checked.on_hopper and x.numel() and call["w"].numel()):
        return explain(fn, *args, **kwargs)
    with torch.cuda.device(x.device), torch.no_grad():
        if torch.cuda.is_current_stream_capturing():
            raise RuntimeError("tune cannot time kernels during a graph capture; call it before the capture")
        cache.writable_folder()  # fails before the timing, not after it
        out = x.new_empty(checked.out_shape, dtype=checked.out_dtype)
        calls = input_sets(repacked(call | {"out": out}))
        checked = _C._CheckedGemm(calls[0])
        configs = likeliest(checked.configs(), _CANDIDATES)
        times = time_configs(calls, configs)
    times[0] /= _NOISE
    winners.keep(checked, configs[times.index(min(times))])
    return explain(fn, *args, **kwargs)
