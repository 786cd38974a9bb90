"""Buffers that no checkpoint holds, such as rotary frequencies, for a model on the meta device."""

import contextlib
import copy
from collections.abc import Iterator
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


def unsaved_buffers(model: torch.nn.Module) -> Iterator[tuple[torch.nn.Module, str, torch.Tensor]]:
    """Each with its module, its name and its value, which is on the CPU if it had to be recomputed."""
    for prefix, module in model.named_modules():
        names = sorted(module._non_persistent_buffers_set)
        own = {name: buffer for name in names if (buffer := module._buffers.get(name)) is not None}
        on_meta = [name for name, buffer in own.items() if buffer.is_meta]
        values = own | (recomputed(model, f"{prefix}." if prefix else "", module, on_meta) if on_meta else {})
        yield from ((module, name, value) for name, value in values.items())


def _fill_unsaved_buffers(model: torch.nn.Module, incompatible_keys: Any) -> None:
    devices = [parameter.device for parameter in model.parameters() if not parameter.is_meta]
    if devices and len(devices) == len(list(model.parameters())):
        # A buffer that nothing can recompute is the caller's to set, as it is for a float model.
        with contextlib.suppress(ValueError):
            for module, name, value in unsaved_buffers(model):
                if module._buffers[name].is_meta:  # type: ignore[union-attr]
                    setattr(module, name, value.to(devices[0]))


# Pickled models name this function, so the name must outlive any move of this module.
_fill_unsaved_buffers.__module__ = "pytk"


def fill_when_loaded(model: torch.nn.Module) -> None:
    """Lets a model on the meta device run after `load_state_dict(assign=True)`."""
    if any(buffer.is_meta for buffer in model.buffers()):
        model.register_load_state_dict_post_hook(_fill_unsaved_buffers)
