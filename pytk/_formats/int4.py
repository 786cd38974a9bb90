"""INT4 weights: `(code - zero point) * scale`, with a scale and a zero point for each group of a row."""

from numbers import Integral

import torch

from pytk._formats.base import Parts, check_scale, padded_rows
from pytk._formats.pieces import InPieces
from pytk._ops.checks import WIDE_TYPES
from pytk._ops.four_bit import two_to_a_byte
from pytk._ops.pieces import Int4Layout

GROUPS, DEFAULT_GROUP, WHOLE_ROW = (32, 64, 128), 128, -1
_MIDDLE = 8
# Times any code, a scale of five significant bits is exact in bf16 and in fp16.
_FIVE_BITS = -1 << 19
_SMALLEST_HALF, _SMALLEST_FLOAT = 2.0**-24, 2.0**-126
# In e4m3 the codes read as 2**-9 of themselves, and the kernels make that up in the fp32 scale.
_FP8_SCALE_LIMIT = 2.0**119


def group_count(k: int, group: int) -> int:
    return min(k, 1) if group == WHOLE_ROW else -(-k // group)


class Int4(InPieces):
    """A whole row's scale is stored as that of each 128 of it."""

    layout: Int4Layout
    code_types, optional = (torch.uint8,), ("zero_point", "g_idx")

    def __init__(self, group: int, fp8: bool) -> None:
        super().__init__("int4", Int4Layout(DEFAULT_GROUP if group == WHOLE_ROW else group, fp8), fp8)
        self.group, self.scale_block = group, (1, max(group, 0))
        self.key = self.key_for(group, None)

    @property
    def cuts(self) -> tuple[int, int]:
        return 1, max(self.group, 2)

    def key_for(self, group_size: object, k: int | None) -> str:
        if group_size is None:
            return self.scheme
        if not isinstance(group_size, Integral) or isinstance(group_size, bool):
            raise TypeError(f"group_size must be an int or None; got {group_size!r}")
        if (group := int(group_size)) not in (*GROUPS, WHOLE_ROW):
            if k is None or group < max(k, 1):
                raise ValueError(
                    f"group_size must be 32, 64 or 128 for {self.scheme}, or else -1 or at least "
                    f"K{f' = {k}' * (k is not None)} for a whole row; got {group}"
                )
            group = WHOLE_ROW
        return self.scheme if group == DEFAULT_GROUP else f"{self.scheme}, group_size={group}"

    def group_size_in(self, plain: Parts, k: int) -> int | None:
        if not isinstance(plain.scale, torch.Tensor) or plain.scale.dim() != plain.data.dim():
            return None
        count = plain.scale.shape[-1]
        fitting = [group for group in (DEFAULT_GROUP, WHOLE_ROW, *GROUPS) if group_count(k, group) == count]
        if not fitting or fitting[0] in (DEFAULT_GROUP, WHOLE_ROW):
            return fitting[0] if fitting else None
        if k % count == 0 and k // count != fitting[0]:
            raise ValueError(
                f"scale has {count} groups for K = {k}, which could be of {fitting[0]} columns or of "
                f"{k // count}; pass group_size"
            )
        return fitting[0]

    def group_size(self, k: int) -> int | None:
        # Where K is itself a size of group, it would name another format.
        return max(k, 1) if self.group == WHOLE_ROW and k not in GROUPS else self.group

    def check_plain(self, plain: Parts) -> tuple[int, ...]:
        data, k = plain.data, 2 * plain.data.shape[-1]
        shapes = [(*data.shape[:-1], group_count(k, self.group))]
        check_scale("scale", plain.scale, data, WIDE_TYPES, shapes)
        if self.activations and not data.is_meta and (plain.scale.float().abs() >= _FP8_SCALE_LIMIT).any():
            raise ValueError(
                f"scale holds {float(plain.scale.abs().max()):.3g}, and with FP8 activations each must be "
                "under 2**119; 'int4' takes any"
            )
        if (zero_point := plain.zero_point) is not None:
            check_scale("zero_point", zero_point, data, (torch.uint8,), shapes)
            if not zero_point.is_meta and (zero_point > 15).any():
                raise ValueError(f"zero_point holds {int(zero_point.max())}; each must be from 0 to 15")
        return (*data.shape[:-1], k)

    def _packed(self, plain: Parts, k: int) -> Parts:
        assert plain.g_idx is None
        scale = plain.scale.float().expand(-1, group_count(k, self.layout.group))
        zero_point = plain.data.new_full((), _MIDDLE) if plain.zero_point is None else plain.zero_point
        return Parts(*self.layout.pack(plain.data, scale, zero_point.expand(scale.shape)))

    def _unpacked(self, parts: Parts, n: int, k: int) -> Parts:
        data, scale, zero_point = self.layout.unpack(parts.data, parts.scale, n, k)
        count = group_count(k, self.group)
        return Parts(data, scale[..., :count], zero_point=zero_point[..., :count])

    def _rounded(self, rows: torch.Tensor) -> Parts:
        k = rows.shape[1]
        width = k + k % 2 if self.group == WHOLE_ROW else self.group
        groups = padded_rows(rows.float(), width).unflatten(1, (-1, width))
        scale = _scales(groups, rows.dtype)
        # Next to the type's largest number, the lowest code would stand for an infinity.
        lowest = torch.where(scale > torch.finfo(rows.dtype).max / _MIDDLE, 1.0 - _MIDDLE, -_MIDDLE)
        codes = (groups / scale).round_().clamp_(max=_MIDDLE - 1).clamp_(min=lowest).add_(_MIDDLE)
        return Parts(two_to_a_byte(codes.to(torch.uint8).flatten(1)[:, : k + k % 2]), scale[..., 0])


def _scales(groups: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """Each group's extreme takes the code -8 or 7, so quantising the result again finds the same scale.

    Rounding the scale down moves that extreme by under half a step, so nothing is clipped. Scales are
    positive, since other libraries' kernels may assume so.
    """
    low, high = groups.aminmax(dim=-1, keepdim=True)
    # A tensor, since on a GPU torch divides by a number through its reciprocal.
    wanted = torch.maximum(low / -_MIDDLE, high / torch.full_like(high, _MIDDLE - 1))
    scale = (wanted.view(torch.int32) & _FIVE_BITS).view(torch.float32)
    if dtype == torch.float16:
        scale = (scale / _SMALLEST_HALF).ceil() * _SMALLEST_HALF
    return torch.where(wanted > 0, scale.clamp(min=_SMALLEST_FLOAT), _SMALLEST_HALF)
