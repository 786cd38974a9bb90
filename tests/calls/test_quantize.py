"""Both paths must match one oracle bit for bit, and so each other."""

import numpy as np
import oracle
import pytest
import torch
from inputs import E4M3, E5M2, SCALE_TYPES, make_scale, normal

import pytk

NARROW_TYPES = [E4M3, E5M2, torch.int8]
GRANULARITIES = ["tensor", "row", "group", "block"]


def check(t, dtype, granularity):
    data, scale = pytk.quantize(t, dtype, granularity)
    expected_data, expected_scale = oracle.quantize(t, dtype, granularity)
    assert (data.dtype, scale.dtype) == (dtype, torch.float32)
    np.testing.assert_array_equal(oracle.values(scale), expected_scale, strict=True)
    np.testing.assert_array_equal(oracle.values(data), expected_data, strict=True)
    assert dtype == torch.int8 or (np.signbit(oracle.values(data)) == np.signbit(expected_data)).all()
    return data, scale


def varied(*shape, device, dtype=torch.float32):
    return (torch.randn(shape) * 2.0 ** torch.randint(-12, 8, (*shape[:-1], 1))).to(dtype).to(device)


@pytest.mark.parametrize("granularity", GRANULARITIES)
@pytest.mark.parametrize("dtype", NARROW_TYPES)
@pytest.mark.parametrize("wide", SCALE_TYPES)
def test_round_trip(device, wide, dtype, granularity):
    for shape in [(200, 1040), (3, 130, 77), (2, 2, 5, 256)]:
        t = varied(*shape, device=device, dtype=wide)
        data, scale = check(t, dtype, granularity)
        restored = pytk.dequantize(data, scale, wide)
        product = oracle.rounded(oracle.values(data) * oracle.full_scale(scale, data), torch.float32)
        np.testing.assert_array_equal(oracle.values(restored), oracle.rounded(product, wide))
        assert (restored.float() - t).norm() < 0.06 * t.float().norm()


@pytest.mark.parametrize("k", [1, 1024, 1025, 4096, 4104, 8192, 8200, 16384, 16392, 32768, 70001])
@pytest.mark.parametrize("wide", [torch.bfloat16, torch.float32])
def test_rows_on_both_sides_of_each_team_size(device, wide, k):
    t = varied(11, k, device=device, dtype=wide)
    t[::2, -1] = 3000
    check(t, E4M3, "row")


@pytest.mark.parametrize("granularity", GRANULARITIES)
def test_views(device, granularity):
    parent = varied(3, 150, 400, device=device, dtype=torch.bfloat16)
    for view in (
        parent[0, :, 1:300],
        parent[1].T,
        parent[:, :70, :256],
        parent[0, :1].expand(9, 400),
        parent[..., ::3],
    ):
        data, scale = check(view, E4M3, granularity)
        assert torch.equal(
            pytk.dequantize(data.mT.contiguous().mT, scale), pytk.dequantize(data, scale.contiguous())
        )


@pytest.mark.parametrize("dtype", NARROW_TYPES)
def test_the_whole_range_of_fp32(device, dtype):
    t = (torch.rand(277, 512).double() * 2 - 1) * 2.0 ** torch.arange(-149, 128).double()[:, None]
    t[:, :2] = torch.tensor([-0.0, 1e-45])
    check(t.float().to(device), dtype, "group")
    # Few significant bits make exact ties common.
    check(torch.randint(-254, 255, (2000, 256), device=device).float(), dtype, "group")


@pytest.mark.parametrize("granularity", GRANULARITIES)
@pytest.mark.parametrize("dtype", NARROW_TYPES)
def test_nan_and_infinity_reach_the_scale(device, dtype, granularity):
    for special in (torch.nan, torch.inf, -torch.inf):
        t = varied(256, 384, device=device)
        t[130, 5] = special
        lost = pytk.dequantize(*check(t, dtype, granularity)).isnan()
        assert bool(lost[130, 5])
        assert (
            int(lost.sum())
            == {"tensor": t.numel(), "row": 384, "group": 128, "block": 128 * 128}[granularity]
        )


@pytest.mark.parametrize(
    ("dtype", "granularity"), [(E4M3, name) for name in GRANULARITIES] + [(torch.int8, "row")]
)
def test_zero_rows_and_blocks_stay_zero_through_the_gemm(device, dtype, granularity):
    t = varied(300, 256, device=device)
    t[7] = t[128:256] = 0
    (x, x_scale), (w, w_scale) = (
        check(t, dtype, granularity.replace("block", "group")),
        check(t, dtype, granularity),
    )
    out = pytk.gemm(x, w, x_scale=x_scale, w_scale=w_scale, out_dtype=torch.float32)
    oracle.assert_close(out, x, w, x_scale=x_scale, w_scale=w_scale)
    assert not out[7].any() and not out[:, 128:256].any()
    assert bool((check(t * 0, dtype, granularity)[1] > 0).all())


@pytest.mark.parametrize("granularity", GRANULARITIES)
@pytest.mark.parametrize("shape", [(0, 256), (4, 0)])
def test_empty(device, shape, granularity):
    data, scale = pytk.quantize(torch.empty(shape, device=device), E4M3, granularity)
    assert bool(scale.isfinite().all()) and pytk.dequantize(data, scale).shape == shape


def test_dequantize_takes_the_scales_of_checkpoints(device):
    data = normal(200, 300, device=device)
    for kind, scale_type in [("row", torch.bfloat16), ("block", torch.bfloat16), ("group", torch.float16)]:
        scale = make_scale(data, kind, scale_type)
        for form in [scale, scale[:, 0], scale.T] if kind == "row" else [scale]:
            np.testing.assert_array_equal(
                oracle.values(pytk.dequantize(data, form)),
                oracle.values(data) * oracle.full_scale(scale, data),
            )
    assert torch.equal(pytk.dequantize(data, 0.5), data.float() / 2)


def test_misuse():
    t, data = torch.ones(4, 512), torch.ones(4, 512).to(E4M3)
    for error, message, fn, arguments in [
        (TypeError, "t must be a torch.Tensor", pytk.quantize, ([1.0], E4M3, "row")),
        (TypeError, "t's dtype .*got torch.float64", pytk.quantize, (t.double(), E4M3, "row")),
        (TypeError, "dtype .*got torch.float16", pytk.quantize, (t, torch.float16, "row")),
        (ValueError, "granularity .*got 'channel'", pytk.quantize, (t, E4M3, "channel")),
        (ValueError, "block scales need 2", pytk.quantize, (t[0], E4M3, "block")),
        (TypeError, "data's dtype", pytk.dequantize, (t, 1.0)),
        (ValueError, r"scale has shape \[5\].*row \[4, 1\]", pytk.dequantize, (data, torch.ones(5))),
        (ValueError, 'row or block.*granularity="block"', pytk.dequantize, (data, torch.ones(1, 4))),
        *(
            (ValueError, "outside float32's range", pytk.dequantize, (data, far))
            for far in (1e-60, 1e300, -(10**400))
        ),
        (ValueError, "scale is on meta", pytk.dequantize, (data, torch.ones(4, device="meta"))),
    ]:
        with pytest.raises(error, match=message):
            fn(*arguments)


def test_compile_and_gradients(device):
    def layer(t, w):
        x, x_scale = pytk.quantize(t, E4M3, "group")
        return pytk.fp8_gemm(x, w, x_scale=x_scale), pytk.dequantize(x, x_scale)

    t, w = varied(33, 384, device=device).requires_grad_(), normal(40, 384, device=device)
    compiled = torch.compile(
        layer, fullgraph=True, dynamic=True, backend="inductor" if device == "cuda" else "aot_eager"
    )
    for eager, traced in zip(layer(t, w), compiled(t, w), strict=True):
        assert torch.equal(eager, traced)
        with pytest.raises(RuntimeError, match="has no gradient"):
            eager.sum().backward()
