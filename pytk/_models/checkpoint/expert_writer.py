"""A module's quantised experts as a checkpoint's tensors: one by one, or as floats if the format cannot."""

from typing import NamedTuple

import torch

from pytk._formats import Parts
from pytk._formats.base import matrices
from pytk._models.checkpoint.layers import EXACT
from pytk._models.checkpoint.writer import Entries, Writer
from pytk._tensor.store import Store
from pytk.nn import _state


class SavedStack(NamedTuple):
    name: str
    store: Store
    dtype: torch.dtype
    # The names of an expert's matrices, with * for its number. None if the architecture stores one tensor.
    layers: list[str] | None


def takes_codes(writer: Writer, stacks: list[SavedStack]) -> bool:
    """Other libraries take a module's two stacks to be stored alike."""
    return len({stack.store.format for stack in stacks}) == 1 and all(
        layers and not store.transposed and writer.holds_experts(store, store.shape[1] // len(layers))
        for _, store, _, layers in stacks
    )


def as_codes(writer: Writer, stack: SavedStack) -> Entries:
    store, layers = stack.store, stack.layers or []
    format, (_, n, k), tensors = store.format, store.shape, {}
    rows, block = n // len(layers), format.scale_block[0]
    for layer in layers:
        writer.add_expert_layer(format.scheme, layer)
    for (expert,), parts in matrices(store.parts, store.shape):
        data, scale, factor = format.unpack(parts, (n, k)).map(torch.Tensor.cpu)[:3]
        for first, layer in zip(range(0, n, rows), layers, strict=True):
            # safetensors takes no two tensors from one allocation.
            own = Parts(
                data[first : first + rows],
                scale[first // block : (first + rows) // block],
                factor if factor is None or factor.dim() == 0 else factor[first],
            ).map(torch.clone)
            for key, tensor in writer.expert_codes(own).items():
                tensors[f"{layer.replace('*', str(expert))}.{key}"] = tensor
    return tensors


def as_floats(writer: Writer, stack: SavedStack) -> Entries:
    owner, _, leaf = stack.name.rpartition(".")
    return {
        f"{owner}.{EXACT * key.startswith(EXACT)}{_state.stack_key(leaf, key.removeprefix(EXACT))}": entry
        for key, entry in writer.add_floats(stack.name, stack.store, stack.dtype).items()
    }
