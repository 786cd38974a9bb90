"""What `save_pretrained` writes for a model with quantised layers: a standard checkpoint."""

import copy
from collections import Counter, defaultdict
from types import SimpleNamespace
from typing import Any

import torch
from transformers import PreTrainedConfig
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import PrefixChange, WeightConverter
from transformers.quantizers import HfQuantizer

from pytk._models.checkpoint.layouts.base import Entries
from pytk._models.checkpoint.methods.base import SavedStack, Writer
from pytk._models.checkpoint.writer import writer_for
from pytk._models.hf import _new_saver
from pytk._models.hf.packed import must_stay_float
from pytk._models.hf.stacks import layer_names
from pytk._tensor import QuantizedTensor
from pytk._tensor.store import Store
from pytk.nn import Linear, _state
from pytk.nn._accelerate import offloaded_weights
from pytk.nn._experts import is_experts
from pytk.nn._quantized_experts import QuantizedExperts

_SHARDED = (
    "{} is sharded. Gather the state with get_model_state_dict and full_state_dict=True, "
    "load it into an unsharded model, and save that"
)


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
            raise ValueError(_SHARDED.format(name))
        return whole_store(layer)
    return _loaded_store(f"{name}.weight", layer, "weight")


def _loaded_store(key: str, module: Any, leaf: str) -> Store:
    if not (own := getattr(module, leaf)).is_meta:
        return own._store
    if (source := offloaded_weights(module)) is None:
        raise ValueError(f"{key} is on the meta device, so it has no values to save")
    if isinstance(weight := source[leaf], QuantizedTensor):
        return weight._store
    return Store.of_values(own._store.format, weight, own._store.transposed, key)


def _stacks(model: Any) -> dict[str, list[SavedStack]]:
    """Those of each module of quantised experts."""
    conversions, found = get_model_conversion_mapping(model, add_legacy=False), defaultdict(list)
    for name, module in model.named_modules():
        if not isinstance(module, QuantizedExperts):
            continue
        if module._share is not None:
            raise ValueError(_SHARDED.format(name))
        for leaf, weight in module._quantized().items():
            key = f"{name}.{leaf}"
            store = _loaded_store(key, module, leaf)
            found[name].append(SavedStack(key, store, weight.dtype, layer_names(key, conversions)))
    return found


def _add_experts(state: Entries, writer: Writer, stacks: list[SavedStack]) -> bool:
    """Replaces one module's entries in `state`, and says whether it is stored as codes."""
    for stack in stacks:
        for entry in (*_state.KEYS.values(), _state.HEADER):
            state.pop(_state.stack_key(stack.name, entry), None)
    entries, has_codes = writer.add_experts(stacks)
    state |= entries
    return has_codes


def _routers(modules: dict[str, Any]) -> list[str]:
    """Other libraries make them linear layers, and must be told that they are floats."""
    owners = {name.rpartition(".")[0] for name, module in modules.items() if is_experts(module)}
    return [
        name
        for name, module in modules.items()
        if name.rpartition(".")[0] in owners
        and "weight" in module._parameters
        and not isinstance(module, torch.nn.Linear)
    ]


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
        names, state, experts = Counter(modules.values()), model.state_dict(), _stacks(model)
        layers = {name: module for name, module in modules.items() if isinstance(module, Linear)}
        formats = [layer._weight_format for layer in layers.values()]
        writer = writer_for(formats, experts.values(), model.config.model_type == "gpt_oss")
        converters = [
            entry.reverse_transform() for entry in _conversions(model) if isinstance(entry, WeightConverter)
        ]
        packed = {name: layer.scheme for name, layer in layers.items() if writer.drops_weight(layer.scheme)}
        unpacked = must_stay_float(model, packed)
        written: dict[Any, dict[str, torch.Tensor]] = {}
        for name, layer in layers.items():
            if "weight" in layer._parameters:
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
        coded = {name for name, stacks in experts.items() if _add_experts(state, writer, stacks)}
        forget_quantization(config := _own_config(model))
        if written or experts:
            linear = [name for name, module in modules.items() if isinstance(module, torch.nn.Linear)]
            floats = [name for name, module in modules.items() if is_experts(module) and name not in coded]
            config.quantization_config = writer.finish(linear + _routers(modules), floats)
            # Reading such a checkpoint, transformers takes experts that are stored one by one to be quantised
            # too, and would not find those that are floats. Stored whole, they load as they are.
            # Keys keep the model's own names too: under another, transformers leaves a scale in fp32, and the
            # layer then no longer fits a 16-bit model.
            model._weight_conversions = [
                entry
                for entry in _conversions(model)
                if isinstance(entry, WeightConverter) and not _joins_experts(entry)
            ]
        return state, {}
