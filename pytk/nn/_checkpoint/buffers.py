"""Buffers that no checkpoint holds, such as rotary frequencies, for a model on the meta device."""

import contextlib
import copy
from typing import Any

import torch


def _unset(like: torch.Tensor) -> torch.Tensor:
    value = (
        torch.nan
        if like.is_floating_point()
        else 0
        if like.dtype == torch.bool
        else torch.iinfo(like.dtype).min
    )
    return torch.full_like(like, value, device="cpu")


def _is_set(tensor: Any) -> bool:
    if not isinstance(tensor, torch.Tensor) or tensor.is_meta:
        return False
    return tensor.numel() == 0 or not (tensor.isnan().any() or torch.equal(tensor.cpu(), _unset(tensor)))


def recomputed(model: Any, prefix: str, module: Any, names: list[str]) -> dict[str, torch.Tensor]:
    """Asks the model's own initialisers to fill them in, on a stand-in, so the module is not touched."""
    stand_in = copy.copy(module)
    stand_in._modules = {}
    stand_in._parameters = {
        name: p if p is None else torch.nn.Parameter(p.detach().to("meta"), False)
        for name, p in module._parameters.items()
    }
    stand_in._buffers = {name: b if b is None else _unset(b) for name, b in module._buffers.items()}
    attempts = (
        lambda: model._init_weights(stand_in),  # transformers 5
        lambda: stand_in.reset_parameters(),
        lambda: (
            module._parameters or stand_in._buffers.update(type(module)(module.config)._buffers)
        ),  # transformers 4
    )
    for attempt in attempts:
        with contextlib.suppress(AttributeError, TypeError), torch.device("cpu"), torch.random.fork_rng([]):
            attempt()
        if all(_is_set(stand_in._buffers.get(name)) for name in names):
            return {name: stand_in._buffers[name] for name in names}
    raise ValueError(
        f"{prefix}{names[0]} is a buffer on the meta device that no checkpoint holds, and its module cannot "
        "recompute it; give it a value first"
    )
