"""Which layouts a checkpoint's configuration allows, and which of them a layer has."""

import re
from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

from pytk._formats import FORMATS, VARIANTS, Format
from pytk._models.checkpoint.files import read_json, section
from pytk._models.checkpoint.layouts.base import Layout, Matrix
from pytk._models.checkpoint.methods import compressed_tensors, deepseek, gpt_oss, gptq, modelopt
from pytk._models.checkpoint.methods.base import RECORD_VERSION, Config, Rule, unsupported

# It gives the path of one of the checkpoint's files, or None if there is none of that name.
Finder = Callable[[str], Path | None]

_METHODS = {
    "fp8": deepseek.rules,
    "compressed-tensors": compressed_tensors.rules,
    "modelopt": modelopt.rules,
    "gptq": gptq.gptq_rules,
    "awq": gptq.awq_rules,
    "auto-round": gptq.auto_round_rules,
    "mxfp4": gpt_oss.rules,
}
# The files in which these libraries have their settings, beside config.json or in its place.
_OWN_FILES = {"gptq": "quantize_config.json", "awq": "quant_config.json"}


@dataclass(frozen=True)
class Description:
    rules: list[Rule]
    # From pytk's own checkpoints: the formats of layers that are stored as floats, and exact global scales.
    float_layers: dict[str, Format] = field(default_factory=dict)
    global_scales: dict[str, float] = field(default_factory=dict)
    # The name that AutoGPTQ may have given the file of tensors.
    weights_file: str | None = None

    @cached_property
    def layouts(self) -> list[Layout]:
        return list(dict.fromkeys(rule.layout for rule in self.rules))

    def layout_of(self, matrix: Matrix, names: Collection[str]) -> Layout:
        """The tensors decide where they can. `names` are the layer's, in the checkpoint and in the model."""
        leaf, k = matrix.codes_leaf, matrix.shape[1]
        key, dtype = matrix.key(leaf), matrix.like(leaf).dtype
        if not self.layouts:
            raise ValueError(f"{key} is quantised, but config.json has no quantization_config that says how")
        if not (possible := [layout for layout in self.layouts if layout.takes(leaf, dtype)]):
            schemes = ", ".join(sorted({layout.scheme for layout in self.layouts}))
            raise ValueError(f"{key} is {dtype}, but the configuration describes {schemes}")
        fitting = possible if len(possible) == 1 else [layout for layout in possible if layout.fits(matrix)]
        if len({layout.for_columns(k) for layout in fitting}) == 1:
            return fitting[0]
        if targeted := self._targeted(fitting or possible, names):
            return targeted
        if fitting:
            raise ValueError(
                f"{key} fits more than one of the configuration's schemes and group sizes, and the "
                "configuration does not say which it has"
            )
        return possible[0]  # whose reader then says what is wrong

    def _targeted(self, layouts: list[Layout], names: Collection[str]) -> Layout | None:
        """As in compressed-tensors, a name counts before a pattern, and a pattern before a class."""
        by_target = {t: rule.layout for rule in self.rules if rule.layout in layouts for t in rule.targets}
        patterns = sorted(target for target in by_target if target.startswith("re:"))
        try:
            matching = [p for p in patterns if any(re.match(p.removeprefix("re:"), name) for name in names)]
        except re.error as error:
            raise ValueError(f"the target {error.pattern!r} is no regular expression: {error}") from None
        return next((by_target[t] for t in (*names, *matching, "Linear") if t in by_target), None)


def _record(config: Config) -> tuple[dict[str, Format], dict[str, float]]:
    record = section(config.get("pytk"), "the pytk record")
    version = record.get("version")
    if record and not isinstance(version, int):
        raise ValueError(f"the version in the checkpoint's pytk record must be an integer; got {version!r}")
    if record and version != RECORD_VERSION:
        raise ValueError(
            f"the checkpoint's pytk record has version {version}, and this pytk reads "
            f"version {RECORD_VERSION}; upgrade pytk"
        )
    float_layers, global_scales = (section(record.get(key), key) for key in ("float_layers", "global_scales"))
    if not all(isinstance(value, float) for value in global_scales.values()):
        raise ValueError("global_scales in the checkpoint's pytk record must all be numbers")
    for name, key in float_layers.items():
        if str(key) not in VARIANTS:
            raise ValueError(f"{name}'s scheme must be one of {', '.join(FORMATS)}; got {key!r}")
    return {name: VARIANTS[key] for name, key in float_layers.items()}, global_scales


def _check_same_packing(own: Config, config: Config, file: str) -> None:
    """The two versions of GPTQ have tensors of the same shapes, so nothing later would notice."""
    for key in "checkpoint_format", "format":
        if own.get(key) and config.get(key) and str(own[key]).lower() != str(config[key]).lower():
            raise ValueError(
                f"{key} is {config[key]!r} in config.json and {own[key]!r} in {file}; correct the wrong one"
            )


def _with_own_file(config: Config, find: Finder) -> Config:
    """config.json counts first, but older writers left settings out of it, or all of them."""
    for method, file in _OWN_FILES.items():
        if config.get("quant_method") in (None, method) and "pytk" not in config:
            own = read_json(find(file))
            # Other tools have files of the same names, which say nothing of bits.
            if own.keys().isdisjoint(("bits", "w_bit")):
                continue
            if (named := own.get("quant_method") or method) == config.get("quant_method", named):
                _check_same_packing(own, config, file)
                return own | {"quant_method": named} | config
    return config


def _weights_file(config: Config) -> str | None:
    if config.get("quant_method") != "gptq":
        return None
    usual = f"gptq_model-{config.get('bits')}bit-{config.get('group_size')}g"
    return f"{Path(str(config.get('model_file_base_name') or usual)).name}.safetensors"


def describe(find: Finder) -> Description | None:
    """Reads config.json and the quantisers' own files. It gives None if they describe no quantisation."""
    model = read_json(find("config.json"))
    config = section(
        model.get("quantization_config")
        or section(model.get("text_config"), "text_config").get("quantization_config")
        or model.get("compression_config"),
        "quantization_config",
    )
    exported = read_json(find("hf_quant_config.json"))
    settings = section(exported.get("quantization"), "quantization")
    method = config.get("quant_method") or ("modelopt" if settings or "quant_algo" in config else None)
    if method == "modelopt":
        for part in config, exported:
            modelopt.check_order(part)
        config = config | settings
    else:
        config = _with_own_file(config, find)
        method = config.get("quant_method")
    if method is None:
        return None
    # auto-round's early releases put "intel/" first.
    if (rules := _METHODS.get(str(method).lower().removeprefix("intel/"))) is None:
        raise unsupported(f"quant_method {method!r}", ", ".join(_METHODS))
    record = _record(config)
    return Description(rules(config), *record, _weights_file(config))
