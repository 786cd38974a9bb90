"""Quantised weights as a standard checkpoint's tensors and configuration. See docs/formats.md."""

import re
from collections import defaultdict
from typing import Any, NamedTuple

import torch

from pytk._formats import Parts
from pytk._formats.base import as_integers
from pytk._models.checkpoint.config import RECORD_VERSION
from pytk._models.checkpoint.layers import EXACT
from pytk._tensor.store import Store
from pytk.nn import _state

Entries = dict[str, torch.Tensor]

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
# transformers reads an expert's integers only when they are packed, and drops an expert's global scale.
_EXPERT_GROUPS = _GROUPS | {
    "int8": ("pack-quantized", *_GROUPS["int8"][1:]),
    "nvfp4": ("nvfp4-pack-quantized", _NVFP4 | {"strategy": "group", "scale_dtype": "torch.float32"}, None),
}


class _Group(NamedTuple):
    scheme: str
    has_whole_groups: bool = True
    of_experts: bool = False

    def config(self, targets: list[str]) -> dict[str, Any]:
        format, weights, activations = (_EXPERT_GROUPS if self.of_experts else _GROUPS)[self.scheme]
        # compressed-tensors cannot quantise activations whose last group is partial.
        is_dynamic = {"symmetric": True, "dynamic": True}
        return {
            "targets": targets,
            "format": format,
            "weights": weights | {"symmetric": True, "dynamic": False},
            "input_activations": activations | is_dynamic if activations and self.has_whole_groups else None,
            "output_activations": None,
        }


def is_packed(scheme: str) -> bool:
    return "pack" in _GROUPS[scheme][0]


class Writer:
    """Writes compressed-tensors. It keeps to what transformers reads right, and stores the rest as floats."""

    def __init__(self) -> None:
        self.groups: dict[_Group, list[str]] = defaultdict(list)
        self.float_layers: dict[str, str] = {}
        self.global_scales: dict[str, float] = {}

    def add(self, name: str, store: Store, dtype: torch.dtype, as_floats: bool) -> Entries:
        """A layer's tensors by their last names. Those that take new memory are on the CPU."""
        if as_floats or store.transposed or not self._holds(store):
            return self.add_floats(name, store, dtype)
        format = store.format
        self.groups[_Group(format.scheme, store.shape[1] % max(format.scale_block[1], 1) == 0)].append(name)
        return self._codes(name, format.unpack(store.parts, store.shape))

    def _holds(self, store: Store) -> bool:
        if (factor := store.parts.global_scale) is None:
            return True
        return store.shape[-1] % store.format.scale_block[1] == 0 and bool((1 / factor).isfinite().all())

    def _codes(self, name: str, plain: Parts) -> Entries:
        data, scale, global_scale = plain[:3]
        if global_scale is None:
            return {"weight": data, "weight_scale": scale}
        reciprocal = 1 / global_scale.cpu()
        if 1 / reciprocal != global_scale.cpu():
            self.global_scales[name] = float(global_scale)
        return {
            "weight_packed": data.cpu(),
            "weight_scale": scale.cpu(),
            "weight_global_scale": reciprocal[None],
        }

    def holds_experts(self, store: Store, rows: int) -> bool:
        """Whether it can store the codes, as matrices of so many rows."""
        scheme, factors = store.format.scheme, store.parts.global_scale
        # transformers reads all experts by one scheme, and cannot apply their block scales in this format.
        others = {group.scheme for group in self.groups if group.of_experts} - {scheme}
        if others or scheme == "fp8-block" or not self._holds(store):
            return False
        if factors is None:
            return scheme != "int8" or store.shape[-1] % 4 == 0
        is_shared = factors.dim() == 1 or bool((factors.unflatten(1, (-1, rows)).diff() == 0).all())
        # Beyond this range, a factor's product with an e4m3 scale could leave fp32's.
        return is_shared and bool((factors.abs().log2().abs() < 110).all())

    def add_expert_layer(self, scheme: str, layer: str) -> None:
        """`layer` has * for the expert's number."""
        pattern = r"\d+".join(map(re.escape, layer.split("*")))
        self.groups[_Group(scheme, of_experts=True)].append(f"re:{pattern}$")

    def expert_codes(self, plain: Parts) -> Entries:
        data, scale, factor = plain[:3]
        if factor is not None:
            folded = scale.float() * factor
            return {"weight_packed": data, "weight_scale": folded, f"{EXACT}global_scale": factor.clone()}
        if data.dtype != torch.int8:
            return {"weight": data, "weight_scale": scale}
        packed = (data.view(torch.uint8) ^ 0x80).view(torch.int32)
        return {"weight_packed": packed, "weight_scale": scale, "weight_shape": torch.tensor(data.shape)}

    def add_floats(self, name: str, store: Store, dtype: torch.dtype) -> Entries:
        """For a weight that the format cannot hold. Any library reads values, and pytk quantises them."""
        self.float_layers[name], values = store.format.scheme, store.read(dtype)
        again = Store.of_values(store.format, values, store.transposed, store.name)
        pairs = zip(again.parts.present().values(), store.parts.present().values(), strict=True)
        is_exact = again.has_layout_of(store) and all(
            torch.equal(as_integers(first), as_integers(second)) for first, second in pairs
        )
        exact = {} if is_exact else {EXACT + key: entry for key, entry in _state.entries(store).items()}
        return {"weight": values.cpu(), **exact}

    def config(self, layers: list[str], float_experts: list[str]) -> dict[str, Any]:
        """`layers` are all that another library might take to be quantised."""
        quantized = {name for names in self.groups.values() for name in names}
        record = {"float_layers": self.float_layers, "global_scales": self.global_scales}
        config = self._config([name for name in layers if name not in quantized], float_experts)
        return config | {"pytk": {"version": RECORD_VERSION} | record}

    def _config(self, floats: list[str], float_experts: list[str]) -> dict[str, Any]:
        # The format needs a group for linear layers even where none is stored as codes.
        listed = dict(self.groups)
        if all(group.of_experts for group in listed):
            listed = {_Group("fp8"): []} | listed
        is_one = sum(not group.of_experts for group in listed) == 1
        groups = {
            f"group_{index}": group.config(["Linear"] if is_one and not group.of_experts else names)
            for index, (group, names) in enumerate(listed.items())
        }
        formats = {group["format"] for group in groups.values()}
        return {
            "quant_method": "compressed-tensors",
            "format": formats.pop() if len(formats) == 1 else "mixed-precision",
            "quantization_status": "compressed",
            "config_groups": groups,
            "ignore": floats,
            "kv_cache_scheme": None,
        }


class BlockWriter(Writer):
    """Writes DeepSeek's format, the only one in which transformers reads experts with block scales."""

    def _holds(self, store: Store) -> bool:
        # transformers finds a block's size by dividing, which a partial last block would make wrong.
        is_whole = all(size < 128 or size % 128 == 0 for size in store.shape[-2:])
        return store.format.scheme == "fp8-block" and is_whole

    def _codes(self, name: str, plain: Parts) -> Entries:
        return self.expert_codes(plain)

    def holds_experts(self, store: Store, rows: int) -> bool:
        return store.format.scheme == "fp8-block" and rows % 128 == store.shape[-1] % 128 == 0

    def expert_codes(self, plain: Parts) -> Entries:
        return {"weight": plain.data, "weight_scale_inv": plain.scale}

    def _config(self, floats: list[str], float_experts: list[str]) -> dict[str, Any]:
        return {
            "quant_method": "fp8",
            "fmt": "e4m3",
            "activation_scheme": "dynamic",
            "weight_block_size": [128, 128],
            "modules_to_not_convert": floats + float_experts,
        }
