"""NVFP4's right answers in NumPy, and seeded operands. It shares no code with pytk."""

from typing import NamedTuple

import numpy as np
import oracle
import torch
from inputs import E4M3

SIZES = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6])
TABLE = np.concatenate([SIZES, -SIZES])


def decode(codes, scale):
    packed = codes.view(torch.uint8).cpu().numpy()
    nibbles = np.stack([packed & 15, packed >> 4], -1).reshape(*packed.shape[:-1], 2 * packed.shape[-1])
    return TABLE[nibbles] * np.repeat(oracle.values(scale), 16, -1)


def blocked(scale, padding=0):
    """`[..., length]`, by the format's formula for each scale's offset."""
    *leading, rows, cols = scale.shape
    across = -(-cols // 4)
    r, j = np.indices((rows, cols))
    offsets = (r // 128 * across + j // 4) * 512 + r % 32 * 16 + r % 128 // 32 * 4 + j % 4
    flat = np.full((*leading, -(-rows // 128) * across * 512), padding, np.uint8)
    flat[..., offsets] = scale.view(torch.uint8).cpu().numpy()
    return torch.from_numpy(flat).view(E4M3).to(scale.device)


def quantize(t):
    """The values of the codes, of the scales and of the global scale."""

    def single(numbers):
        return oracle.rounded(numbers, torch.float32)

    blocks = oracle.values(t).reshape(*t.shape[:-1], -1, 16)
    sizes = np.abs(blocks).max(-1, keepdims=True)
    overall = max(single(sizes.max() / 2688), 2.0**-117)
    scale = oracle.rounded(
        np.where(sizes == 0, 1, np.maximum(single(sizes / single(6 * overall)), 2.0**-9)), E4M3
    )
    quotient = single(blocks / single(scale * overall))
    # Even codes come first, so they win ties.
    choices = SIZES[[0, 2, 4, 6, 1, 3, 5, 7]]
    nearest = choices[np.abs(np.abs(quotient)[..., None] - choices).argmin(-1)]
    return np.copysign(nearest, quotient).reshape(t.shape), scale[..., 0], overall


def round_trip(t):
    codes, scale, overall = quantize(t)
    return codes * np.repeat(scale, 16, -1) * overall


class Operand(NamedTuple):
    codes: torch.Tensor
    scale: torch.Tensor

    @classmethod
    def random(cls, *shape, device, scales=(0.5, 0.75, 1, 2), bytes_below=256):
        """With the default scales, sums are exact in fp32 for K into the thousands."""
        *leading, k = shape
        codes = torch.randint(bytes_below, (*leading, k // 2), dtype=torch.uint8)
        scale = torch.tensor(scales, dtype=torch.float32)[torch.randint(len(scales), (*leading, k // 16))]
        return cls(codes.to(device), scale.to(E4M3).to(device))

    def aligned(self):
        """Views of exactly this size, whose rows start on multiples of 16 bytes and are followed by NaN."""
        return Operand(
            *(
                torch.nn.functional.pad(t.view(torch.uint8), (0, 16 + -t.shape[-1] % 16), value=255).view(
                    t.dtype
                )[..., : t.shape[-1]]
                for t in self
            )
        )

    def values(self):
        return torch.from_numpy(decode(*self))
