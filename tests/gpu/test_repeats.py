"""A race between a stage's readers and its refill shows in one stage of millions, so it takes large calls."""

import pytest
import torch
from every_kernel import configs, run_forced
from inputs import E4M3, side_by_side

import pytk

pytestmark = pytest.mark.gpu
SIZE, REPEATS = 4096, 300


def scaled_call(w_scale_rows):
    x, w = torch.randn(2, SIZE, SIZE, device="cuda").to(E4M3)
    x_scale, w_scale = (torch.rand(rows, SIZE // 128, device="cuda") + 0.5 for rows in (SIZE, w_scale_rows))
    return {"x": x, "w": w, "x_scale": side_by_side(x_scale), "w_scale": side_by_side(w_scale)}


def assert_repeats(call):
    """In the three kernels that the planner likes best."""
    best = {}
    for config in configs(call):
        best.setdefault(config.kernel, config)
    for config in list(best.values())[:3]:
        first = run_forced(call, config)
        assert int(sum((run_forced(call, config) != first).any() for _ in range(REPEATS))) == 0, config.name


@pytest.mark.parametrize("w_scale_rows", [SIZE // 128, SIZE], ids=["block", "group"])
def test_scales_along_k(w_scale_rows):
    assert_repeats(scaled_call(w_scale_rows))


@pytest.mark.parametrize("scheme", ["nvfp4", "int4", "mxfp4", "int4-fp8", "mxfp4-fp8"])
def test_decoded_weights(scheme):
    x, w = torch.randn(2, SIZE, SIZE, device="cuda", dtype=torch.bfloat16)
    weight = pytk.quantize_weight(w, scheme)
    first = pytk.linear(x, weight)
    assert int(sum((pytk.linear(x, weight) != first).any() for _ in range(REPEATS))) == 0
