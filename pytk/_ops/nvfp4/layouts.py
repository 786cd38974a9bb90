"""The linear and blocked layouts of scales, and the checks on a pair of codes and scales."""

import math
from collections.abc import Sequence

import torch
from einops import rearrange

from pytk._ops.checks import check_device, check_tensor
from pytk._ops.four_bit import CODE_TYPES, padded_bytes, round_up

BLOCK = 16
SCALE_TYPE = torch.float8_e4m3fn
_ATOM_ROWS, _ATOM_COLS = 128, 4
_LINEAR, _BLOCKED = "... (down quarter row) (across col)", "... (down across row quarter col)"


def _blocked_length(rows: int, cols: int) -> int:
    return round_up(rows, _ATOM_ROWS) * round_up(cols, _ATOM_COLS)


def _blocked_shapes(shape: Sequence[int]) -> list[tuple[int, ...]]:
    length = _blocked_length(*shape[-2:])
    return [(math.prod(shape[:-2]) * length,), (*shape[:-2], length)]


def to_blocked_scales(scale: torch.Tensor) -> torch.Tensor:
    """e4m3 scales `[..., rows, K/16]` as `[..., length]` in the 128 x 4 blocked layout, padded with zeros."""
    check_tensor("scale", scale, (SCALE_TYPE,))
    if scale.dim() < 2:
        raise ValueError(f"scale must be [..., rows, K/16]; got shape {list(scale.shape)}")
    padded = padded_bytes(scale, _ATOM_ROWS, _ATOM_COLS)
    blocked = rearrange(padded, f"{_LINEAR} -> {_BLOCKED}", quarter=4, row=32, col=_ATOM_COLS)
    return blocked.contiguous().view(SCALE_TYPE)


def from_blocked_scales(scale: torch.Tensor, shape: Sequence[int]) -> torch.Tensor:
    """Undoes `to_blocked_scales`. `shape` is the result's: `[..., rows, K/16]`."""
    check_tensor("scale", scale, (SCALE_TYPE,))
    if not isinstance(shape, (tuple, list)) or not all(isinstance(n, (int, torch.SymInt)) for n in shape):
        raise TypeError(f"shape must be a sequence of ints; got {shape!r}")
    if len(shape) < 2 or min(shape) < 0:
        raise ValueError(f"shape must be [..., rows, K/16]; got {list(shape)}")
    allowed = _blocked_shapes(shape)
    if tuple(scale.shape) not in allowed:
        raise ValueError(
            f"scale has shape {list(scale.shape)}; blocked scales for {list(shape)} have {list(allowed[1])}"
        )
    if scale.numel() == 0:
        return scale.new_empty(shape)
    rows, cols = shape[-2:]
    atoms, across = scale.view(torch.uint8).reshape(allowed[1]), round_up(cols, _ATOM_COLS) // _ATOM_COLS
    linear = rearrange(atoms, f"{_BLOCKED} -> {_LINEAR}", across=across, quarter=4, row=32, col=_ATOM_COLS)
    return linear[..., :rows, :cols].contiguous().view(SCALE_TYPE)


def check_k(name: str, shape: Sequence[int], k: int) -> None:
    if k % BLOCK:
        raise ValueError(
            f"{name} has K = {k} (shape {list(shape)}); "
            "K must be a multiple of 16, since each group of 16 shares a scale"
        )


def linear_scales(codes: torch.Tensor, scale: torch.Tensor, names: tuple[str, str]) -> torch.Tensor:
    """Checks an operand, and returns its scales as `[..., K/16]` whichever layout they came in."""
    check_tensor(names[0], codes, CODE_TYPES)
    check_tensor(names[1], scale, (SCALE_TYPE,))
    check_device(names[1], scale, names[0], codes)
    if codes.dim() == 0:
        raise ValueError(f"{names[0]} must be [..., K/2]; got a tensor with no dimensions")
    check_k(names[0], codes.shape, 2 * codes.shape[-1])
    shape = (*codes.shape[:-1], 2 * codes.shape[-1] // BLOCK)
    if tuple(scale.shape) == shape:
        return scale
    matrices = shape if len(shape) > 1 else (1, *shape)
    if tuple(scale.shape) in _blocked_shapes(matrices):
        return from_blocked_scales(scale, matrices).reshape(shape)
    raise ValueError(
        f"{names[1]} has shape {list(scale.shape)}; for {names[0]} of shape {list(codes.shape)} it must be "
        f"{list(shape)}, one for each 16 values, or {list(_blocked_shapes(matrices)[0])} "
        "in the blocked layout"
    )
