"""pytk.from_pretrained: finds the model's class, and calls transformers' loader with pytk's quantiser."""

import copy
from collections.abc import Iterable
from contextlib import ExitStack
from functools import cache, partial
from pathlib import Path
from typing import Any

import transformers
from transformers.utils import cached_file

from pytk._formats import format_named
from pytk._models.checkpoint.config import describe
from pytk._models.checkpoint.files import read_json
from pytk._models.hf.quantizer import Job, LoadingConfig
from pytk._models.hf.saving import forget_quantization

_HUB_OPTIONS = (
    "cache_dir",
    "force_download",
    "local_files_only",
    "proxies",
    "revision",
    "subfolder",
    "token",
)


def _file(name: str, file: str, hub: dict[str, Any]) -> Path | None:
    found = cached_file(name, file, _raise_exceptions_for_missing_entries=False, **hub)
    return Path(found) if found else None


def _class_for(config: Any) -> Any:
    remote = [name for name in getattr(config, "auto_map", None) or () if name.startswith("AutoModel")]
    # The longest of the remote classes is the one with a head.
    names = [
        *(config.architectures or ()),
        *sorted(remote, key=lambda name: ("CausalLM" not in name, -len(name))),
    ]
    found: Any
    for found in (getattr(transformers, str(name), None) for name in names):
        is_model = isinstance(found, type) and issubclass(found, transformers.PreTrainedModel)
        if (is_model and isinstance(config, found.config_class)) or getattr(found, "__name__", "") in remote:
            return found
    has_head = type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING
    return transformers.AutoModelForCausalLM if has_head else transformers.AutoModel


def _config(name: str, model_class: Any, hub: dict[str, Any], options: dict[str, Any]) -> Any:
    """Takes the options that are settings of the configuration out of `options`."""
    given = options.pop("config", None)
    if isinstance(given, transformers.PreTrainedConfig):
        return copy.deepcopy(given)
    reader = getattr(model_class, "config_class", None) or transformers.AutoConfig
    kept: dict[str, Any] = {key: options.pop(key) for key in ("dtype", "torch_dtype") if key in options}
    kept |= {key: options[key] for key in ("trust_remote_code", "code_revision") if key in options}
    config, rest = reader.from_pretrained(given or name, return_unused_kwargs=True, **hub, **options)
    options.clear()
    options |= rest | kept
    return config


def load(
    name: str,
    scheme: str | None,
    group_size: int | None,
    model_class: Any,
    skip: str | Iterable[str],
    options: dict[str, Any],
) -> Any:
    if scheme is not None:
        # The layers' widths are not known yet, and any group may be a whole row of one.
        format_named(scheme, group_size, 1)
    if "quantization_config" in options:
        raise TypeError("pytk.from_pretrained takes no quantization_config; pass a scheme")
    if name.startswith(("/", ".")) and not Path(name).is_dir():
        raise FileNotFoundError(f"{name} is not a folder")
    hub = {key: options.pop(key) for key in _HUB_OPTIONS if key in options}
    find = cache(partial(_file, name, hub=hub))
    if find("config.json") is None and (adapter := find("adapter_config.json")):
        base = str(read_json(adapter).get("base_model_name_or_path"))
        hub = {key: value for key, value in hub.items() if key not in ("revision", "subfolder")}
        model = load(base, scheme, group_size, model_class, skip, options | hub)
        model.load_adapter(name, adapter_kwargs=hub)
        return model
    description = describe(find)
    config = _config(name, model_class, hub, options)
    # transformers would otherwise hand the checkpoint to its own quantiser for that method.
    forget_quantization(config)
    named = description and description.weights_file
    if named and not any(map(find, ("model.safetensors.index.json", "model.safetensors"))) and find(named):
        config.transformers_weights = named
    with ExitStack() as files:
        job = Job(
            name, scheme, group_size, [skip] if isinstance(skip, str) else list(skip), description, files
        )
        return (model_class or _class_for(config)).from_pretrained(
            name, config=config, quantization_config=LoadingConfig(job), **hub, **options
        )
