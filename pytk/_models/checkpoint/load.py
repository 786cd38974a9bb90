"""pytk.load_checkpoint. It reads and checks everything first, and only then changes the model."""

import os
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any

import torch
from tqdm.auto import tqdm

from pytk._formats import format_named
from pytk._models.checkpoint.buffers import unsaved_buffers
from pytk._models.checkpoint.config import describe
from pytk._models.checkpoint.experts import Stack, StackReader
from pytk._models.checkpoint.files import Tensors, shard_paths
from pytk._models.checkpoint.layers import NOT_NEEDED, LayerReader, listed
from pytk._models.convert import Model, adapt_owners, install
from pytk._models.hf import is_transformers_model
from pytk._models.selection import check_model
from pytk._tensor import QuantizedTensor
from pytk._tensor.store import Store, lasting
from pytk.nn._linear import Linear, convert
from pytk.nn._quantized_experts import QuantizedExperts

Change = Callable[[], object]
# Where a tensor stands: its full name, its module and its name there.
Place = tuple[str, torch.nn.Module, str]


def _replace(places: list[Place], old: torch.Tensor, value: torch.Tensor) -> None:
    if not old.is_meta and old.device == value.device:
        # An optimiser may hold the tensor, and a captured graph its address.
        if old.dtype == value.dtype and old.is_contiguous() and not old.is_inference():
            old.copy_(value)
        else:
            old.data = value
        return
    new = torch.nn.Parameter(value, old.requires_grad) if isinstance(old, torch.nn.Parameter) else value
    for _, module, name in places:
        setattr(module, name, new)


def _set_weight(layer: Any, store: Store, name: str) -> None:
    if isinstance(layer, Linear):
        layer.weight = QuantizedTensor._over(store, layer.weight.dtype)
    else:
        convert(layer, store, layer.weight.dtype, name)


def _set_stack(stack: Stack, store: Store) -> None:
    if isinstance(stack.like, QuantizedTensor) and not stack.like.is_meta:
        stack.like.data = QuantizedTensor._over(store, stack.like.dtype)
    else:
        install(stack.module, stack.leaf, store, stack.like.dtype, stack.module_name)


class _Loader:
    def __init__(
        self,
        reader: LayerReader,
        stacks: dict[str, Stack],
        device: torch.device | None,
        is_fp32: Callable[[str], object],
    ) -> None:
        self.stacks = {name: StackReader(stack, reader) for name, stack in stacks.items()}
        self.reader, self.tensors, self.device, self.is_fp32 = reader, reader.tensors, device, is_fp32
        layers = set(reader.layers.values())
        # Tied tensors stand in several places, and a checkpoint may hold any of their names.
        self.plain: dict[torch.Tensor, list[Place]] = defaultdict(list)
        for owner, module in reader.model.named_modules(remove_duplicate=False):
            prefix = f"{owner}." if owner else ""
            if isinstance(module, Linear) and (module._shard or module._is_sharded() or module not in layers):
                raise ValueError(f"{prefix}weight is already quantised or sharded; load into a fresh model")
            if isinstance(module, QuantizedExperts) and (module._share or prefix + "down_proj" not in stacks):
                raise ValueError(f"{owner} is already quantised or sharded; load into a fresh model")
            for name, tensor in (*module._parameters.items(), *module._buffers.items()):
                is_replaced = (module in layers and name == "weight") or prefix + name in stacks
                if tensor is not None and not is_replaced and name not in module._non_persistent_buffers_set:
                    self.plain[tensor].append((prefix + name, module, name))
        missing = [
            places[0][0] for places in self.plain.values() if not any(p[0] in self.tensors for p in places)
        ]
        if missing:
            raise ValueError(f"the checkpoint has no tensor {listed(missing)}")

    def _device_for(self, old: torch.Tensor) -> torch.device:
        return self.device or (torch.device("cpu") if old.is_meta else old.device)

    def _plain_value(self, old: torch.Tensor, places: list[Place]) -> torch.Tensor:
        name, *others = [name for name, _, _ in places if name in self.tensors]
        value = self.tensors.take(name)
        if value.shape != old.shape:
            raise ValueError(f"{name} has shape {list(value.shape)}; the model needs {list(old.shape)}")
        for other in others:
            if not torch.equal(self.tensors.take(other), value):
                raise ValueError(f"the model ties {name} to {other}, but they differ in the checkpoint")
        dtype = torch.float32 if old.is_floating_point() and self.is_fp32(name) else old.dtype
        return value.to(self._device_for(old), dtype, copy=True)

    def changes(self) -> Iterator[Change]:
        for old, places in self.plain.items():
            yield partial(_replace, places, old, self._plain_value(old, places))
        for name, layer in self.reader.layers.items():
            yield partial(_set_weight, layer, self.reader.read(name, self._device_for(layer.weight)), name)
        for reader in self.stacks.values():
            yield partial(_set_stack, reader.stack, reader.read(self._device_for(reader.stack.like)))

    def buffer_changes(self) -> Iterator[Change]:
        for module, name, value in unsaved_buffers(self.reader.model):
            yield partial(setattr, module, name, value.to(self._device_for(module.get_buffer(name))))


def _prepare(
    model: Any, path: Path, scheme: str | None, device: torch.device | None, stack: ExitStack
) -> tuple[_Loader, list[Change]]:
    description = describe(path.joinpath)
    tensors = Tensors(shard_paths(path), stack)
    renamed: Callable[[str], str] = str
    is_fp32: Callable[[str], object] = lambda name: False  # noqa: E731
    changes: list[Change] = []
    stacks: dict[str, Stack] = {}
    if is_transformers_model(model):
        from pytk._models.hf.names import Renamer, kept_in_fp32, stored_generation_config

        renamer = Renamer(model)
        stacks = renamer.stacks(tensors, description)
        renamer.reshape(tensors, renamer.rename(tensors, stacks))
        renamed, is_fp32 = renamer.layer, kept_in_fp32(model)
        if generation := stored_generation_config(model, path):
            changes.append(partial(setattr, model, "generation_config", generation))
    reader = LayerReader(model, tensors, description, renamed, scheme)
    if not (description or reader.layers or stacks):
        raise ValueError(
            f"{path} has no quantization_config in config.json, and no quantiser's own file of settings. "
            "Load an unquantised model with pytk.from_pretrained and a scheme, "
            "or as usual and call quantize_model"
        )
    reader.check_floats(stacks)
    loader = _Loader(reader, stacks, device, is_fp32)
    reader.check_scheme(
        path, [*map(reader.format_of, reader.layers), *(s.format for s in loader.stacks.values())]
    )
    return loader, changes


def load_checkpoint(
    model: Model,
    folder: str | os.PathLike[str],
    *,
    scheme: str | None = None,
    device: torch.device | str | None = None,
    progress: bool = True,
) -> Model:
    """Loads a quantised safetensors checkpoint into `model`, in place, and returns the model.

    It reads FP8 block (DeepSeek, Qwen), compressed-tensors, ModelOpt, GPTQ, AWQ, gpt-oss and pytk's own
    checkpoints. Their quantised layers become `pytk.nn.Linear`. After any error the model is as it was. For
    a transformers model, `from_pretrained` is simpler.

    Args:
        model: the unquantised architecture. It may be on the meta device.
        scheme: chooses the activations of INT4 or MXFP4 weights, as "int4-fp8" does for a GPTQ checkpoint.
        device: where to put the tensors. By default each stays where it is, and meta tensors go to the CPU.
        progress: show a bar on standard error.
    """
    check_model(model)
    if scheme is not None:
        format_named(scheme)
    path = Path(folder).expanduser()
    if not path.is_dir():
        raise FileNotFoundError(f"{path} is not a folder")
    with ExitStack() as stack, lasting():
        loader, changes = _prepare(
            model, path, scheme, None if device is None else torch.device(device), stack
        )
        changes += loader.buffer_changes()
        total = len(loader.plain) + len(loader.reader.layers) + len(loader.stacks)
        changes += tqdm(loader.changes(), "loading", total, unit="tensor", disable=not progress)
        if unused := sorted(name for name in loader.tensors.unused if not NOT_NEEDED.fullmatch(name)):
            warnings.warn(f"the model has no place for {listed(unused)}", stacklevel=2)
        for change in changes:
            change()
    adapt_owners(model)
    return model
