"""pytk.quantize with scales that the call gives."""

import numpy as np
import oracle
import pytest
import torch
from inputs import E4M3, E5M2, bits

import pytk

TOPS = {E4M3: 448, E5M2: 57344, torch.int8: 127}
every_type = pytest.mark.parametrize("dtype", TOPS, ids=str)


@every_type
@pytest.mark.parametrize("granularity", ["tensor", "row", "group", "block"])
def test_every_kind_of_scale(dtype, granularity, device):
    t = torch.randn(2, 131, 333).to(device, torch.bfloat16)
    data, scale = pytk.quantize(t, dtype, granularity)
    again, same = pytk.quantize(t, dtype, granularity, scale=scale)
    assert same is scale and torch.equal(bits(again), bits(data))
    small = (scale * torch.rand_like(scale).add_(0.1)).bfloat16()
    quotient = oracle.rounded(oracle.values(t) / oracle.full_scale(small, t), torch.float32)
    quotient = quotient.clip(-TOPS[dtype], TOPS[dtype])
    expected = np.round(quotient) if dtype == torch.int8 else oracle.rounded(quotient, dtype)
    np.testing.assert_array_equal(oracle.values(pytk.quantize(t, dtype, scale=small)[0]), expected)


@every_type
@pytest.mark.parametrize("scale", [0.25, 2.0**-100, 2.0**100])
def test_values_beyond_the_range_saturate(dtype, scale, device):
    t = torch.tensor([3 * scale, -1e6 * scale, 3e38, torch.inf, -torch.inf, torch.nan], device=device)
    data, returned = pytk.quantize(t, dtype, "tensor", scale=scale)
    top, nan = TOPS[dtype], 0 if dtype == torch.int8 else np.nan
    np.testing.assert_array_equal(oracle.values(data), [3, -top, top, top, -top, nan])
    assert (returned.item(), returned.dtype, returned.device) == (scale, torch.float32, t.device)


def test_compiled(device):
    t, scale = torch.randn(5, 200, device=device), torch.rand(5, 1, device=device) / 50
    compiled = torch.compile(
        lambda: pytk.quantize(t, E4M3, scale=scale)[0], fullgraph=True, backend="aot_eager"
    )
    assert torch.equal(bits(compiled()), bits(pytk.quantize(t, E4M3, scale=scale)[0]))


def test_misuse_is_named(device):
    t = torch.randn(5, 200, device=device)
    for message, (granularity, scale) in {
        "must be positive": ("tensor", 0.0),
        "positive and finite": (None, float("nan")),
        r"scale has shape \[5, 2\]": ("row", t[:, :2]),
        "scale is on meta": (None, t[0, 0].to("meta")),
        "granularity must be one of": (None, None),
    }.items():
        with pytest.raises(ValueError, match=message):
            pytk.quantize(t, E4M3, granularity, scale=scale)
