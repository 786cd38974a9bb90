"""`quant_method` "modelopt", which pytk only reads."""

from pytk._models.checkpoint.files import section
from pytk._models.checkpoint.layouts.base import Layout
from pytk._models.checkpoint.layouts.eight_bit import EightBit
from pytk._models.checkpoint.layouts.nvfp4 import Nvfp4
from pytk._models.checkpoint.methods.base import Config, Rule, unsupported

_LAYOUTS: dict[str, Layout] = {
    "FP8": EightBit("fp8"),
    "FP8_PER_CHANNEL_PER_TOKEN": EightBit("fp8"),
    "NVFP4": Nvfp4(),
    "W4A16_NVFP4": Nvfp4(),
}


def check_order(settings: Config) -> None:
    if settings.get("swap_weight_nibbles"):
        raise unsupported("swap_weight_nibbles", "codes with the even k in the low nibble")
    if (layout := settings.get("checkpoint_weight_scale_layout")) not in (None, "linear"):
        raise unsupported(f"checkpoint_weight_scale_layout {layout!r}", "'linear'")


def rules(config: Config) -> list[Rule]:
    layers = [config]
    if config.get("quant_algo") == "MIXED_PRECISION":
        listed = section(config.get("quantized_layers"), "quantized_layers")
        layers = [section(layer, name) for name, layer in listed.items()]
    for settings in config, *layers:
        check_order(settings)
    found = []
    for layer in layers:
        if (layout := _LAYOUTS.get(str(layer.get("quant_algo")))) is None:
            raise unsupported(f"quant_algo {layer.get('quant_algo')!r}", ", ".join(_LAYOUTS))
        if layout.scheme == "nvfp4" and layer.get("group_size") not in (None, 16):
            raise unsupported(f"NVFP4 with group_size {layer['group_size']}", 16)
        found.append(Rule(layout))
    return list(dict.fromkeys(found))
