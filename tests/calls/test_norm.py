"""pytk.rms_norm_quantize against the oracle."""

import pytest
import torch
from inputs import E4M3, bits
from random_layer_calls import assert_quantized, normed

import pytk


def drawn(*shape, device, dtype=torch.bfloat16):
    return [torch.randn(size).to(device, dtype) for size in (shape, shape[-1:], shape)]


@pytest.mark.parametrize("granularity", ["row", "group", "tensor", "block"])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
def test_short_ragged_and_long_rows(granularity, dtype, device):
    for shape in (3, 1), (2, 5, 333), (1, 4096), (7, 7168), (2, 16384), (3, 40008):
        x, weight, residual = drawn(*shape, device=device, dtype=dtype)
        x[..., -1] *= 30  # where a second pass over a long row would find it
        pair = pytk.rms_norm_quantize(x, weight, 1e-5, E4M3, granularity)
        assert_quantized(pair, granularity, *normed(x, weight, 1e-5))
        *pair, total = pytk.rms_norm_quantize(x, weight, 0.5, torch.int8, granularity, residual=residual)
        assert torch.equal(total, x + residual)
        assert_quantized(pair, granularity, *normed(total, weight, 0.5))


@pytest.mark.parametrize("granularity", ["row", "group"])
def test_it_lays_out_its_results_as_quantize_does(granularity, device):
    x, weight, _ = drawn(2, 5, 384, device=device)
    ours, plain = pytk.rms_norm_quantize(x, weight, 0, E4M3, granularity), pytk.quantize(x, E4M3, granularity)
    assert [(t.shape, t.stride()) for t in ours] == [(t.shape, t.stride()) for t in plain]


def test_zeros_a_nan_and_fp16s_largest_stay_in_their_rows(device):
    x, weight, _ = drawn(4, 256, device=device, dtype=torch.float16)
    x[0], x[1, 7], x[2] = 0, torch.nan, 65504
    data, scale = pytk.rms_norm_quantize(x, weight, 1e-6, E4M3, "row")
    assert not data[:2].float().any() and scale[0] == 2.0**-126 and scale[1].isnan()
    assert_quantized((data[2:], scale[2:]), "row", *normed(x[2:], weight, 1e-6))


def test_no_rows(device):
    x, weight, residual = drawn(0, 200, device=device)
    results = pytk.rms_norm_quantize(x, weight, 1e-6, E4M3, "group", residual=residual)
    assert [t.shape for t in results] == [(0, 200), (0, 2), (0, 200)]


@pytest.mark.parametrize("granularity", ["row", "group"])
def test_compiled_with_any_number_of_rows(granularity, device):
    def call(x, weight, residual):
        alone = pytk.rms_norm_quantize(x, weight, 1e-6, E4M3, granularity)
        return *alone, *pytk.rms_norm_quantize(x, weight, 1e-6, E4M3, granularity, residual=residual)

    torch.compiler.reset()
    compiled = torch.compile(call, fullgraph=True, dynamic=True, backend="aot_eager")
    for rows in 5, 9:
        given = drawn(rows, 256, device=device)
        for got, wanted in zip(compiled(*given), call(*given), strict=True):
            assert torch.equal(bits(got.contiguous()), bits(wanted.contiguous()))


def test_a_backward_pass_raises(device):
    x, weight, residual = drawn(3, 64, device=device)
    total = pytk.rms_norm_quantize(x, weight.requires_grad_(), 1e-6, E4M3, "row", residual=residual)[2]
    with pytest.raises(RuntimeError, match="rms_norm_quantize has no gradient"):
        total.sum().backward()


def test_explain_names_a_kernel_that_exists():
    x, weight, _ = drawn(8, 64, device="meta")
    for own in weight, weight.half():
        found = pytk.explain(pytk.rms_norm_quantize, x, own, 1e-6, E4M3, "row")
        assert found.kernel in pytk._C._kernel_names() and found.workspace == 0


def test_misuse_is_named(device):
    x, weight, _ = drawn(3, 64, device=device)
    usual = {"x": x, "weight": weight, "eps": 1e-6, "dtype": E4M3, "granularity": "row"}
    for message, changes in {
        "x's dtype": {"x": x.double()},
        "no dimensions": {"x": x[0, 0]},
        "weight must be a torch.Tensor": {"weight": None},
        r"weight must have shape \[64\]": {"weight": weight[1:]},
        "weight is on meta": {"weight": weight.to("meta")},
        "eps must be a number": {"eps": None},
        "eps must be finite": {"eps": -1e-6},
        "dtype must be one of": {"dtype": torch.bfloat16},
        "granularity must be one of": {"granularity": None},
        "block scales need 2": {"x": x[0], "granularity": "block"},
        "residual's dtype": {"residual": x.float()},
        r"residual must have shape \[3, 64\]": {"residual": x[0]},
    }.items():
        with pytest.raises((TypeError, ValueError), match=message):
            pytk.rms_norm_quantize(**usual | changes)
