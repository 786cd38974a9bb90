"""The registry of weight formats. Each format is one class, which knows its tensors and how to use them."""

from numbers import Integral

import torch

from pytk._formats.base import Format, Parts, check_data
from pytk._formats.eight_bit import BlockScaled, RowScaled
from pytk._formats.int4 import DEFAULT_GROUP, GROUPS, WHOLE_ROW, Int4
from pytk._formats.mxfp4 import Mxfp4
from pytk._formats.nvfp4 import Nvfp4
from pytk._formats.reordered import Reordered, reordered_key, reorders

__all__ = ["FORMATS", "VARIANTS", "Format", "Parts", "format_named", "format_of_parts"]


def _other_int4(fp8: bool) -> list[Format]:
    return [
        *(Int4(group, fp8) for group in (32, 64, WHOLE_ROW)),
        *(Reordered(group, fp8) for group in GROUPS),
    ]


# Every format by its key. State dicts store a format's place in this table, so new ones go last.
VARIANTS: dict[str, Format] = {
    format.key: format
    for format in (
        RowScaled("fp8", torch.float8_e4m3fn),
        BlockScaled("fp8-block", torch.float8_e4m3fn),
        RowScaled("int8", torch.int8),
        Nvfp4(),
        Int4(DEFAULT_GROUP, fp8=False),
        Mxfp4(fp8=False),
        Int4(DEFAULT_GROUP, fp8=True),
        Mxfp4(fp8=True),
        *_other_int4(fp8=False),
        *_other_int4(fp8=True),
    )
}
# What each scheme's name means by itself.
FORMATS: dict[str, Format] = {key: format for key, format in VARIANTS.items() if key == format.scheme}


def format_named(scheme: object, group_size: object = None, k: int | None = None) -> Format:
    """`k` lets a group as long as a row stand for the whole row."""
    if not isinstance(scheme, str) or scheme not in FORMATS:
        raise ValueError(f"scheme must be one of {', '.join(FORMATS)}; got {scheme!r}")
    return VARIANTS[FORMATS[scheme].key_for(group_size, k)]


def format_of_parts(
    scheme: object, plain: Parts, group_size: object, in_features: object
) -> tuple[Format, Parts, tuple[int, ...]]:
    """Checks tensors from outside. Returns their format, those that it needs, and the weight's shape."""
    default = format_named(scheme)
    if others := plain.present().keys() - {"data", "scale", *default.optional}:
        raise TypeError(f"{min(others)} must be None, since {scheme} has none")
    check_data(plain.data, default.code_types)
    k = _row_length(default, plain.data, in_features)
    format = format_named(scheme, default.group_size_in(plain, k) if group_size is None else group_size, k)
    shape = (*format.check_plain(plain)[:-1], k)
    if (
        plain.g_idx is not None
        and isinstance(format, Int4)
        and reorders(plain.g_idx, plain.data, k, format.group)
    ):
        return VARIANTS[reordered_key(format.key)], plain, shape
    return format, plain._replace(g_idx=None), shape


def _row_length(format: Format, data: torch.Tensor, in_features: object) -> int:
    k = data.shape[-1] * format.codes_in_a_byte
    if in_features is None:
        return k
    if not isinstance(in_features, Integral) or isinstance(in_features, bool):
        raise TypeError(f"in_features must be an int or None; got {in_features!r}")
    if not max(k - format.padded_to, -1) < int(in_features) <= k:
        raise ValueError(f"in_features is {in_features}, but data has {k} values in a row")
    return int(in_features)
