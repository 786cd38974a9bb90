"""What `save_pretrained` writes for a model with quantised layers: a compressed-tensors checkpoint."""

import copy
from collections import Counter
from types import SimpleNamespace
from typing import Any

import torch
from transformers import PreTrainedConfig
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import PrefixChange, WeightConverter
from transformers.quantizers import HfQuantizer

from pytk._models.checkpoint.writer import Writer, is_packed
from pytk._models.hf import _new_saver
from pytk._models.hf.packed import must_stay_float
from pytk._tensor import QuantizedTensor
from pytk._tensor.store import Store
from pytk.nn import Linear, _state
from pytk.nn._accelerate import offloaded_weights


def _configs(config: Any) -> list[Any]:
    inner = [value for value in vars(config).values() if isinstance(value, PreTrainedConfig)]
    return [config, *(found for value in inner for found in _configs(value))]


def forget_quantization(config: Any) -> None:
    for one in _configs(config):
        for name in ("quantization_config", "compression_config", "_is_quantized"):
            vars(one).pop(name, None)


def _own_config(model: Any) -> Any:
    """Models that were built from one configuration share the object, and the others are not quantised."""
    copies: dict[int, Any] = {}
    copy.deepcopy(model.config, copies)
    for module in model.modules():
        shared = {name: value for name, value in vars(module).items() if isinstance(value, PreTrainedConfig)}
        vars(module).update({name: copies.get(id(value), value) for name, value in shared.items()})
    return model.config


def _conversions(model: Any) -> list[Any]:
    """Those that transformers undoes as it saves."""
    if (used := getattr(model, "_weight_conversions", None)) is not None:
        return used
    return [
        entry
        for entry in get_model_conversion_mapping(model, add_legacy=False)
        if not isinstance(entry, PrefixChange)
    ]


def _joins_experts(entry: Any) -> bool:
    patterns = entry.source_patterns if isinstance(entry, WeightConverter) else []
    return all("experts" in pattern for pattern in patterns) and any(p.endswith(".weight") for p in patterns)


def _whole_store(model: Any, name: str, layer: Any) -> Store:
    if layer._is_sharded():
        from pytk.nn._sharded import whole_store

        if getattr(model.config, "distributed_config", None) is None:
            raise ValueError(
                f"{name} is sharded. Gather the state with get_model_state_dict and full_state_dict=True, "
                "load it into an unsharded model, and save that"
            )
        return whole_store(layer)
    if not layer.weight.is_meta:
        return layer.weight._store
    if (source := offloaded_weights(layer)) is None:
        raise ValueError(f"{name}.weight is on the meta device, so it has no values to save")
    weight = source["weight"]
    return (weight if isinstance(weight, QuantizedTensor) else layer._quantized_for_one_call(weight))._store


class Saver(HfQuantizer):
    """A model's `hf_quantizer`, which is the hook that `save_pretrained` asks for the tensors."""

    is_trainable = is_compileable = True

    def __init__(self) -> None:
        super().__init__(SimpleNamespace(quant_method="pytk"))

    def __reduce__(self) -> Any:
        return _new_saver, ()

    def is_serializable(self) -> bool:
        return True

    def get_state_dict_and_metadata(
        self, model: Any
    ) -> tuple[dict[str, torch.Tensor] | None, dict[str, str]]:
        if getattr(model, "_hf_peft_config_loaded", False):
            return None, {}  # transformers saves only the adapters
        modules = dict(model.named_modules(remove_duplicate=False))
        names, state, writer = Counter(modules.values()), model.state_dict(), Writer()
        converters = [
            entry.reverse_transform() for entry in _conversions(model) if isinstance(entry, WeightConverter)
        ]
        packed = [name for name, m in modules.items() if isinstance(m, Linear) and is_packed(m.scheme)]
        unpacked = must_stay_float(model, packed)
        written: dict[Any, dict[str, torch.Tensor]] = {}
        for name, layer in modules.items():
            if isinstance(layer, Linear) and "weight" in layer._parameters:
                for key in (*_state.KEYS.values(), _state.HEADER):
                    state.pop(f"{name}.{key}", None)
                # transformers can neither reshape codes nor tie them.
                is_reshaped = any(entry.rename_source_key(f"{name}.weight")[1] for entry in converters)
                if layer not in written:
                    store = _whole_store(model, name, layer)
                    as_floats = is_reshaped or names[layer] > 1 or name in unpacked
                    written[layer] = writer.add(name, store, layer.weight.dtype, as_floats)
                    state |= {f"{name}.{key}": tensor for key, tensor in written[layer].items()}
                else:
                    state[f"{name}.weight"] = written[layer]["weight"]
        forget_quantization(config := _own_config(model))
        if written:
            linear = [name for name, module in modules.items() if isinstance(module, torch.nn.Linear)]
            config.quantization_config = writer.config(linear)
            # Reading such a checkpoint, transformers takes experts that are stored one by one to be quantised
            # too, and would not find ours, which are floats. Stored whole, they load as they are.
            # Keys keep the model's own names too: under another, transformers leaves a scale in fp32, and the
            # layer then no longer fits a 16-bit model.
            model._weight_conversions = [
                entry
                for entry in _conversions(model)
                if isinstance(entry, WeightConverter) and not _joins_experts(entry)
            ]
        return state, {}
