"""Writes compressed-tensors, which a model gets unless its weights need another format."""

import math
import re

import torch

from pytk._formats import FORMATS, Parts
from pytk._formats.base import matrices
from pytk._formats.int4 import WHOLE_ROW
from pytk._models.checkpoint.layouts.base import Entries, Layout
from pytk._models.checkpoint.layouts.eight_bit import EightBit
from pytk._models.checkpoint.layouts.int4 import MIDDLE
from pytk._models.checkpoint.layouts.mxfp4 import PackedMxfp4
from pytk._models.checkpoint.layouts.nvfp4 import Nvfp4
from pytk._models.checkpoint.layouts.packed_int4 import PackedInt4
from pytk._models.checkpoint.methods.base import (
    Config,
    SavedStack,
    Writer,
    one_by_one,
)
from pytk._models.checkpoint.methods.compressed_tensors import FP8, format_of, is_packed
from pytk._tensor.store import Store

_INT8 = {"type": "int", "num_bits": 8}
# Below this, repeated scales would take more room than the codes do.
_SMALLEST_GROUP = 8


def _weights(layout: Layout) -> Config:
    """As a group of the configuration describes them."""
    if isinstance(layout, PackedInt4):
        is_one_group = layout.group_size == WHOLE_ROW
        groups = (
            {"strategy": "channel"}
            if is_one_group
            else {"strategy": "group", "group_size": layout.group_size}
        )
        return {"type": "int", "num_bits": 4, **groups, "symmetric": layout.is_symmetric}
    e2m1 = {"type": "float", "num_bits": 4, "strategy": "group"}
    if isinstance(layout, PackedMxfp4):
        return e2m1 | {"group_size": FORMATS[layout.scheme].scale_block[1], "scale_dtype": "torch.uint8"}
    if isinstance(layout, Nvfp4):
        if layout.is_folded:
            return e2m1 | {"group_size": 16, "scale_dtype": "torch.float32"}
        return e2m1 | {"strategy": "tensor_group", "group_size": 16, "scale_dtype": "torch.float8_e4m3fn"}
    if layout.scheme == "fp8-block":
        return FP8 | {"strategy": "block", "block_structure": [128, 128]}
    return (_INT8 if layout.scheme == "int8" else FP8) | {"strategy": "channel"}


def _group(layout: Layout, targets: list[str], has_whole_groups: bool) -> Config:
    activations = None
    if layout.scheme == "fp8-block":
        # compressed-tensors cannot quantise activations whose last group is partial.
        activations = FP8 | {"strategy": "group", "group_size": 128} if has_whole_groups else None
    elif FORMATS[layout.scheme].activations:
        activations = (_INT8 if layout.scheme == "int8" else FP8) | {"strategy": "token"}
    is_packed_int8 = isinstance(layout, EightBit) and layout.is_packed
    return {
        "targets": targets,
        "format": "pack-quantized" if is_packed_int8 else format_of(layout.scheme),
        "weights": {"symmetric": True, "dynamic": False} | _weights(layout),
        "input_activations": activations and activations | {"symmetric": True, "dynamic": True},
        "output_activations": None,
    }


def has_zero_points(store: Store) -> bool:
    """Other than the 8 of a symmetric weight."""
    if not store.format.scheme.startswith("int4"):
        return False
    unpacked = (
        store.format.unpack(parts, store.shape[-2:]) for _, parts in matrices(store.parts, store.shape)
    )
    return any(plain.zero_point is not None and plain.zero_point.ne(MIDDLE).any() for plain in unpacked)


def _int4_layout(stores: list[Store]) -> Layout | None:
    """The library takes no partial group, so such weights get smaller groups, with their scales repeated."""
    size, widths = max(store.format.scale_block[1] for store in stores), [store.shape[-1] for store in stores]
    stored = math.gcd(size, *widths) if size else WHOLE_ROW
    layout = PackedInt4(
        stores[0].format.scheme, stored, size if 0 < stored < size else None,
        is_symmetric=not any(map(has_zero_points, stores)),
    )  # fmt: skip
    holds = all(layout.holds(store.format, store.shape[-1]) and store.parts.order is None for store in stores)
    return layout if holds and not 0 < stored < _SMALLEST_GROUP else None


def _layout_of(stores: list[Store]) -> Layout | None:
    """For weights of one scheme."""
    scheme, widths = stores[0].format.scheme, [store.shape[-1] for store in stores]
    if scheme.startswith("int4"):
        return _int4_layout(stores)
    if not is_packed(scheme):
        return EightBit(scheme)
    if any(k % stores[0].format.scale_block[1] for k in widths):
        return None
    if scheme.startswith("mxfp4"):
        return PackedMxfp4(scheme)
    factors = [store.parts.global_scale for store in stores if store.parts.global_scale is not None]
    return Nvfp4() if all((1 / factor).isfinite().all() for factor in factors) else None


def _can_fold(stack: SavedStack) -> bool:
    factors = stack.store.parts.global_scale
    assert factors is not None
    is_shared = factors.dim() == 1 or bool((factors.unflatten(1, (-1, stack.rows)).diff() == 0).all())
    # Beyond this range, a factor's product with an e4m3 scale could leave fp32's.
    return is_shared and bool((factors.abs().log2().abs() < 110).all())


class CompressedTensorsWriter(Writer):
    def __init__(self) -> None:
        super().__init__()
        self.global_scales: dict[str, float] = {}
        self.partial: set[str] = set()  # the layers whose last block of scales is partial

    def drops_weight(self, scheme: str) -> bool:
        return is_packed(scheme)

    def layout_for(self, store: Store) -> Layout | None:
        return None if store.transposed else _layout_of([store])

    def layout_for_experts(self, stacks: list[SavedStack]) -> Layout | None:
        """transformers reads all experts by one scheme. It cannot apply their block scales or zero points,
        reads their integers only when they are packed, and drops their global scales."""
        stores = [stack.store for stack in stacks]
        layout = _layout_of(stores) if one_by_one(stacks) else None
        if layout == EightBit("int8"):
            is_whole = all(store.shape[-1] % 4 == 0 for store in stores)
            layout = EightBit("int8", is_packed=True) if is_whole else None
        elif layout == Nvfp4():
            layout = Nvfp4(is_folded=True) if all(map(_can_fold, stacks)) else None
        elif layout == EightBit("fp8-block") or (isinstance(layout, PackedInt4) and not layout.is_symmetric):
            layout = None
        return layout if all(other == layout for other in self.experts) else None

    def _write(self, name: str, layout: Layout, plain: Parts, store: Store, dtype: torch.dtype) -> Entries:
        if layout == EightBit("fp8-block") and store.shape[-1] % 128:
            self.partial.add(name)
        # Two reciprocals can lose the last bit.
        factor = None if plain.global_scale is None else plain.global_scale.cpu()
        if layout == Nvfp4() and factor is not None and 1 / (1 / factor) != factor:
            self.global_scales[name] = float(factor)
        return super()._write(name, layout, plain, store, dtype)

    def _config(self, floats: list[str], float_experts: list[str]) -> Config:
        listed = [
            (layout, own, is_whole)
            for layout, names in self.layers.items()
            for is_whole in (True, False)
            if (own := [name for name in names if (name not in self.partial) == is_whole])
        ]
        # The format needs a group for linear layers even where none is stored as codes.
        if len(listed) < 2:
            layout, _, is_whole = listed[0] if listed else (EightBit("fp8"), [], True)
            listed = [(layout, ["Linear"], is_whole)]
        for layout, names in self.experts.items():
            patterns = [r"\d+".join(map(re.escape, name.split("*"))) for name in names]
            listed.append((layout, [f"re:{pattern}$" for pattern in patterns], True))
        named = {f"group_{index}": entry for index, entry in enumerate(listed)}
        groups = {name: _group(*entry) for name, entry in named.items()}
        formats = {group["format"] for group in groups.values()}
        sizes = {
            name: layout.joined_size
            for name, (layout, _, _) in named.items()
            if isinstance(layout, PackedInt4) and layout.joined_size
        }
        return {
            "quant_method": "compressed-tensors",
            "format": formats.pop() if len(formats) == 1 else "mixed-precision",
            "quantization_status": "compressed",
            "config_groups": groups,
            "ignore": floats,
            "kv_cache_scheme": None,
            "pytk": {"global_scales": self.global_scales} | ({"group_sizes": sizes} if sizes else {}),
        }
