"""`quant_method` "compressed-tensors": the layouts that its groups describe."""

import warnings
from dataclasses import replace
from typing import Any

from pytk._formats import FORMATS
from pytk._formats.int4 import WHOLE_ROW
from pytk._models.checkpoint.files import section
from pytk._models.checkpoint.layouts.base import Layout
from pytk._models.checkpoint.layouts.eight_bit import EightBit
from pytk._models.checkpoint.layouts.int4 import check_group_size
from pytk._models.checkpoint.layouts.mxfp4 import PackedMxfp4
from pytk._models.checkpoint.layouts.nvfp4 import Nvfp4
from pytk._models.checkpoint.layouts.packed_int4 import PackedInt4
from pytk._models.checkpoint.methods.base import (
    WITH_FP8,
    Config,
    Rule,
    unsupported,
)

# By type, bits, strategy, and the size of a group or block. 4-bit integers have groups of many sizes.
_KINDS: dict[str, Layout] = {
    "float 8 tensor": EightBit("fp8"),
    "float 8 channel": EightBit("fp8"),
    "float 8 block [128, 128]": EightBit("fp8-block"),
    "int 8 tensor": EightBit("int8"),
    "int 8 channel": EightBit("int8"),
    "float 4 tensor_group 16": Nvfp4(),
    "float 4 group 32": PackedMxfp4("mxfp4"),
    "int 4 channel": PackedInt4("int4", WHOLE_ROW),
    "int 4 group": PackedInt4("int4", 128),
}
# In pytk's own checkpoints, experts have this too.
_OWN_KINDS = {"float 4 group 16": Nvfp4()}
# The format that pytk writes for each scheme's layers.
_FORMATS = {
    "fp8": "float-quantized",
    "fp8-block": "float-quantized",
    "int8": "int-quantized",
    "nvfp4": "nvfp4-pack-quantized",
    "int4": "pack-quantized",
    "mxfp4": "mxfp4-pack-quantized",
}
# Whatever a group describes, its tensors say enough about these.
_PLAIN_FORMATS = ("float-quantized", "int-quantized", "naive-quantized", "nvfp4-pack-quantized")
FP8 = {"type": "float", "num_bits": 8}


def format_of(scheme: str) -> str:
    return _FORMATS[scheme.removesuffix(WITH_FP8)]


def is_packed(scheme: str) -> bool:
    return "pack" in format_of(scheme)


def _kind(weights: Config) -> str:
    strategy = weights.get("strategy")
    kind = f"{weights.get('type')} {weights.get('num_bits')} {strategy}"
    size = {"block": "block_structure", "group": "group_size", "tensor_group": "group_size"}.get(
        str(strategy)
    )
    return f"{kind} {weights.get(size)}" if size and kind not in _KINDS else kind


def _int4(name: str, layout: PackedInt4, weights: Config, joined_size: Any) -> PackedInt4:
    size = weights.get("group_size") if weights["strategy"] == "group" else WHOLE_ROW
    check_group_size(size if joined_size is None else joined_size, f" in {name}")
    if joined_size is not None and (type(size) is not int or size <= 0 or joined_size % size):
        raise ValueError(f"the checkpoint's pytk record joins groups of {size!r} to {joined_size} in {name}")
    assert isinstance(size, int)
    return replace(
        layout, group_size=size, joined_size=joined_size, is_symmetric=bool(weights.get("symmetric", True)),
        is_reordered=weights.get("actorder") in (True, "group", "dynamic"),
    )  # fmt: skip


def _layout(name: str, group: Config, record: Config | None) -> Layout:
    weights = section(group["weights"], f"the weights of {name}")
    kind = _kind(weights)
    if (layout := (_KINDS if record is None else _KINDS | _OWN_KINDS).get(kind)) is None:
        raise unsupported(f"'{kind}' weights in {name}", ", ".join(_KINDS))
    if isinstance(layout, PackedInt4):
        joined = section((record or {}).get("group_sizes"), "group_sizes").get(name)
        layout = _int4(name, layout, weights, joined)
    elif not weights.get("symmetric", True):
        raise unsupported(f"asymmetric '{kind}' weights in {name}", "zero points only with 4-bit integers")
    inputs = section(group.get("input_activations"), f"the input_activations of {name}")
    if isinstance(layout, EightBit) and not (inputs or record is not None):
        warnings.warn(
            f"{name} quantises only weights, but pytk's 8-bit layers quantise activations too", stacklevel=5
        )
    if inputs and layout.scheme + WITH_FP8 in FORMATS:
        if inputs.items() >= FP8.items():
            return replace(layout, scheme=layout.scheme + WITH_FP8)
        warnings.warn(
            f"{name} has '{inputs.get('type')} {inputs.get('num_bits')}' activations, which pytk leaves in "
            f"16 bits; the scheme {layout.scheme + WITH_FP8!r} would quantise them to FP8",
            stacklevel=5,
        )
    return layout


def _targets(name: str, group: Config) -> tuple[str, ...]:
    targets = group.get("targets") or []
    if not (isinstance(targets, list) and all(isinstance(target, str) for target in targets)):
        raise ValueError(f"the targets of {name} must be a list of strings; got {targets!r}")
    return tuple(targets)


def rules(config: Config) -> list[Rule]:
    if config.get("transform_config"):
        raise unsupported("a transform_config", "weights with no rotation")
    sparse = section(config.get("sparsity_config"), "sparsity_config").get("format")
    if sparse not in (None, "dense"):
        raise unsupported(f"the sparse format {sparse!r}", "dense weights")
    record = section(config["pytk"], "the pytk record") if "pytk" in config else None
    found = []
    for name, listed in section(config.get("config_groups"), "config_groups").items():
        if not (group := section(listed, name)).get("weights"):
            continue
        layout = _layout(name, group, record)
        known = dict.fromkeys([*_PLAIN_FORMATS, format_of(layout.scheme), *["pack-quantized"] * bool(record)])
        if (format := group.get("format") or config.get("format")) not in (None, "mixed-precision", *known):
            raise unsupported(f"the format {format!r} for {layout.scheme} in {name}", ", ".join(known))
        found.append(Rule(layout, _targets(name, group)))
    return found
