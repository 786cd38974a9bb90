"""A quantised weight as entries of a state dict. docs/formats.md describes the versions."""

from collections.abc import Callable, Mapping
from typing import Any

import torch

from pytk._formats import VARIANTS, Format, Parts
from pytk._ops.checks import check_tensor
from pytk._tensor.store import Store
from pytk._tensor.tensor import own_memory

VERSION = 2
# The key of each of a weight's tensors.
KEYS = {"data": "weight", "scale": "weight_scale", "global_scale": "global_scale", "order": "weight_order"}
HEADER = "format"


def stack_key(parameter: str, key: str) -> str:
    """A layer's key, as a module of experts has it for one of its parameters."""
    return parameter + (key.removeprefix("weight") if key.startswith("weight") else f"_{key}")


def header(format: Format, shape: tuple[int, ...], transposed: bool) -> torch.Tensor:
    # Distributed checkpoints load in place and compare only shapes, so each format's has its own length.
    scheme = list(VARIANTS).index(format.key)
    return torch.tensor([VERSION, scheme, *shape[-2:], transposed, *[0] * scheme], device="cpu")


def _as_bytes(part: torch.Tensor) -> torch.Tensor:
    """Not every backend and file carries FP8, and code that casts a state dict's floats must skip these."""
    return part.view(torch.uint8) if part.element_size() == 1 else part


def entries(
    store: Store, parts: Parts | None = None, shape: tuple[int, ...] | None = None
) -> dict[str, torch.Tensor]:
    """Views of the store's tensors, or of other `parts` that stand for a weight of `shape`."""
    parts = store.parts if parts is None else parts
    # With a dimension added, the codes fit no float layer, which would otherwise load them as its values.
    parts = parts._replace(data=parts.data.unsqueeze(0))
    found = {KEYS[name]: _as_bytes(part.detach()) for name, part in parts.present().items()}
    return found | {HEADER: header(store.format, shape or store.shape, store.transposed)}


def described(prefix: str, given: Any) -> tuple[int, Format, tuple[int, ...], bool]:
    """The version, format, shape and orientation in a header."""
    found = given.flatten().tolist() if isinstance(given, torch.Tensor) else []
    if found[:1] not in ([1], [VERSION]):
        raise ValueError(
            f"{prefix}{HEADER} gives version {found[0] if found else 'none'}, and this pytk reads "
            f"versions 1 to {VERSION}; upgrade pytk, or use load_checkpoint for other libraries' files"
        )
    if len(found) < (4 if found[0] == 1 else 5) or min(found) < 0:
        raise ValueError(f"{prefix}{HEADER} is {found}, which is no header of version {found[0]}")
    version, scheme, n, k, transposed, *_ = map(int, [*found, 0])
    if scheme not in range(len(VARIANTS)):
        raise ValueError(f"{prefix}weight was saved in a scheme that this pytk does not know; upgrade pytk")
    return version, list(VARIANTS.values())[scheme], (n, k), bool(transposed)


def read(prefix: str, entry: Callable[[str], Any], experts: tuple[int, ...] = ()) -> Store:
    """The weight in some entries, which it may share memory with. `entry` gives None for an absent key."""
    version, format, shape, transposed = described(prefix, entry(HEADER))
    shape, parts = (*experts, *shape), {}
    # torch would cast a wrong type, and would load some tensors though others are missing.
    for name, expected in format.like(shape, entry(KEYS["global_scale"])).present().items():
        dtype = (expected if version == 1 else _as_bytes(expected)).dtype
        check_tensor(prefix + KEYS[name], given := entry(KEYS[name]), (dtype,))
        wanted = [1] * (name == "data" and version > 1) + list(expected.shape)
        if list(given.shape) != wanted:
            raise ValueError(f"{prefix}{KEYS[name]} has shape {list(given.shape)}; it must be {wanted}")
        parts[name] = given.reshape(expected.shape).view(expected.dtype)
    device = parts["data"].device
    return Store(format, Parts(**parts), shape, transposed).map(lambda part: own_memory(part.to(device)))


def holds_codes(state: Mapping[str, Any], prefix: str) -> bool:
    """Whether the entries claim to be a quantised weight's, and not a float one's."""
    weight, given = state.get(f"{prefix}weight"), state.get(prefix + HEADER)
    if isinstance(weight, torch.Tensor) and weight.dim() == 2 and weight.element_size() > 1:
        # set_model_state_dict leaves a layer's own header and scales beside the floats that it loads.
        # In version 1, though, floats of this shape would be codes that someone has cast.
        if given is None:
            return f"{prefix}weight_scale" in state
        return not given.is_meta and given.flatten().tolist()[:1] != [VERSION]
    return weight is not None or given is not None
