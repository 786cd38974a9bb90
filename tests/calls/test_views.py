"""Any view works, and nothing outside `out` is written."""

import oracle
import pytest
import torch
from inputs import E4M3, OUT_TYPES, Guarded, powers_of_two, ternary

import pytk


@pytest.mark.parametrize("viewed", ["x", "w", "out", "x w out"])
def test_views_into_larger_buffers(device, viewed):
    def operand(name):
        parent = ternary(1024, 1024, device=device)
        return parent[256:768, 256:768] if name in viewed.split() else parent[:512, :512].contiguous()

    x, w = operand("x"), operand("w")
    guarded = Guarded(512, 512, device=device, pitch=1024 if "out" in viewed else 512)
    assert not pytk.explain(pytk.fp8_gemm, x, w, guarded.out).copies
    oracle.assert_exact(pytk.fp8_gemm(x, w, guarded.out), x, w)
    guarded.assert_untouched_outside()


@pytest.mark.parametrize("m", [3, 400])
@pytest.mark.parametrize("shifted", ["x", "w", "out", "x_scale", "w_scale", "bias"])
def test_a_storage_offset_of_one_element(device, shifted, m):
    given = {"x": ternary(m, 256, device=device), "w": ternary(384, 256, device=device)}
    given |= {"x_scale": powers_of_two(m, 1, device=device), "w_scale": powers_of_two(384, 1, device=device)}
    given["bias"] = powers_of_two(384, device=device, dtype=torch.bfloat16)
    if shifted in given:
        tensor = given[shifted]
        given[shifted] = tensor.new_empty(tensor.numel() + 1)[1:].view(tensor.shape).copy_(tensor)
    guarded = Guarded(m, 384, device=device, offset=shifted == "out")
    oracle.assert_exact(pytk.fp8_gemm(out=guarded.out, **given), **given)
    guarded.assert_untouched_outside()


@pytest.mark.parametrize("dtype", OUT_TYPES)
@pytest.mark.parametrize("n", [1, 255, 1001, 1028])
def test_rows_that_end_inside_a_16_byte_piece(device, n, dtype):
    x, w = ternary(1500, 48, device=device), ternary(n, 48, device=device)
    for pitch in (None, n):
        guarded = Guarded(1500, n, device=device, dtype=dtype, pitch=pitch)
        oracle.assert_exact(pytk.fp8_gemm(x, w, guarded.out), x, w)
        guarded.assert_untouched_outside()


@pytest.mark.parametrize("k", [1, 15, 129, 1000])
def test_a_ragged_k_never_reads_what_follows_a_row(device, k):
    def operand(rows):
        parent = torch.full((rows, 1024), torch.nan).to(E4M3).to(device)
        return parent[:, :k].copy_(ternary(rows, k, device=device))

    x, w = operand(140), operand(270)
    oracle.assert_exact(pytk.fp8_gemm(x, w, out_dtype=torch.float32), x, w)


VIEWS = {
    "transposed": lambda make, rows, k: make(k, rows).T,
    "every other row": lambda make, rows, k: make(2 * rows, k)[::2],
    "every other column": lambda make, rows, k: make(rows, 2 * k)[:, ::2],
    "one row repeated": lambda make, rows, k: make(1, k).expand(rows, k),
    "one column repeated": lambda make, rows, k: make(rows, 1).expand(rows, k),
    "sliding windows": lambda make, rows, k: make(16 * rows + k).as_strided((rows, k), (16, 1)),
}


@pytest.mark.parametrize("dtype", [E4M3, torch.float16])
@pytest.mark.parametrize("view", VIEWS)
def test_strided_inputs(device, view, dtype):
    def make(*shape):
        return ternary(*shape, device=device, dtype=dtype)

    for x, w in [
        (VIEWS[view](make, 200, 160), make(136, 160)),
        (make(200, 160), VIEWS[view](make, 136, 160)),
    ]:
        oracle.assert_exact(pytk.gemm(x, w), x, w)


@pytest.mark.parametrize("m", [5, 900])
def test_strided_outputs(device, m):
    x, w = ternary(m, 64, device=device), ternary(700, 64, device=device)
    transposed = Guarded(700, m, device=device, dtype=torch.bfloat16)
    oracle.assert_exact(pytk.fp8_gemm(x, w, transposed.out.T), x, w)
    transposed.assert_untouched_outside()
    parent = torch.zeros(m, 1400, device=device)
    oracle.assert_exact(pytk.fp8_gemm(x, w, parent[:, ::2]), x, w)
    assert not parent[:, 1::2].any()


@pytest.mark.parametrize("rows", [2, 100])
def test_leading_dimensions_that_do_not_fold(device, rows):
    x, w = ternary(3, 128, 64, device=device)[:, :rows], ternary(40, 64, device=device)
    x_scale, parent = powers_of_two(3, rows, 1, device=device), torch.zeros(3, 130, 40, device=device)
    for form in (x_scale, x_scale.flatten()):
        for out in (None, parent[:, :rows], torch.empty(rows, 3, 40, device=device).transpose(0, 1)):
            oracle.assert_exact(pytk.fp8_gemm(x, w, out, x_scale=form), x, w, x_scale=x_scale)
    assert not parent[:, rows:].any()


def test_one_matrix_expanded_over_a_batch(device):
    x, w = ternary(4, 70, 96, device=device), ternary(4, 50, 96, device=device)
    for left, right in [(x[:1].expand_as(x), w), (x, w[:1].expand_as(w))]:
        oracle.assert_exact(pytk.fp8_gemm(left, right), left, right)


def test_out_may_interleave_with_an_input(device):
    buffer = ternary(64, 256, device=device)
    x, out, w = buffer[:, :128], buffer[:, 128:], ternary(128, 128, device=device)
    oracle.assert_exact(pytk.fp8_gemm(x, w, out), x, w)


def test_lazily_negated_views(device):
    x, w = (
        ternary(20, 32, device=device, dtype=torch.float16),
        ternary(24, 32, device=device, dtype=torch.float16),
    )
    scale = torch.complex(torch.ones(20, 1, device=device), powers_of_two(20, 1, device=device)).conj().imag
    assert scale.is_neg()
    out = torch._neg_view(torch.empty(20, 24, device=device))
    pytk.gemm(torch._neg_view(x), w, out, x_scale=scale)
    oracle.assert_exact(out.resolve_neg(), -x, w, x_scale=scale.resolve_neg())
