"""The right answers, in float64 NumPy. It shares no code with pytk, and decodes FP8 from the bits."""

import numpy as np
import torch

# Exponent bits, mantissa bits and the largest finite value.
FORMATS = {
    torch.float8_e4m3fn: (4, 3, 448.0),
    torch.float8_e5m2: (5, 2, 57344.0),
    torch.float16: (5, 10, 65504.0),
    torch.bfloat16: (8, 7, float.fromhex("0x1.fep127")),
    torch.float32: (8, 23, float.fromhex("0x1.fffffep127")),
}


def fp8_table(dtype):
    exponent_bits, mantissa_bits, largest = FORMATS[dtype]
    codes = np.arange(256)
    exponent, mantissa = (codes & 127) >> mantissa_bits, codes & (2**mantissa_bits - 1)
    fraction = mantissa / 2**mantissa_bits + (exponent > 0)
    size = fraction * 2.0 ** (np.maximum(exponent, 1) - (2 ** (exponent_bits - 1) - 1))
    size = np.where(size <= largest, size, np.where((dtype == torch.float8_e5m2) & (mantissa == 0), np.inf, np.nan))
    return np.where(codes < 128, size, -size)


def values(given):
    if not isinstance(given, torch.Tensor):
        return np.float64(np.float32(given))
    tensor = given.detach()
    if tensor.is_floating_point() and tensor.element_size() == 1:
        return fp8_table(tensor.dtype)[tensor.view(torch.uint8).cpu().numpy()]
    return tensor.cpu().double().numpy()


def spacing(numbers, dtype):
    """The gap between neighbours of `dtype` around each number."""
    exponent_bits, mantissa_bits, _ = FORMATS[dtype]
    exponent = np.frexp(np.where(np.isfinite(numbers) & (numbers != 0), numbers, 1e-300))[1] - 1
    return 2.0 ** (np.maximum(exponent, 2 - 2 ** (exponent_bits - 1)) - mantissa_bits)


def saturated(numbers, dtype):
    largest = FORMATS[dtype][2]
    return np.clip(numbers, -largest, largest) if dtype.itemsize == 1 else numbers


def rounded(numbers, dtype):
    """To nearest, ties to even. FP8 saturates and the rest overflow to infinity."""
    if not dtype.is_floating_point:
        return numbers
    step = spacing(numbers, dtype)
    nearest = saturated(np.round(numbers / step) * step, dtype)
    return np.where(np.abs(nearest) > FORMATS[dtype][2], np.copysign(np.inf, nearest), nearest)


def gemm(x, w, x_scale=1.0, w_scale=1.0, bias=0.0, out_scale=1.0):
    """The exact result and the sum of its terms' sizes. Scales must broadcast against their operands."""
    left, right = values(x) * values(x_scale), np.swapaxes(values(w) * values(w_scale), -1, -2)
    offset, factor = values(bias), values(out_scale).item()
    with np.errstate(invalid="ignore"):
        return (left @ right + offset) * factor, (np.abs(left) @ np.abs(right) + np.abs(offset)) * abs(factor)


def assert_exact(out, x, w, **factors):
    """For inputs whose sums need no rounding before the output's."""
    np.testing.assert_array_equal(values(out), rounded(gemm(x, w, **factors)[0], out.dtype), strict=True)


def assert_close(out, x, w, fast_accum=False, **factors):
    """Each element is within half a step of its type, plus what the tensor cores may drop from its terms."""
    exact, size = gemm(x, w, **factors)
    if not out.is_floating_point():
        return np.testing.assert_array_equal(values(out), exact)
    is_fp8 = x.is_floating_point() and x.element_size() == 1
    slack = size * (2.0**-10 * (1 + fast_accum * x.shape[-1] / 256) if is_fp8 else 2.0**-18)
    allowed = slack + spacing(np.abs(exact) + slack, out.dtype) / 2
    assert out.shape == exact.shape
    wrong = ~(np.abs(values(out) - saturated(exact, out.dtype)) <= allowed)
    assert not wrong.any(), f"{wrong.sum()} of {wrong.size} are wrong, first at {np.argwhere(wrong)[0]}"
