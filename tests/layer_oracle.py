"""What a quantised layer should give, in float64 NumPy, from the weight that it was made from."""

import four_bit_oracle
import numpy as np
import nvfp4_oracle
import oracle
import torch
from inputs import E4M3

SCHEMES = ["fp8", "fp8-block", "int8", "nvfp4"]
FOUR_BIT = ["int4", "mxfp4", "int4-fp8", "mxfp4-fp8"]
ALL_SCHEMES = [*SCHEMES, *FOUR_BIT]
WITH_16_BIT_INPUT = ["nvfp4", "int4", "mxfp4"]


def _round_trip(t, dtype, granularity):
    data, scale = oracle.quantize(t, dtype, granularity)
    return data * oracle.full_scale(torch.from_numpy(scale), t)


def stored_weight(weight, scheme, group_size=None):
    if scheme in FOUR_BIT:
        return four_bit_oracle.round_trip(weight, scheme, group_size)
    if scheme == "nvfp4":
        k = weight.shape[1]
        return nvfp4_oracle.round_trip(torch.nn.functional.pad(weight, (0, -k % 16)))[:, :k]
    return _round_trip(
        weight, torch.int8 if scheme == "int8" else E4M3, "block" if "block" in scheme else "row"
    )


def seen_input(x, scheme):
    if scheme in WITH_16_BIT_INPUT:
        return oracle.values(x.bfloat16() if x.dtype == torch.float32 else x)
    rows = x.reshape(-1, x.shape[-1])
    rounded = _round_trip(
        rows, torch.int8 if scheme == "int8" else E4M3, "group" if "block" in scheme else "row"
    )
    return rounded.reshape(x.shape)


def assert_output(out, x, weight, bias, scheme):
    """`weight` is the stored one. The bound is oracle.assert_close's."""
    left, offset = seen_input(x, scheme), 0 if bias is None else oracle.values(bias)
    exact, size = left @ weight.T + offset, np.abs(left) @ np.abs(weight).T + np.abs(offset)
    slack = 2.0**-10 * (size + np.abs(exact)) if "fp8" in scheme else 2.0**-18 * size
    assert (out.shape, out.dtype) == (exact.shape, x.dtype)
    np.testing.assert_array_less(
        np.abs(oracle.values(out) - exact),
        slack + oracle.spacing(np.abs(exact) + slack, out.dtype) / 2 + 1e-30,
    )
