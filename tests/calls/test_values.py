"""Results on the shapes and values where GEMM libraries have been reported wrong."""

import itertools

import numpy as np
import oracle
import pytest
import torch
from inputs import (
    E4M3,
    E5M2,
    OUT_TYPES,
    SCALE_TYPES,
    Guarded,
    assert_runs,
    bits,
    full,
    normal,
    powers_of_two,
    ternary,
)

import pytk


def test_first_calls_of_a_fresh_process(device):
    assert_runs(f"""
        import torch, pytk
        from inputs import E4M3, Guarded, full
        for m, n, k in (128, 256, 128), (16, 16, 16), (144, 272, 144):
            guarded = Guarded(m, n, device="{device}", dtype=E4M3)
            x, w = full(1, m, k, device="{device}"), full(1, n, k, device="{device}")
            assert pytk._C.fp8_gemm(x, w, guarded.out) is guarded.out
            assert bool((guarded.out.float() == k).all())
            guarded.assert_untouched_outside()
    """)


@pytest.mark.parametrize("fast_accum", [False, True])
@pytest.mark.parametrize(("m", "n", "k"), list(itertools.permutations((256, 512, 1024))))
def test_ternary_is_exact(device, m, n, k, fast_accum):
    x, w, guarded = ternary(m, k, device=device), ternary(n, k, device=device), Guarded(m, n, device=device)
    pytk.fp8_gemm(x, w, guarded.out, fast_accum=fast_accum)
    oracle.assert_exact(guarded.out, x, w)
    guarded.assert_untouched_outside()


@pytest.mark.parametrize("out_type", OUT_TYPES)
@pytest.mark.parametrize(("x_type", "w_type"), list(itertools.product((E4M3, E5M2), repeat=2)))
@pytest.mark.parametrize("m", [5, 333])
def test_every_pairing_of_types(device, m, x_type, w_type, out_type):
    x, w = normal(m, 272, device=device, dtype=x_type), normal(203, 272, device=device, dtype=w_type)
    guarded = Guarded(m, 203, device=device, dtype=out_type)
    pytk.fp8_gemm(x, w, guarded.out)
    oracle.assert_close(guarded.out, x, w)
    guarded.assert_untouched_outside()


@pytest.mark.parametrize(("x_type", "w_type"), list(itertools.product((E4M3, E5M2), repeat=2)))
def test_every_pair_of_codes(device, x_type, w_type):
    codes = torch.arange(256, dtype=torch.uint8, device=device)[:, None]
    x, w = codes.view(x_type), codes.view(w_type)
    oracle.assert_exact(pytk.fp8_gemm(x, w, out_dtype=torch.float32), x, w)


@pytest.mark.parametrize("dtype", [E4M3, torch.bfloat16, torch.int8])
@pytest.mark.parametrize(("m", "n", "k"), [(0, 256, 128), (128, 0, 128), (128, 256, 0), (0, 0, 0)])
def test_empty_dimensions(device, m, n, k, dtype):
    x, w = ternary(m, k, device=device, dtype=dtype), ternary(n, k, device=device, dtype=dtype)
    guarded, bias = Guarded(m, n, device=device), torch.randn(n, device=device)
    oracle.assert_exact(pytk.gemm(x, w, guarded.out), x, w)
    x_scale = powers_of_two(m, 1, device=device)
    oracle.assert_exact(pytk.gemm(x, w, guarded.out, x_scale=x_scale, bias=bias), x, w, bias=bias)
    guarded.assert_untouched_outside()
    assert pytk.gemm(x, w).shape == (m, n)


@pytest.mark.parametrize("m", [4, 600])
@pytest.mark.parametrize(("dtype", "scale", "largest"), [(E4M3, 1, 448), (E5M2, 256, 57344)])
def test_fp8_outputs_saturate_and_keep_nan(device, m, dtype, scale, largest):
    signs = torch.tensor([1.0, -1.0]).repeat(m // 2)[:, None]
    x, w, expected = signs.repeat(1, 1024), full(1, 300, 1024, device=device), largest * signs.repeat(1, 300)
    for _ in range(2):
        out = pytk.fp8_gemm(x.to(E4M3).to(device), w, out_dtype=dtype, out_scale=scale)
        np.testing.assert_array_equal(oracle.values(out), expected)
        x[2, 517] = expected[2] = torch.nan


@pytest.mark.parametrize("scale_type", SCALE_TYPES)
@pytest.mark.parametrize("m", [7, 700])
def test_each_argument_alone_changes_the_result(device, m, scale_type):
    x, w = ternary(m, 160, device=device), ternary(530, 160, device=device)

    def scale(*shape):
        return powers_of_two(*shape, device=device, dtype=scale_type) / 8

    bias = torch.randint(1, 9, (530,)).to(scale_type).to(device)
    choices = [
        (name, given) for name in ("x_scale", "w_scale", "out_scale") for given in (0.5, 3, -2.0, scale())
    ]
    choices += [
        ("x_scale", scale(m, 1)),
        ("w_scale", scale(530, 1)),
        ("bias", bias),
        ("x_scale", np.float32(4)),
    ]
    plain = pytk.fp8_gemm(x, w, out_dtype=torch.float32)
    for name, given in choices:
        out = pytk.fp8_gemm(x, w, out_dtype=torch.float32, **{name: given})
        oracle.assert_exact(out, x, w, **{name: given})
        assert not torch.equal(out, plain)


def test_bias_comes_before_out_scale_and_rounding_happens_once(device):
    # 256 + 1 is not a bf16 number, so rounding before the bias would lose the last 1 as well.
    x, w = full(1, 3, 257, device=device), full(1, 5, 257, device=device)
    out = pytk.fp8_gemm(x, w, bias=torch.ones(5, device=device), out_scale=0.5)
    assert out.dtype == torch.bfloat16
    assert out.tolist() == [[129.0] * 5] * 3


def test_equivalent_scale_shapes_agree(device):
    x, w = ternary(6, 50, 64, device=device), ternary(70, 64, device=device)
    x_scale, w_scale = powers_of_two(6, 50, 1, device=device), powers_of_two(70, 1, device=device)
    x_forms = [
        x_scale,
        x_scale[..., 0],
        x_scale.view(300),
        x_scale.view(300, 1),
        x_scale.repeat(1, 1, 3)[..., 1],
    ]
    x_forms.append(x_scale.transpose(0, 1).contiguous().transpose(0, 1))
    w_forms = [w_scale, w_scale[:, 0], w_scale.T, w_scale.repeat(1, 5)[:, 2]]
    for x_form, w_form in itertools.product(x_forms, w_forms):
        out = pytk.fp8_gemm(x, w, x_scale=x_form, w_scale=w_form)
        oracle.assert_exact(out, x, w, x_scale=x_scale, w_scale=w_scale)


@pytest.mark.parametrize("m", [9, 260])
def test_batches_with_their_own_scales_and_bias(device, m):
    x, w = ternary(3, m, 144, device=device), ternary(3, 150, 144, device=device)
    bias = torch.randint(-4, 5, (3, 1, 150), device=device).float()
    for x_shape, w_shape in [((3, m, 1), (3, 150, 1)), ((3, 1, 1), (150, 1)), ((m, 1), (3, 1, 1))]:
        scales = {
            "x_scale": powers_of_two(*x_shape, device=device),
            "w_scale": powers_of_two(*w_shape, device=device),
        }
        guarded = Guarded(3, m, 150, device=device)
        pytk.fp8_gemm(x, w, guarded.out, bias=bias[:, 0], **scales)
        oracle.assert_exact(guarded.out, x, w, bias=bias, **scales)
        guarded.assert_untouched_outside()


def test_a_vector_gives_a_vector(device):
    x, w = ternary(96, device=device), ternary(33, 96, device=device)
    oracle.assert_exact(pytk.fp8_gemm(x, w), x, w)


def test_the_default_is_accurate_on_long_one_signed_sums(device):
    x, w = torch.rand(40, 16384).to(E4M3).to(device), torch.rand(72, 16384).to(E4M3).to(device)
    oracle.assert_close(pytk.fp8_gemm(x, w, out_dtype=torch.float32), x, w)


@pytest.mark.parametrize("m", [1, 16, 17])
def test_int8_is_exact_in_int32(device, m):
    x, w = (normal(rows, 16, device=device, dtype=torch.int8) for rows in (m, 16))
    out = pytk.gemm(x, w)
    assert out.dtype == torch.int32
    oracle.assert_exact(out, x, w)


def test_int8_at_the_longest_k_does_not_overflow(device):
    x = full(-128, 3, 131071, device=device, dtype=torch.int8)
    x[1, 0] = -127  # makes the sum odd, which fp32 could not hold
    oracle.assert_exact(pytk.gemm(x, x), x, x)


@pytest.mark.parametrize(
    ("dtype", "options", "expected"),
    [
        (E5M2, {}, torch.bfloat16),
        (torch.float16, {}, torch.float16),
        (torch.bfloat16, {"x_scale": 2}, torch.bfloat16),
        (torch.int8, {}, torch.int32),
        (torch.int8, {"w_scale": 1.0}, torch.bfloat16),
    ],
)
def test_default_output_types(device, dtype, options, expected):
    x = ternary(8, 32, device=device, dtype=dtype)
    assert pytk.gemm(x, x, **options).dtype == expected


@pytest.mark.parametrize(
    ("dtype", "fast_accum"),
    [(E4M3, False), (E4M3, True), (torch.bfloat16, False), (torch.float16, False), (torch.int8, False)],
)
def test_batch_invariant_rows_keep_their_bits(device, dtype, fast_accum):
    k, n = (3000, 1100) if device == "cuda" else (208, 72)
    x, w = normal(1024, k, device=device, dtype=dtype), normal(n, k, device=device, dtype=dtype)
    x_scale = torch.rand(1024, device=device)
    options = {
        "w_scale": torch.rand(n, device=device),
        "bias": torch.randn(n, device=device),
        "out_scale": 0.3,
    }
    options |= {"out_dtype": torch.float32, "batch_invariant": True, "fast_accum": fast_accum}
    rows = [pytk.gemm(x[-m:], w, x_scale=x_scale[-m:], **options)[-1] for m in (1, 2, 17, 33, 257, 1024)]
    assert all(torch.equal(bits(row), bits(rows[0])) for row in rows)
