"""One torch.library op for every loaded kernel and plan, for tracing and autograd."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import torch

import pytk._C as _C
from pytk._jit.cache import cached_unit
from pytk._jit.messages import warn_if_slow, with_real_names
from pytk._jit.source import Source
from pytk._ops.checks import needs_dispatcher
from pytk._ops.no_gradient import refuse_backward

# It takes the inputs and then the outputs, which it fills.
Runner = Callable[..., None]
_runners: dict[str, Runner] = {}
_keys = itertools.count()


def load_unit(source: Source) -> tuple[_C._Unit, str]:
    """The unit and the compiler's log. Warnings go to whoever called the public function."""
    entry = cached_unit(source)
    warn_if_slow(entry.log, source.name, stacklevel=4)
    return _C._load_unit(source.name, entry.description, entry.cubins, entry.kernels), with_real_names(
        entry.log, source
    )


def register(runner: Runner) -> str:
    key = str(next(_keys))
    _runners[key] = runner
    return key


# A schema has no union types, so the inputs travel sorted by type, and `kinds` puts them back in order.
@torch.library.custom_op("pytk::run_unit", mutates_args=("outputs",))
def _run_unit(
    key: str,
    kinds: str,
    tensors: list[torch.Tensor],
    reals: list[float],
    integers: list[int],
    outputs: list[torch.Tensor],
) -> None:
    numbers = iter(integers)
    values: dict[str, Any] = {"t": iter(tensors), "r": iter(reals), "i": numbers, "b": map(bool, numbers)}
    _runners[key](*(None if kind == "n" else next(values[kind]) for kind in kinds), *outputs)


@_run_unit.register_fake
def _(key: str, kinds: str, tensors: Any, reals: Any, integers: Any, outputs: Any) -> None:
    devices = {str(tensor.device) for tensor in (*tensors, *outputs)}
    if len(devices) > 1:
        raise ValueError(
            f"the tensors must all be on one device; they are on {' and '.join(sorted(devices))}"
        )


@torch.library.custom_op("pytk::nothing_from", mutates_args=())
def _nothing_from(source: torch.Tensor, like: torch.Tensor) -> torch.Tensor:
    return like.new_empty(0, *like.shape)


_nothing_from.register_fake(lambda source, like: like.new_empty(0, *like.shape))
refuse_backward(_nothing_from, "A kernel from pytk.load_kernel or pytk.GemmPlan")


def _kind(value: object) -> str:
    if isinstance(value, torch.Tensor):
        return "t"
    if isinstance(value, (int, torch.SymInt)):
        return "b" if isinstance(value, bool) else "i"
    return "n" if value is None else "r"


def call(key: str, name: str, inputs: Sequence[Any], outputs: Sequence[torch.Tensor]) -> None:
    tensors = [value for value in inputs if isinstance(value, torch.Tensor)]
    if not needs_dispatcher(name, *tensors, *outputs):
        return _runners[key](*inputs, *outputs)
    recorded = [t for t in (*tensors, *outputs) if t.requires_grad] if torch.is_grad_enabled() else []
    if recorded and any(output.requires_grad and output.is_leaf for output in outputs):
        raise ValueError(
            "an output is a leaf that requires a gradient, so it cannot be overwritten; detach it"
        )
    kinds = [_kind(value) for value in inputs]
    reals = [float(value) for value, kind in zip(inputs, kinds, strict=True) if kind == "r"]
    integers = [int(v) if kind == "b" else v for v, kind in zip(inputs, kinds, strict=True) if kind in "ib"]
    # Autograd cannot follow an op that writes in place. Copying no elements ties the outputs to it for free.
    links = [[torch.ops.pytk.nothing_from(source, out.detach()) for source in recorded] for out in outputs]
    with torch.no_grad():
        torch.ops.pytk.run_unit(key, "".join(kinds), tensors, reals, integers, list(outputs))
    for output, its_links in zip(outputs, links, strict=True):
        for link in its_links:
            output.unsqueeze(0)[:0].copy_(link)
