"""The registry of weight formats. Each format is one class, which knows its tensors and how to use them."""

import torch

from pytk._formats.base import Format, Parts
from pytk._formats.eight_bit import BlockScaled, RowScaled
from pytk._formats.nvfp4 import Nvfp4

__all__ = ["FORMATS", "Format", "Parts", "format_named"]

# By scheme. State dicts store a scheme's place in this table, so new ones go last.
FORMATS: dict[str, Format] = {
    format.scheme: format
    for format in (
        RowScaled("fp8", torch.float8_e4m3fn),
        BlockScaled("fp8-block", torch.float8_e4m3fn),
        RowScaled("int8", torch.int8),
        Nvfp4(),
    )
}


def format_named(scheme: object) -> Format:
    if not isinstance(scheme, str) or scheme not in FORMATS:
        raise ValueError(f"scheme must be one of {', '.join(FORMATS)}; got {scheme!r}")
    return FORMATS[scheme]
