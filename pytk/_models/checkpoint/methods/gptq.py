"""`quant_method` "gptq" and "awq", and "auto-round", which names one of their packings."""

import re
from abc import abstractmethod
from collections.abc import Callable
from typing import Any

import torch

from pytk._formats import Format, Parts
from pytk._formats.int4 import WHOLE_ROW
from pytk._models.checkpoint.files import section
from pytk._models.checkpoint.layouts.awq import Awq
from pytk._models.checkpoint.layouts.base import Entries, Layout
from pytk._models.checkpoint.layouts.gptq import Gptq
from pytk._models.checkpoint.layouts.int4 import Int4Layout, check_group_size, nibbles_of
from pytk._models.checkpoint.methods.base import (
    Config,
    Rule,
    SavedStack,
    Writer,
    one_by_one,
    own_scheme,
    unsupported,
)
from pytk._tensor.store import Store

_VERSIONS = {"gptq": 1, "gptq_v2": 2}
# The version of GPTQ in each of auto-round's packings, or None for AWQ.
_PACKINGS = {
    **dict.fromkeys(["auto_round:auto_gptq", "auto_round:gptq"], 1),
    **dict.fromkeys(["auto_round", "auto_round:gptqmodel"], 2),
    **dict.fromkeys(["auto_round:auto_awq", "auto_round:awq"]),
}
# With any of these, a layer is more than a product with its weight.
_TRANSFORMS = ("rotation", "rotation_config", "spinquant_config", "hadamard_config", "transform_config")


def _group_size(settings: Config, where: str) -> int:
    if (bits := settings.get("bits", settings.get("w_bit"))) != 4:
        raise unsupported(f"{bits!r} bits{where}", "4 bits")
    if not str(kind := settings.get("data_type", "int")).startswith("int"):
        raise unsupported(f"data_type {kind!r}{where}", "'int'")
    return check_group_size(settings.get("group_size", settings.get("q_group_size")), where)


def _rules(config: Config, layout: Callable[[str, int, bool], Layout]) -> list[Rule]:
    """One for each group size, which some layers may have their own of. Their scales' shapes tell which."""
    for key in filter(config.get, _TRANSFORMS):
        raise unsupported(f"a {key}", "weights with no rotation")
    sizes, is_symmetric = [_group_size(config, "")], config.get("sym") is True
    for key in "dynamic", "extra_config":
        for name, own in section(config.get(key) or None, key).items():
            if name.startswith("-:") or own is False:
                continue
            own = {field: value for field, value in section(own, name).items() if value is not None}
            if own.get("bits") not in (16, 32):
                sizes.append(_group_size(config | own, f" in {name}"))
                is_symmetric &= own.get("sym", True) is True
    scheme = own_scheme(config, "int4")
    return [Rule(layout(scheme, size, is_symmetric)) for size in dict.fromkeys(sizes)]


def _gptq(config: Config, version: int) -> list[Rule]:
    options: dict[str, Any] = {
        "is_reordered": config.get("desc_act") is True and not config.get("static_groups"),
        "may_borrow": "gptqmodel" in str(config.get("meta")),
    }
    return _rules(
        config, lambda scheme, size, sym: Gptq(scheme, size, version=version, is_symmetric=sym, **options)
    )


def _awq(config: Config) -> list[Rule]:
    return _rules(config, lambda scheme, size, sym: Awq(scheme, size))


def _packing(config: Config, keys: tuple[str, ...], usual: str) -> str:
    """Libraries and their releases give it under different keys."""
    named = {key: str(config[key]).lower() for key in keys if config.get(key)}
    if len(set(named.values())) > 1:
        raise ValueError(f"the checkpoint's configuration names more than one packing: {named}")
    return next(iter(named.values()), usual)


def gptq_rules(config: Config) -> list[Rule]:
    packing = _packing(config, ("checkpoint_format", "format"), "gptq")
    packing = "marlin" if config.get("is_marlin_format") else packing
    if packing not in _VERSIONS:
        raise unsupported(f"GPTQ in the packing {packing!r}", " and ".join(_VERSIONS))
    if config.get("pack_dtype") not in (None, "int32", "torch.int32"):
        raise unsupported(f"pack_dtype {config['pack_dtype']!r}", "int32")
    return _gptq(config, _VERSIONS[packing])


def awq_rules(config: Config) -> list[Rule]:
    packing = _packing(config, ("version", "format", "checkpoint_format"), "gemm")
    packing = "llm-awq" if config.get("backend") == "llm-awq" else packing
    if packing != "gemm":
        raise unsupported(f"AWQ in the packing {packing!r}", "gemm")
    return _awq(config)


def auto_round_rules(config: Config) -> list[Rule]:
    # Its early releases have the packing under "backend".
    packing = config.get("packing_format") or config.get("backend")
    if str(packing) not in _PACKINGS:
        raise unsupported(f"auto-round's packing_format {packing!r}", ", ".join(_PACKINGS))
    version = _PACKINGS[str(packing)]
    return _awq(config) if version is None else _gptq(config, version)


class _OneSizeWriter(Writer):
    """For the weights that have the scheme and the group size of `format`."""

    def __init__(self, format: Format) -> None:
        super().__init__()
        self.layout = self._layout(format.scheme, format.scale_block[1] or WHOLE_ROW)

    @abstractmethod
    def _layout(self, scheme: str, group_size: int) -> Int4Layout: ...

    def _holds(self, store: Store, rows: int) -> bool:
        return self.layout.holds(store.format, store.shape[-1]) and rows % 8 == store.shape[-1] % 8 == 0

    def layout_for(self, store: Store) -> Layout | None:
        return self.layout if self._holds(store, store.shape[0]) else None

    def layout_for_experts(self, stacks: list[SavedStack]) -> Layout | None:
        holds = one_by_one(stacks) and all(self._holds(stack.store, stack.rows) for stack in stacks)
        return self.layout if holds else None

    def _settings(self) -> Config:
        return {"bits": 4, "group_size": self.layout.group_size, "pytk": {"scheme": self.layout.scheme}}


class GptqWriter(_OneSizeWriter):
    """The only format whose readers take reordered columns."""

    def __init__(self, format: Format) -> None:
        super().__init__(format)
        self.zero_words: list[torch.Tensor] = []
        # Many readers refuse desc_act, so the configuration has it only where a layer does.
        self.is_reordered = False

    def _layout(self, scheme: str, group_size: int) -> Int4Layout:
        return Gptq(scheme, group_size)

    def _write(self, name: str, layout: Layout, plain: Parts, store: Store, dtype: torch.dtype) -> Entries:
        entries = super()._write(name, layout, plain, store, dtype)
        self.zero_words.append(entries["qzeros"])
        self.is_reordered |= plain.g_idx is not None
        return entries

    def finish(self, layers: list[str], float_experts: list[str]) -> Config:
        """More libraries read version 1, so the zero points change to it unless one is 0, which it lacks."""
        found = {
            z for words in self.zero_words for z in nibbles_of(words, 8 * words.shape[1]).unique().tolist()
        }
        if 0 not in found:
            for words in self.zero_words:
                words.view(torch.uint8).sub_(0x11)
        packing = {"sym": found == {8}, "checkpoint_format": "gptq_v2" if 0 in found else "gptq"}
        return super().finish(layers, float_experts) | packing

    def _config(self, floats: list[str], float_experts: list[str]) -> Config:
        names = self.layers[self.layout]
        in_blocks = {found[1] for name in names if (found := re.search(r"\.\d+\.(.+)", name))}
        return (
            self._settings()
            | {
                "quant_method": "gptq",
                "desc_act": self.is_reordered,
                "lm_head": "lm_head" in names,
                "dynamic": {f"-:^{re.escape(name)}$": {} for name in floats}
                | {f"-:^{re.escape(name)}\\.": {} for name in float_experts},
            }
            | ({} if self.experts else {"modules_in_block_to_quantize": [sorted(in_blocks)]})
        )


class AwqWriter(_OneSizeWriter):
    """For experts that have zero points, which transformers drops from compressed-tensors."""

    def _layout(self, scheme: str, group_size: int) -> Int4Layout:
        return Awq(scheme, group_size)

    def _holds(self, store: Store, rows: int) -> bool:
        """With no g_idx, its groups are whole and in order."""
        is_whole = store.shape[-1] % abs(self.layout.group_size) == 0
        return is_whole and store.parts.order is None and super()._holds(store, rows)

    def _config(self, floats: list[str], float_experts: list[str]) -> Config:
        return self._settings() | {
            "quant_method": "awq",
            "version": "gemm",
            "zero_point": True,
            "modules_to_not_convert": floats + float_experts,
        }
