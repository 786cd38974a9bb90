"""Reads and checks everything first, and only then changes the model."""

import os
import re
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from functools import partial
from pathlib import Path

import torch
from tqdm.auto import tqdm

from pytk.nn._checkpoint.buffers import recomputed
from pytk.nn._checkpoint.config import allowed_schemes
from pytk.nn._checkpoint.files import Tensors
from pytk.nn._checkpoint.layers import is_quantized, read_layer
from pytk.nn._convert import Model, check_model
from pytk.nn._linear import Linear, convert, leave_fused_paths
from pytk.nn._schemes import Weights

Change = Callable[[], object]
# Where a tensor stands: its full name, its module and its name there.
Place = tuple[str, torch.nn.Module, str]
# Activations get fresh scales on each call, and the cache of keys and values is not quantised.
_NOT_NEEDED = re.compile(
    r"(.*\.)?((input|output)_(global_)?(scale|zero_point)|[qkv]_(scale|zero_point)|inv_freq)"
)


def _listed(names: list[str]) -> str:
    return ", ".join(names[:4]) + (f" and {len(names) - 4} more" if len(names) > 4 else "")


def _replace(places: list[Place], old: torch.Tensor, value: torch.Tensor) -> None:
    if not old.is_meta and old.device == value.device:
        old.data = value  # an optimiser may hold it
        return
    new = torch.nn.Parameter(value, old.requires_grad) if isinstance(old, torch.nn.Parameter) else value
    for _, module, name in places:
        setattr(module, name, new)


class _Loader:
    def __init__(self, model: torch.nn.Module, tensors: Tensors, device: torch.device | None) -> None:
        self.model, self.tensors, self.device = model, tensors, device
        self.modules = [
            (f"{name}." if name else "", m) for name, m in model.named_modules(remove_duplicate=False)
        ]
        self.layers = {
            module: prefix
            for prefix, module in self.modules
            if isinstance(module, torch.nn.Linear) and is_quantized(tensors, prefix)
        }
        # Tied tensors stand in several places, and a checkpoint may hold any of their names.
        self.plain: dict[torch.Tensor, list[Place]] = defaultdict(list)
        for prefix, module in self.modules:
            self._check_module(prefix, module)
            for name, tensor in (*module._parameters.items(), *module._buffers.items()):
                is_replaced = module in self.layers and name in Weights._fields
                if tensor is not None and not is_replaced and name not in module._non_persistent_buffers_set:
                    self.plain[tensor].append((prefix + name, module, name))
        missing = [places[0][0] for places in self.plain.values() if not any(p[0] in tensors for p in places)]
        if missing:
            raise ValueError(f"the checkpoint has no tensor {_listed(missing)}")

    def _check_module(self, prefix: str, module: torch.nn.Module) -> None:
        if isinstance(module, Linear) and (module._shard or module not in self.layers):
            raise ValueError(f"{prefix}weight is already quantised or sharded; load into a fresh model")
        if type(module) not in (torch.nn.Linear, Linear) and is_quantized(self.tensors, prefix):
            raise ValueError(
                f"{prefix}weight is quantised, but its {type(module).__name__} is no plain torch.nn.Linear"
            )

    def _device_for(self, old: torch.Tensor) -> torch.device:
        return self.device or (torch.device("cpu") if old.is_meta else old.device)

    def _plain_value(self, old: torch.Tensor, places: list[Place]) -> torch.Tensor:
        name, *others = [name for name, _, _ in places if name in self.tensors]
        value = self.tensors.take(name)
        if (
            old.is_floating_point()
            and old.dtype != value.dtype
            and (value.element_size() == 1 or not value.is_floating_point())
        ):
            raise ValueError(
                f"{name} is {value.dtype}, but the checkpoint has no {name}_scale or {name}_scale_inv"
            )
        if value.shape != old.shape:
            raise ValueError(f"{name} has shape {list(value.shape)}; the model needs {list(old.shape)}")
        for other in others:
            if not torch.equal(self.tensors.take(other), value):
                raise ValueError(f"the model ties {name} to {other}, but they differ in the checkpoint")
        return value.to(self._device_for(old), old.dtype, copy=True)

    def changes(self, allowed: set[str]) -> Iterator[Change]:
        for old, places in self.plain.items():
            yield partial(_replace, places, old, self._plain_value(old, places))
        for layer, prefix in self.layers.items():
            sizes = layer.out_features, layer.in_features
            yield partial(
                convert,
                layer,
                *read_layer(self.tensors, prefix, *sizes, allowed, self._device_for(layer.weight)),
            )

    def unsaved_buffers(self) -> Iterator[Change]:
        for prefix, module in self.modules:
            own = {
                name: b
                for name in module._non_persistent_buffers_set
                if (b := module._buffers.get(name)) is not None
            }
            on_meta = sorted(name for name, buffer in own.items() if buffer.is_meta)
            values = own | (recomputed(self.model, prefix, module, on_meta) if on_meta else {})
            for name, value in values.items():
                yield partial(setattr, module, name, value.to(self._device_for(own[name])))

    def check_leftovers(self) -> None:
        unused = sorted(name for name in self.tensors.unused if not _NOT_NEEDED.fullmatch(name))
        layers = {prefix for prefix, module in self.modules if isinstance(module, torch.nn.Linear)}
        # Beside a weight, such as a bias or a scale on the inputs, they would change its meaning.
        if harmful := [name for name in unused if name[: name.rfind(".") + 1] in layers]:
            raise ValueError(f"the checkpoint has {_listed(harmful)}, which the model's layers cannot use")
        if unused:
            warnings.warn(f"the model has no place for {_listed(unused)}", stacklevel=3)


def load_checkpoint(
    model: Model,
    folder: str | os.PathLike[str],
    *,
    device: torch.device | str | None = None,
    progress: bool = True,
) -> Model:
    """Loads a quantised safetensors checkpoint into `model`, in place, and returns the model.

    It reads FP8 block (DeepSeek, Qwen), compressed-tensors and ModelOpt checkpoints. Their quantised layers
    become `pytk.nn.Linear`. After any error the model is as it was.

    Args:
        model: the unquantised architecture. It may be on the meta device.
        device: where to put the tensors. By default each stays where it is, and meta tensors go to the CPU.
        progress: show a bar on standard error.
    """
    check_model(model)
    path = Path(folder).expanduser()
    if not path.is_dir():
        raise FileNotFoundError(f"{path} is not a folder")
    allowed = allowed_schemes(path)
    with ExitStack() as stack, torch.no_grad():
        loader = _Loader(model, Tensors(path, stack), None if device is None else torch.device(device))
        changes, total = list(loader.unsaved_buffers()), len(loader.plain) + len(loader.layers)
        changes += tqdm(loader.changes(allowed), "loading", total, unit="tensor", disable=not progress)
        loader.check_leftovers()
    for change in changes:
        change()
    leave_fused_paths(model)
    return model
