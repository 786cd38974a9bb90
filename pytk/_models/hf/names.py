"""A checkpoint's tensors under the names that a transformers model has for them, by transformers' rules."""

import copy
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from transformers import GenerationConfig
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import (
    WeightConverter,
    WeightRenaming,
    build_glob_alternation,
    dot_natural_key,
    rename_source_key,
)

from pytk._models.checkpoint.config import Description
from pytk._models.checkpoint.experts import Stack
from pytk._models.checkpoint.files import Tensors
from pytk._models.checkpoint.layouts.base import COMPANIONS
from pytk._models.hf.stacks import find_stacks


class Renamer:
    def __init__(self, model: Any, conversions: list[Any] | None = None) -> None:
        conversions = copy.deepcopy(
            get_model_conversion_mapping(model) if conversions is None else conversions
        )
        self.model, self.state = model, model.state_dict(keep_vars=True)
        self.renamings = [entry for entry in conversions if isinstance(entry, WeightRenaming)]
        self.converters = [entry for entry in conversions if isinstance(entry, WeightConverter)]

    def _renamed(self, key: str) -> tuple[str, str | None]:
        """The model's key, and the pattern of the converter that reshapes this tensor on its way there."""
        prefix = self.model.base_model_prefix
        renamed = rename_source_key(key, self.renamings, self.converters, prefix, self.state)
        return (key, None) if renamed[0] not in self.state and key in self.state else renamed

    def layer(self, name: str) -> str:
        """The model's name for a layer of this name in a model of another class, with or without a head."""
        if (
            stack := rename_source_key(name, [], [], self.model.base_model_prefix, self.state)[0]
        ) in self.state:
            return stack
        key, _ = rename_source_key(f"{name}.weight", [], [], self.model.base_model_prefix, self.state)
        return key.removesuffix(".weight")

    def stacks(self, tensors: Tensors, description: Description | None) -> dict[str, Stack]:
        float_layers = {self.layer(name) for name in (description.float_layers if description else ())}
        return find_stacks(self.model, tensors, self._renamed, self.converters, float_layers)

    def rename(self, tensors: Tensors, stacks: dict[str, Stack]) -> dict[str, tuple[str, str]]:
        """Returns the tensors that a converter must reshape, each with its target and its pattern. Those of
        the stacks keep their names."""
        names, reshaped, kept = {}, {}, {key for stack in stacks.values() for key in stack.keys}
        for key in (key for key in tensors if key not in kept):
            owner, _, leaf = key.rpartition(".")
            name, pattern = self._renamed(key)
            if name not in self.state or (pattern and COMPANIONS.fullmatch(leaf)):
                # Scales are in no float model, so they go wherever their weight goes.
                weight, weights_pattern = self._renamed(f"{owner}.weight")
                if weight in self.state and weights_pattern and COMPANIONS.fullmatch(leaf):
                    raise ValueError(
                        f"{owner} is quantised, and transformers joins, splits or reorders it into {weight}, "
                        f"which pytk cannot do with codes"
                    )
                if weight in self.state and weight.endswith(".weight") and not weights_pattern:
                    name, pattern = weight.removesuffix("weight") + leaf, None
            if pattern and name in self.state:
                reshaped[key] = name, pattern
            else:
                names[key] = name
        tensors.rename(names)
        return reshaped

    def reshape(self, tensors: Tensors, reshaped: dict[str, tuple[str, str]]) -> None:
        """Runs the converters, such as the one that stacks a layer's experts, and offers their results."""
        by_pattern = {pattern: entry for entry in self.converters for pattern in entry.source_patterns}
        jobs: dict[str, Any] = {}
        for key in sorted(reshaped, key=dot_natural_key):
            target, pattern = reshaped[key]
            if target not in jobs:
                jobs[target] = copy.deepcopy(by_pattern[pattern])
            jobs[target].add_tensor(target, key, pattern, partial(tensors.take, key))
        for target, job in jobs.items():
            for name, value in job.convert(target, model=self.model, config=self.model.config).items():
                tensors.offer(name, value[0] if isinstance(value, list) else value)


def kept_in_fp32(model: Any) -> Callable[[str], object]:
    """Tells the tensors that transformers loads as fp32 whatever the model's type."""
    plan = model._get_dtype_plan(model.dtype)
    return build_glob_alternation(list(plan))[0].search if plan else lambda name: None


def stored_generation_config(model: Any, folder: Path) -> Any:
    """The checkpoint's, with whatever the user has already changed in the model's."""
    if not (model.can_generate() and (folder / "generation_config.json").is_file()):
        return getattr(model, "generation_config", None)
    stored, default = (
        GenerationConfig.from_pretrained(folder),
        GenerationConfig.from_model_config(model.config),
    )
    if getattr(model.generation_config, "_from_model_config", False):
        own, unchanged = vars(model.generation_config), vars(default)
        vars(stored).update({k: v for k, v in own.items() if k[0] != "_" and v != unchanged.get(k)})
    return stored
