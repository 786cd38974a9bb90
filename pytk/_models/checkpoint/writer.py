"""Quantised weights as a compressed-tensors checkpoint's tensors and configuration. See docs/formats.md."""

from collections import defaultdict
from typing import Any

import torch

from pytk._formats.base import as_integers
from pytk._models.checkpoint.config import RECORD_VERSION
from pytk._models.checkpoint.layers import EXACT
from pytk._tensor.store import Store
from pytk.nn import _state

_FP8, _INT8 = {"type": "float", "num_bits": 8}, {"type": "int", "num_bits": 8}
_NVFP4 = {"type": "float", "num_bits": 4, "strategy": "tensor_group", "group_size": 16}
# Each scheme's format, weights and activations.
_GROUPS: dict[str, tuple[str, dict[str, Any], dict[str, Any] | None]] = {
    "fp8": ("float-quantized", _FP8 | {"strategy": "channel"}, _FP8 | {"strategy": "token"}),
    "fp8-block": (
        "float-quantized",
        _FP8 | {"strategy": "block", "block_structure": [128, 128]},
        _FP8 | {"strategy": "group", "group_size": 128},
    ),
    "int8": ("int-quantized", _INT8 | {"strategy": "channel"}, _INT8 | {"strategy": "token"}),
    "nvfp4": ("nvfp4-pack-quantized", _NVFP4 | {"scale_dtype": "torch.float8_e4m3fn"}, None),
}


def _group(scheme: str, targets: list[str], has_whole_groups: bool) -> dict[str, Any]:
    format, weights, activations = _GROUPS[scheme]
    # compressed-tensors cannot quantise activations whose last group is partial.
    inputs = activations | {"symmetric": True, "dynamic": True} if activations and has_whole_groups else None
    return {
        "targets": targets,
        "format": format,
        "weights": weights | {"symmetric": True, "dynamic": False},
        "input_activations": inputs,
        "output_activations": None,
    }


def is_packed(scheme: str) -> bool:
    return "pack" in _GROUPS[scheme][0]


class Writer:
    def __init__(self) -> None:
        self.groups: dict[tuple[str, bool], list[str]] = defaultdict(list)
        self.float_layers: dict[str, str] = {}
        self.global_scales: dict[str, float] = {}

    def add(self, name: str, store: Store, dtype: torch.dtype, as_floats: bool) -> dict[str, torch.Tensor]:
        """A layer's tensors by their last names. Those that take new memory are on the CPU."""
        format, (data, scale, global_scale) = store.format, store.format.unpack(store.parts, store.shape)
        has_whole_groups = store.shape[1] % max(format.scale_block[1], 1) == 0
        if as_floats or store.transposed or not (has_whole_groups or global_scale is None):
            return self._as_floats(name, store, dtype)
        self.groups[format.scheme, has_whole_groups].append(name)
        if global_scale is None:
            return {"weight": data, "weight_scale": scale}
        reciprocal = 1 / global_scale.cpu()
        if not reciprocal.isfinite():
            return self._as_floats(self.groups[format.scheme, True].pop(), store, dtype)
        if 1 / reciprocal != global_scale.cpu():
            self.global_scales[name] = float(global_scale)
        return {
            "weight_packed": data.cpu(),
            "weight_scale": scale.cpu(),
            "weight_global_scale": reciprocal[None],
        }

    def _as_floats(self, name: str, store: Store, dtype: torch.dtype) -> dict[str, torch.Tensor]:
        """For a layer that the format cannot hold. Any library reads values, and pytk quantises them."""
        self.float_layers[name], values = store.format.scheme, store.read(dtype)
        again = Store.of_values(store.format, values, store.transposed, store.name)
        pairs = zip(again.parts.present().values(), store.parts.present().values(), strict=True)
        is_exact = all(torch.equal(as_integers(first), as_integers(second)) for first, second in pairs)
        exact = {} if is_exact else {EXACT + key: entry for key, entry in _state.entries(store).items()}
        return {"weight": values.cpu(), **exact}

    def config(self, linear_layers: list[str]) -> dict[str, Any]:
        quantized = {name for names in self.groups.values() for name in names}
        # The format needs a group even where every layer is stored as floats.
        listed = {key: names for key, names in self.groups.items() if names} or {("fp8", True): []}
        groups = {
            f"group_{index}": _group(scheme, names if len(listed) > 1 else ["Linear"], has_whole_groups)
            for index, ((scheme, has_whole_groups), names) in enumerate(listed.items())
        }
        formats = {group["format"] for group in groups.values()}
        return {
            "quant_method": "compressed-tensors",
            "format": formats.pop() if len(formats) == 1 else "mixed-precision",
            "quantization_status": "compressed",
            "config_groups": groups,
            "ignore": [name for name in linear_layers if name not in quantized],
            "kv_cache_scheme": None,
            "pytk": {
                "version": RECORD_VERSION,
                "float_layers": self.float_layers,
                "global_scales": self.global_scales,
            },
        }
