"""NVFP4 in plain torch, for CPUs and for GPUs other than Hopper."""

import torch
from einops import rearrange

import pytk._C as _C
from pytk._ops.call import Call
from pytk._ops.four_bit import e2m1_values, nearest_e2m1, two_to_a_byte
from pytk._ops.nvfp4.layouts import BLOCK, SCALE_TYPE, from_blocked_scales
from pytk._ops.nvfp4.packed import unpack
from pytk._ops.plain import round_to

# Times the least scale, it is still a normal number.
SMALLEST_GLOBAL_SCALE = 2.0**-117
_BLOCKED = 1  # Layout::blocked in kernels/formats/nvfp4/abi.h


def decode(codes: torch.Tensor, scale: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """Codes times their linear scales. The products are exact in fp16, bf16 and fp32."""
    blocks = e2m1_values(codes, dtype).reshape(*scale.shape, BLOCK)
    return blocks.mul_(scale.to(dtype)[..., None]).flatten(-2)


def encode(t: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    blocks = rearrange(t.float(), "... (blocks values) -> ... blocks values", values=BLOCK)
    sizes = blocks.abs().amax(-1)
    largest = sizes.max()
    # A tensor, since on a GPU torch divides by a number through its reciprocal.
    global_scale = (largest / torch.full_like(largest, 6 * 448)).clamp(min=SMALLEST_GLOBAL_SCALE)
    global_scale = torch.where(largest.isfinite(), global_scale, torch.nan)
    wanted = (sizes / (6 * global_scale)).clamp(min=2.0**-9)
    scale = round_to(torch.where((sizes == 0) | global_scale.isnan(), 1, wanted), SCALE_TYPE)
    codes = nearest_e2m1(blocks / (scale.float() * global_scale)[..., None])
    return two_to_a_byte(codes).flatten(-2), scale, global_scale


def as_16_bit_call(call: Call, checked: _C._CheckedGemm) -> Call:
    """The same product with its operands decoded."""
    batches, m, n, k = checked.sizes
    x, w, out, x_scale = call["x"], call["w"], call["out"], call.get("x_scale")
    dtype = x.dtype if x_scale is None else torch.float16

    def decoded(
        codes: torch.Tensor, scale: torch.Tensor, rows: tuple[int, int], variant: int
    ) -> torch.Tensor:
        linear = from_blocked_scales(scale.flatten(), (*rows, k // BLOCK)) if variant == _BLOCKED else scale
        return decode(codes, linear.reshape(*codes.shape[:-1], k // BLOCK), dtype)

    if call.get("w_shape") is None:
        w = decoded(w, call["w_scale"], (w.shape[:-2].numel(), n), checked.variants[1])
    else:
        w = decode(*unpack(w, call["w_scale"], n, k), dtype)
    if x_scale is not None:
        x = decoded(x, x_scale, (batches, m), checked.variants[0])
    if call.get("x_is_vector"):
        x, out = x.unsqueeze(-2), out.unsqueeze(-2)
    dropped = ("x_scale", "w_format", "w_shape", "global_scale", "x_is_vector")
    kept = {keyword: value for keyword, value in call.items() if keyword not in dropped}
    return kept | {"x": x, "w": w, "out": out, "w_scale": call.get("global_scale")}
