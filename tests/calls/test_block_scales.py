"""Group (1 x 128) and block (128 x 128) scales, always varied."""

import itertools

import oracle
import pytest
import torch
from inputs import E4M3, E5M2, SCALE_TYPES, Guarded, bits, full, make_scale, normal, powers_of_two, ternary

import pytk

KINDS = list(itertools.product(["tensor", "row", "group"], ["tensor", "row", "group", "block"]))


def test_quadrants(device):
    ones = full(1, 256, 256, device=device)
    x_scale = torch.tensor([2.0, 4.0], device=device).repeat_interleave(128)[:, None].repeat(1, 2)
    w_scale = torch.tensor([[1.0, 1.0], [2.0, 2.0]], device=device)
    out = pytk.fp8_gemm(ones, ones, x_scale=x_scale, w_scale=w_scale, out_dtype=torch.float32)
    assert torch.equal(
        out.cpu(), torch.kron(torch.tensor([[512.0, 1024], [1024, 2048]]), torch.ones(128, 128))
    )


@pytest.mark.parametrize("scale_type", SCALE_TYPES)
@pytest.mark.parametrize(("x_kind", "w_kind"), KINDS)
@pytest.mark.parametrize("m", [3, 517])
def test_every_mix_of_kinds_with_partial_edge_blocks(device, m, x_kind, w_kind, scale_type):
    x, w = ternary(m, 656, device=device), ternary(300, 656, device=device)
    given = {"x_scale": make_scale(x, x_kind, scale_type), "w_scale": make_scale(w, w_kind, scale_type)}
    given["bias"] = torch.randint(-4, 5, (300,), device=device).float()
    guarded = Guarded(m, 300, device=device)
    oracle.assert_exact(pytk.fp8_gemm(x, w, guarded.out, **given), x, w, **given)
    guarded.assert_untouched_outside()


@pytest.mark.parametrize("k", [16, 128, 129, 1000])
def test_scale_layouts_batches_and_short_k(device, k):
    x, w = ternary(3, 70, k, device=device, dtype=E5M2), ternary(3, 200, k, device=device)
    x_scale, w_scale = make_scale(x, "group"), make_scale(w, "block")
    for transposed in (False, True):
        scales = [scale.mT.contiguous().mT if transposed else scale for scale in (x_scale, w_scale)]
        out = pytk.fp8_gemm(x, w, x_scale=scales[0], w_scale=scales[1], out_dtype=torch.float32)
        oracle.assert_exact(out, x, w, x_scale=x_scale, w_scale=w_scale)
    for form in (x_scale, x_scale.flatten(0, 1)):
        out = pytk.fp8_gemm(
            x, w[0], x_scale=form, w_scale=w_scale[0], out_dtype=torch.float32, fast_accum=True
        )
        oracle.assert_exact(out, x, w[0], x_scale=x_scale, w_scale=w_scale[0])


@pytest.mark.parametrize("kind", ["row", "block"])
def test_a_keyword_settles_a_shape_with_two_meanings(device, kind):
    x, w = ternary(5, 8192, device=device), ternary(64, 8192, device=device)
    given = powers_of_two(1, 64, device=device)
    meant = given.T if kind == "row" else given.expand(64, 64)
    with pytest.raises(ValueError, match=f'w_granularity="{kind}"'):
        pytk.fp8_gemm(x, w, w_scale=given)
    for call in pytk.fp8_gemm, pytk.gemm, torch.compile(pytk.gemm, fullgraph=True, backend="aot_eager"):
        out = call(x, w, w_scale=given, w_granularity=kind, out_dtype=torch.float32)
        oracle.assert_exact(out, x, w, w_scale=meant)
    offsets = torch.tensor([5], dtype=torch.int32, device=device)
    options = {"w_scale": given[None], "w_granularity": kind, "out_dtype": torch.float32}
    assert torch.equal(pytk.grouped_gemm(x, w[None], offsets, **options), out)
    assert pytk.explain(pytk.gemm, x, w, w_scale=given, w_granularity=kind).path
    values = oracle.values(pytk.dequantize(w, given, granularity=kind))
    assert (values == oracle.values(w) * oracle.full_scale(meant, w)).all()


def test_a_keyword_that_the_shape_contradicts_is_an_error():
    x, w, rows = ternary(5, 512, device="cpu"), ternary(8, 512, device="cpu"), torch.ones(8, 1)
    for options, message in [
        ({"w_granularity": "block"}, r"w_scale has shape \[8, 1\].*block \[1, 4\]"),
        ({"w_granularity": "channel"}, "w_granularity must be one of"),
        ({"x_granularity": "block"}, "x_granularity cannot be"),
    ]:
        with pytest.raises(ValueError, match=message):
            pytk.fp8_gemm(x, w, w_scale=rows, **options)


def test_k_of_zero(device):
    x, w = ternary(5, 0, device=device), ternary(200, 0, device=device)
    assert not pytk.fp8_gemm(x, w, x_scale=make_scale(x, "group"), w_scale=make_scale(w, "block")).any()


def test_batch_invariant_rows_keep_their_bits(device):
    k, n = (3000, 1100) if device == "cuda" else (272, 136)
    x, x_scale = pytk.quantize(torch.randn(1024, k, device=device), E4M3, "group")
    w, w_scale = pytk.quantize(torch.randn(n, k, device=device), E4M3, "block")
    options = {"w_scale": w_scale, "out_dtype": torch.float32, "batch_invariant": True}
    rows = [pytk.fp8_gemm(x[-m:], w, x_scale=x_scale[-m:], **options)[-1] for m in (1, 2, 17, 33, 257, 1024)]
    assert all(torch.equal(bits(row), bits(rows[0])) for row in rows)


def test_only_fp8_takes_them():
    x = normal(8, 256, device="cpu", dtype=torch.int8)
    with pytest.raises(ValueError, match="x_scale has the shape of group scales, which need FP8"):
        pytk.gemm(x, x, x_scale=torch.ones(8, 2))
