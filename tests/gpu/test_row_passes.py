"""The two kernels of each pass over rows: one for aligned rows, and one for any."""

import pytest
import torch
from inputs import E4M3, bits
from random_layer_calls import assert_quantized, normed

import pytk

pytestmark = pytest.mark.gpu
every_type = pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
every_granularity = pytest.mark.parametrize("granularity", ["row", "group"])


def misaligned(t):
    return t.new_empty(t.numel() + 1)[1:].view_as(t).copy_(t)


def assert_same_bits(results, others):
    assert all(torch.equal(bits(one), bits(other)) for one, other in zip(results, others, strict=True))


@every_type
@every_granularity
def test_a_norm_of_many_rows(dtype, granularity):
    x, weight = torch.randn(700, 2056).to("cuda", dtype), torch.randn(2056).to("cuda", dtype)
    pair = pytk.rms_norm_quantize(x, weight, 1e-6, E4M3, granularity)
    assert_quantized(pair, granularity, *normed(x, weight, 1e-6))


@every_type
@every_granularity
@pytest.mark.parametrize("cols", [8, 1000, 16384, 16392])
def test_a_norms_bits_do_not_depend_on_alignment(dtype, granularity, cols):
    given = [torch.randn(shape).to("cuda", dtype) for shape in ((5, cols), (cols,), (5, cols))]

    def norm(x, weight, residual):
        return pytk.rms_norm_quantize(x, weight, 1e-6, E4M3, granularity, residual=residual)

    for moved in range(len(given)):
        assert_same_bits(
            norm(*given), norm(*(misaligned(t) if i == moved else t for i, t in enumerate(given)))
        )


@every_granularity
@pytest.mark.parametrize("cols", [8, 1000, 16384])
def test_an_activations_bits_do_not_depend_on_alignment(granularity, cols):
    x, w, residual = (
        torch.randn(shape).to("cuda", torch.bfloat16) for shape in ((5, 64), (2 * cols, 64), (5, cols))
    )
    options = {"activation": "swiglu", "out_granularity": granularity}
    residuals = residual, misaligned(residual)
    last = [pytk.explain(pytk.linear, x, w, residual=r, **options).launches[-1] for r in residuals]
    assert last == ["finish_rows_float32_bfloat16_aligned", "finish_rows_float32_bfloat16"]
    assert_same_bits(*(pytk.linear(x, w, residual=r, **options) for r in residuals))
