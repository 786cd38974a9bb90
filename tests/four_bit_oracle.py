"""INT4 and MXFP4 in float64 NumPy, from the plain layout. It shares no code with pytk."""

from dataclasses import dataclass, replace

import numpy as np
import oracle
import torch

import pytk

SIZES = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6])
E2M1 = np.concatenate([SIZES, -SIZES])


def packed(codes):
    codes = np.pad(codes, [(0, 0)] * (codes.ndim - 1) + [(0, codes.shape[-1] % 2)])
    return torch.from_numpy((codes[..., ::2] + 16 * codes[..., 1::2]).astype(np.uint8))


@dataclass
class Plain:
    """A weight as a checkpoint has it, with one code in each element."""

    scheme: str
    codes: np.ndarray
    scale: np.ndarray
    zero_point: np.ndarray | None = None
    group_size: int | None = None
    g_idx: np.ndarray | None = None

    @staticmethod
    def random(scheme, *shape, group_size=None, scattered=False):
        """Its values are exact in fp16 and in bf16. `scattered` gives it a g_idx."""
        rng, k = np.random.default_rng(int(torch.randint(2**31, ()))), shape[-1]
        codes = rng.integers(16, size=shape)
        if "mxfp4" in scheme:
            return Plain(scheme, codes, rng.integers(118, 126, (*shape[:-1], -(-k // 32))))
        group = _width(group_size, k)
        each = *shape[:-1], -(-k // group)
        scale = rng.choice([-1, 1], each) * rng.integers(8, 16, each) * 2.0 ** rng.integers(-11, -7, each)
        g_idx = rng.permutation(np.arange(k) // group) if scattered else None
        return Plain(scheme, codes, scale, rng.integers(16, size=each), group_size, g_idx)

    def values(self):
        columns = np.arange(self.codes.shape[-1])
        if "mxfp4" in self.scheme:
            factors = np.where(self.scale == 255, np.nan, 2.0 ** (self.scale - 127.0))
            return E2M1[self.codes] * factors[..., columns // 32]
        group = columns // _width(self.group_size, len(columns)) if self.g_idx is None else self.g_idx
        zero_point = 8 if self.zero_point is None else self.zero_point[..., group]
        return (self.codes - zero_point) * self.scale[..., group]

    def rounded_values(self, dtype):
        """What the wgmma kernels multiply an "int4" weight as, for an x of this type."""
        return oracle.rounded(replace(self, scale=oracle.rounded(self.scale, dtype)).values(), dtype)

    def arguments(self, device="cpu"):
        """Those of `from_parts`."""
        types = {
            "scale": torch.uint8 if "mxfp4" in self.scheme else torch.float32,
            "zero_point": torch.uint8,
            "g_idx": torch.int32,
        }
        given = {name: getattr(self, name) for name in types if getattr(self, name) is not None}
        tensors = {name: torch.tensor(array).to(device, types[name]) for name, array in given.items()}
        k = self.codes.shape[-1]
        others = {"scheme": self.scheme, "group_size": self.group_size} | (
            {"in_features": k} if k % 2 else {}
        )
        return {"data": packed(self.codes).to(device), **tensors, **others}

    def weight(self, device="cpu", **options):
        return pytk.QuantizedTensor.from_parts(**self.arguments(device) | options)


def _width(group_size, k):
    return max(k, 1) if group_size == -1 else group_size or 128


def _each(reduce, numbers, width):
    """The reduction over each number's group."""
    k = numbers.shape[-1]
    return reduce.reduceat(numbers, np.arange(0, k, width), -1)[..., np.arange(k) // width]


def _int4(numbers, dtype, width):
    wanted = np.maximum(_each(np.minimum, numbers, width) / -8, _each(np.maximum, numbers, width) / 7)
    fraction, exponent = np.frexp(oracle.rounded(wanted, torch.float32))
    scale = np.maximum(np.ldexp(np.floor(32 * fraction) / 32, exponent), 2.0**-126)
    if dtype == torch.float16:
        scale = np.ceil(scale * 2.0**24) / 2.0**24
    lowest = np.where(8 * scale > oracle.FORMATS[dtype][2], -7, -8)
    return np.clip(np.round(oracle.rounded(numbers / scale, torch.float32)), lowest, 7) * scale


def _mxfp4(numbers, dtype, for_fp8):
    sizes = _each(np.maximum, np.abs(numbers), 32)
    exponent = np.where(sizes > 0, np.frexp(sizes / 7)[1], -127)
    exponent = np.clip(exponent, -127, np.floor(np.log2(oracle.FORMATS[dtype][2] / 6)))
    if for_fp8:
        exponent = np.maximum(exponent, _each(np.maximum, exponent, 128) - 11)
    quotient = np.minimum(np.abs(numbers) / 2.0**exponent, 6)
    step = np.select([quotient < 2, quotient < 4], [0.5, 1], 2)
    return np.sign(numbers) * np.round(quotient / step) * step * 2.0**exponent


def round_trip(weight, scheme, group_size=None):
    """What pytk's own quantisers should make of a weight."""
    numbers = oracle.values(weight)
    if "mxfp4" in scheme:
        return _mxfp4(numbers, weight.dtype, "fp8" in scheme)
    return _int4(numbers, weight.dtype, _width(group_size, weight.shape[-1]))
