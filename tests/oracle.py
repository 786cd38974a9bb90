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
    size = np.where(
        size <= largest, size, np.where((dtype == torch.float8_e5m2) & (mantissa == 0), np.inf, np.nan)
    )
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
    # With its sign and fraction cleared, a number is the power of two below it.
    power = (np.asarray(numbers, np.float64).view(np.int64) & 0x7FF << 52).view(np.float64)
    least = 2.0 ** (2 - 2 ** (exponent_bits - 1))
    return np.where((power > least) & (power < np.inf), power, least) * 2.0**-mantissa_bits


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


def full_scale(scale, operand):
    """Group and block scales looked up for each element. Other scales already broadcast."""
    found = values(scale)
    if found.ndim >= 1 and found.shape[-1] != 1:
        found = found[..., np.arange(operand.shape[-1]) // 128]
    if found.ndim >= 2 and found.shape[-2] not in (1, operand.shape[-2]):
        found = found[..., np.arange(operand.shape[-2]) // 128, :]
    return found


def gemm(x, w, x_scale=1.0, w_scale=1.0, bias=0.0, out_scale=1.0):
    """The exact result and the sum of its terms' sizes. Row scales must be columns."""
    left, right = values(x) * full_scale(x_scale, x), np.swapaxes(values(w) * full_scale(w_scale, w), -1, -2)
    offset, factor = values(bias), values(out_scale).item()
    with np.errstate(invalid="ignore"):
        return (left @ right + offset) * factor, (np.abs(left) @ np.abs(right) + np.abs(offset)) * abs(factor)


def grouped_gemm(x, w, ends, x_scale=1.0, w_scale=1.0, bias=None):
    left, right = values(x) * full_scale(x_scale, x), values(w) * full_scale(w_scale, w)
    result = np.zeros((len(x), w.shape[1]))
    for group, (start, end) in enumerate(zip([0, *ends], ends, strict=False)):
        result[start:end] = left[start:end] @ right[group].T + (0 if bias is None else values(bias[group]))
    return result


def scale_of(t, dtype, granularity):
    sizes = np.abs(values(t))
    if granularity in ("tensor", "row"):
        largest = sizes.max() if granularity == "tensor" else sizes.max(-1, keepdims=True)
    else:
        largest = np.maximum.reduceat(sizes, np.arange(0, t.shape[-1], 128), -1)
        if granularity == "block":
            largest = np.maximum.reduceat(largest, np.arange(0, t.shape[-2], 128), -2)
    scale = np.maximum(
        rounded(largest / (127 if dtype == torch.int8 else FORMATS[dtype][2]), torch.float32), 2.0**-126
    )
    return np.where(np.isfinite(largest), scale, np.nan)


def quantize(t, dtype, granularity):
    numbers, scale = values(t), scale_of(t, dtype, granularity)
    divisor = full_scale(torch.from_numpy(scale), t)
    quotient = rounded(np.where(np.isnan(divisor), 0, numbers / divisor), torch.float32)
    return np.round(quotient) if dtype == torch.int8 else rounded(quotient, dtype), scale


def assert_exact(out, x, w, **factors):
    """For inputs whose sums need no rounding before the output's."""
    np.testing.assert_array_equal(values(out), rounded(gemm(x, w, **factors)[0], out.dtype), strict=True)


def assert_close(out, x, w, fast_accum=False, **factors):
    """Each element is within half a step of its type, plus what the tensor cores may drop from its terms."""
    exact, size = gemm(x, w, **factors)
    if not out.is_floating_point():
        return np.testing.assert_array_equal(values(out), exact)
    is_fp8 = x.is_floating_point() and x.element_size() == 1
    # FP8 sums are truncated towards zero, so terms of one sign lose more than terms that cancel.
    slack = (
        2.0**-10 * (size + np.abs(exact)) * (1 + fast_accum * x.shape[-1] / 256)
        if is_fp8
        else 2.0**-18 * size
    )
    allowed = slack + spacing(np.abs(exact) + slack, out.dtype) / 2
    assert out.shape == exact.shape
    wrong = ~(np.abs(values(out) - saturated(exact, out.dtype)) <= allowed)
    assert not wrong.any(), f"{wrong.sum()} of {wrong.size} are wrong, first at {np.argwhere(wrong)[0]}"
