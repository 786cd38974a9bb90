"""Buffers that no checkpoint holds, such as rotary frequencies, for a model on the meta device."""

import contextlib
import copy
from collections.abc import Iterator
from typing import Any

import torch


def _unset(like: torch.Tensor) -> torch.Tensor:
    if like.is_floating_point():
        return torch.full(like.shape, torch.nan, dtype=like.dtype, device="cpu")
    value = 0 if like.dtype == torch.bool else torch.iinfo(like.dtype).min
    return torch.full(like.shape, value, dtype=like.dtype, device="cpu")


def _is_set(tensor: Any) -> bool:
    if not isinstance(tensor, torch.Tensor) or tensor.is_meta:
        return False
    return tensor.numel() == 0 or not (tensor.isnan().any() or torch.equal(tensor.cpu(), _unset(tensor)))


def _stand_in(module: Any) -> Any:
    """A copy whose tensors are all on the meta device."""
    stand_in = copy.copy(module)
    vars(stand_in).update(
        _modules={
            name: child if child is None else _stand_in(child) for name, child in module._modules.items()
        },
        _parameters={
            name: p if p is None else torch.nn.Parameter(torch.empty_like(p, device="meta"), False)
            for name, p in module._parameters.items()
        },
        _buffers={name: b if b is None else b.to("meta") for name, b in module._buffers.items()},
    )
    return stand_in


def _initializer(model: Any, prefix: str) -> Any:
    """In transformers, the innermost model around a module initialises it."""
    path = prefix.split(".")[:-1]
    owners = (model.get_submodule(".".join(path[:depth])) for depth in range(len(path), -1, -1))
    return next((owner for owner in owners if hasattr(owner, "_init_weights")), model)


def recomputed(model: Any, prefix: str, module: Any, names: list[str]) -> dict[str, torch.Tensor]:
    """Asks the model's own initialisers to fill them in, on a stand-in, so the module is not touched."""
    stand_in = _stand_in(module)
    stand_in._buffers = {name: b if b is None else _unset(b) for name, b in module._buffers.items()}
    attempts = (
        lambda: _initializer(model, prefix)._init_weights(stand_in),  # transformers 5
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
