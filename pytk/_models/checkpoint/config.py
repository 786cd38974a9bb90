"""Which of pytk's schemes a checkpoint's configuration allows. Each layer's tensors then say which it has."""

import warnings
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from pytk._formats import format_named
from pytk._models.checkpoint.files import read_json, section

# Of what pytk adds to a standard configuration.
RECORD_VERSION = 1
_MODELOPT = {"FP8": "fp8", "FP8_PER_CHANNEL_PER_TOKEN": "fp8", "NVFP4": "nvfp4", "W4A16_NVFP4": "nvfp4"}
# By type, bits, strategy, and the size of a group or block.
_COMPRESSED_TENSORS = {
    "float 8 tensor": "fp8",
    "float 8 channel": "fp8",
    "float 8 block [128, 128]": "fp8-block",
    "int 8 tensor": "int8",
    "int 8 channel": "int8",
    "float 4 tensor_group 16": "nvfp4",
}
# In pytk's own checkpoints, experts have these too.
_OWN_KINDS, _OWN_FORMATS = {"float 4 group 16": "nvfp4"}, ("pack-quantized",)
_FORMATS = (
    None,
    "float-quantized",
    "int-quantized",
    "naive-quantized",
    "nvfp4-pack-quantized",
    "mixed-precision",
)


@dataclass(frozen=True)
class Description:
    schemes: set[str]
    # From pytk's own checkpoints: the schemes of layers that are stored as floats, and exact global scales.
    float_layers: dict[str, str] = field(default_factory=dict)
    global_scales: dict[str, float] = field(default_factory=dict)


def _unsupported(what: str, supported: Any) -> ValueError:
    return ValueError(f"the checkpoint uses {what}, which pytk does not support; it takes {supported}")


def _fp8(config: dict[str, Any]) -> set[str]:
    if config.get("fmt") not in (None, "e4m3"):
        raise _unsupported(f"fmt {config['fmt']!r}", "e4m3")
    if config.get("weight_block_size") not in (None, [128, 128]):
        raise _unsupported(f"weight_block_size {config['weight_block_size']}", [128, 128])
    return {"fp8-block" if config.get("weight_block_size") else "fp8"}


def _check_modelopt_layout(settings: dict[str, Any]) -> None:
    if settings.get("swap_weight_nibbles"):
        raise _unsupported("swap_weight_nibbles", "codes with the even k in the low nibble")
    if (layout := settings.get("checkpoint_weight_scale_layout")) not in (None, "linear"):
        raise _unsupported(f"checkpoint_weight_scale_layout {layout!r}", "'linear'")


def _modelopt(config: dict[str, Any]) -> set[str]:
    layers = [config]
    if config.get("quant_algo") == "MIXED_PRECISION":
        listed = section(config.get("quantized_layers"), "quantized_layers")
        layers = [section(layer, name) for name, layer in listed.items()]
    schemes = set()
    for settings in config, *layers:
        _check_modelopt_layout(settings)
    for layer in layers:
        if (scheme := _MODELOPT.get(str(layer.get("quant_algo")))) is None:
            raise _unsupported(f"quant_algo {layer.get('quant_algo')!r}", ", ".join(_MODELOPT))
        if scheme == "nvfp4" and layer.get("group_size") not in (None, 16):
            raise _unsupported(f"NVFP4 with group_size {layer['group_size']}", 16)
        schemes.add(scheme)
    return schemes


def _group_scheme(name: str, group: dict[str, Any], is_own: bool) -> str:
    weights = section(group["weights"], f"the weights of {name}")
    strategy = weights.get("strategy")
    size = {"block": "block_structure", "group": "group_size", "tensor_group": "group_size"}.get(
        str(strategy)
    )
    kind = f"{weights.get('type')} {weights.get('num_bits')} {strategy}" + (
        f" {weights.get(size)}" if size else ""
    )
    if is_own and kind in _OWN_KINDS:
        return _OWN_KINDS[kind]
    if kind not in _COMPRESSED_TENSORS:
        raise _unsupported(f"'{kind}' weights in {name}", ", ".join(_COMPRESSED_TENSORS))
    if not weights.get("symmetric", True):
        raise _unsupported(f"asymmetric weights in {name}", "symmetric ones")
    if _COMPRESSED_TENSORS[kind] != "nvfp4" and not (is_own or group.get("input_activations")):
        warnings.warn(
            f"{name} quantises only weights, but pytk's 8-bit layers quantise activations too", stacklevel=5
        )
    return _COMPRESSED_TENSORS[kind]


def _compressed_tensors(config: dict[str, Any]) -> set[str]:
    if config.get("transform_config"):
        raise _unsupported("a transform_config", "weights with no rotation")
    if (sparse := section(config.get("sparsity_config"), "sparsity_config").get("format")) not in (
        None,
        "dense",
    ):
        raise _unsupported(f"the sparse format {sparse!r}", "dense weights")
    listed = section(config.get("config_groups"), "config_groups")
    groups = {name: section(group, name) for name, group in listed.items()}
    schemes = set()
    for name, group in groups.items():
        if group.get("weights"):
            schemes.add(_group_scheme(name, group, "pytk" in config))
    for part in (config, *groups.values()):
        if part.get("format") not in _FORMATS + _OWN_FORMATS * ("pytk" in config):
            raise _unsupported(f"the format {part['format']!r}", ", ".join(filter(None, _FORMATS)))
    return schemes


def _record(config: dict[str, Any]) -> tuple[dict[str, str], dict[str, float]]:
    record = section(config.get("pytk"), "the pytk record")
    if record and record.get("version") != RECORD_VERSION:
        raise ValueError(
            f"the checkpoint's pytk record has version {record.get('version')!r}, and this pytk reads "
            f"version {RECORD_VERSION}; upgrade pytk"
        )
    float_layers, global_scales = (section(record.get(key), key) for key in ("float_layers", "global_scales"))
    if not all(isinstance(value, float) for value in global_scales.values()):
        raise ValueError("global_scales in the checkpoint's pytk record must all be numbers")
    return {name: format_named(scheme).scheme for name, scheme in float_layers.items()}, global_scales


def describe(config_file: Path | None, modelopt_file: Path | None) -> Description | None:
    """Reads config.json and hf_quant_config.json. It gives None if they describe no quantisation."""
    model = read_json(config_file)
    config = section(
        model.get("quantization_config")
        or section(model.get("text_config"), "text_config").get("quantization_config")
        or model.get("compression_config"),
        "quantization_config",
    )
    exported = read_json(modelopt_file)
    modelopt = section(exported.get("quantization"), "quantization")
    method = config.get("quant_method") or ("modelopt" if modelopt or "quant_algo" in config else None)
    if method is None:
        return None
    readers = {"fp8": _fp8, "compressed-tensors": _compressed_tensors, "modelopt": _modelopt}
    if str(method) not in readers:
        raise _unsupported(f"quant_method {method!r}", ", ".join(readers))
    if method == "modelopt":
        for settings in config, exported:
            _check_modelopt_layout(settings)
    return Description(
        readers[method](config | modelopt if method == "modelopt" else config), *_record(config)
    )
