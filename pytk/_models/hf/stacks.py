"""How transformers names a module's experts in a checkpoint: finding them in one, and naming them for one."""

import copy
import re
from collections import defaultdict
from collections.abc import Callable, Collection
from typing import Any

from transformers.core_model_loading import WeightConverter, WeightRenaming

from pytk._models.checkpoint.experts import STACK_ENDINGS, Stack
from pytk._models.checkpoint.files import Tensors
from pytk._models.checkpoint.layouts.base import COMPANIONS, EXACT
from pytk.nn._experts import is_experts, weight_names


def joins_experts(entry: Any) -> bool:
    """Whether the converter only stacks each expert's matrix, or its two matrices one above the other."""
    if not isinstance(entry, WeightConverter):
        return False
    steps = [(type(step).__name__, getattr(step, "dim", None)) for step in entry.operations]
    wanted = [("MergeModulelist", 0), ("Concatenate", 1)][: len(entry.source_patterns)]
    return steps == wanted and all(
        re.search(r"experts\.\*\.[\w.]+\.weight$", p) for p in entry.source_patterns
    )


def _place_of(
    layer: str, stacks: dict[str, Stack], renamed: Callable[[str], tuple[str, str | None]],
    joiners: dict[str, Any],
) -> tuple[Stack, int, int] | None:  # fmt: skip
    """For one expert's layer: its stack, its place among that expert's matrices there, and their number."""
    target, pattern = renamed(f"{layer}.weight")
    if target in stacks and pattern in joiners:
        patterns = joiners[pattern].source_patterns
        return stacks[target], patterns.index(pattern), len(patterns)
    if not (found := re.fullmatch(r"(.*?\bexperts)\.(.+)", layer)):
        return None
    if (down := stacks.get(renamed(f"{found[1]}.down_proj")[0])) is None:
        return None
    # Quantisers make layers of any architecture's experts, even where its float checkpoints have none.
    module, name = down.module, re.sub(r"^\d+\.", "*.", found[2])
    first = ["*.gate_proj", "*.up_proj"] if module.has_gate else ["*.up_proj"]
    is_plain = module.is_concatenated and not (module.has_bias or module.is_transposed)
    for leaf, names in zip(weight_names(module), (first, ["*.down_proj"]), strict=True):
        if is_plain and name in names:
            return stacks[f"{down.module_name}.{leaf}"], names.index(name), len(names)
    raise ValueError(
        f"{layer} is quantised, and pytk does not know which part of {type(module).__name__}'s weights it is"
    )


def find_stacks(
    model: Any, tensors: Tensors, renamed: Callable[[str], tuple[str, str | None]], converters: list[Any],
    float_layers: Collection[str],
) -> dict[str, Stack]:  # fmt: skip
    """The quantised ones, by their parameters' names."""
    stacks = {
        f"{name}.{leaf}": Stack(name, module, leaf, module._parameters[leaf])
        for name, module in model.named_modules()
        if is_experts(module)
        for leaf in weight_names(module)
        if leaf in module._parameters
    }
    joiners = {
        pattern: entry for entry in filter(joins_experts, converters) for pattern in entry.source_patterns
    }
    leaves = defaultdict(list)
    for owner, _, leaf in (key.rpartition(".") for key in tensors if stacks):
        leaves[owner].append(leaf)
    for owner, own in leaves.items():
        if any(map(COMPANIONS.fullmatch, own)) and (place := _place_of(owner, stacks, renamed, joiners)):
            stack, piece, pieces = place
            stack.pieces = pieces
            stack.layers.setdefault(int(re.findall(r"experts\.(\d+)\.", owner)[-1]), {})[piece] = owner
            stack.keys += [f"{owner}.{leaf}" for leaf in own]
        for leaf in "gate_up_proj", "up_proj", "down_proj":
            has_codes = any(leaf + end in own for end in STACK_ENDINGS)
            if not (has_codes or leaf in own):
                continue
            target = renamed(key := f"{owner}.{leaf}")[0]
            if target in stacks and (has_codes or target in float_layers):
                beside = re.compile(rf"({EXACT})?{leaf}(?!_bias$)(_\w+)?")
                stacks[target].key = key
                stacks[target].keys += [f"{owner}.{name}" for name in own if beside.fullmatch(name)]
    for stack in stacks.values():
        stack.check_layers()
    return {name: stack for name, stack in stacks.items() if stack.keys}


class Diversion(WeightRenaming):
    """Renames whole keys by a table. Patterns would each be tried on every one of 100,000 keys."""

    __slots__ = ("table",)

    def __init__(self, table: dict[str, str]) -> None:
        super().__init__("no key has this name", "nor this")
        self.table = table

    def rename_source_key(self, source_key: str) -> tuple[str, str | None]:
        return self.table.get(source_key, source_key), None


def layer_names(name: str, conversions: list[Any]) -> list[str] | None:
    """For the parameter `name`, the names of an expert's layers, with * for its number. None if the
    architecture stores it whole."""
    for entry in filter(joins_experts, conversions):
        reverse = copy.deepcopy(entry).reverse_transform()
        first, matched = reverse.rename_source_key(name)
        if matched:
            ends = [pattern.rpartition("*")[2] for pattern in entry.source_patterns]
            return [(first.removesuffix(ends[0]) + end).removesuffix(".weight") for end in ends]
    return None
