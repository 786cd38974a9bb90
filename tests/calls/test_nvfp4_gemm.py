"""nvfp4_gemm and nvfp4_gemv against the oracle."""

import nvfp4_oracle
import oracle
import pytest
import torch
from inputs import E4M3, Guarded, powers_of_two, ternary
from nvfp4_oracle import Operand, blocked

import pytk

FP4 = torch.float4_e2m1fn_x2
X_KINDS = [torch.float16, torch.bfloat16, "linear", "blocked"]
W_KINDS = ["linear", "blocked", "prepacked"]


def weights(w, kind, padding=0x7F):
    if kind == "prepacked":
        return {"w": pytk.pack_nvfp4(*w)}
    return {"w": w.codes, "w_scale": w.scale if kind == "linear" else blocked(w.scale, padding)}


def activations(kind, *shape, device, padding=0x7F):
    """The arguments and their values."""
    if isinstance(kind, torch.dtype):
        x = ternary(*shape, device=device, dtype=kind)
        return {"x": x}, x
    x = Operand.random(*shape, device=device, scales=(0.5, 1))
    return {"x": x.codes, "x_scale": x.scale if kind == "linear" else blocked(x.scale, padding)}, x.values()


def every_code_with_every_scale(device, scale_codes):
    """Row (scale, shift) has code (k + shift) % 16 at k, so each code meets each place in a block."""
    nibbles = (torch.arange(16)[:, None] + torch.arange(64)) % 16
    codes = (nibbles[:, 0::2] | nibbles[:, 1::2] << 4).to(torch.uint8).repeat(len(scale_codes), 1)
    scale = torch.tensor(scale_codes, dtype=torch.uint8).repeat_interleave(16)[:, None].repeat(1, 4)
    return Operand(codes.to(device), scale.view(E4M3).to(device))


FINITE_SCALES = [code for code in range(256) if code & 127 != 127]


def packed_identity(device):
    codes = torch.zeros(64, 32, dtype=torch.uint8)
    codes[torch.arange(64), torch.arange(64) // 2] = torch.tensor([0x02, 0x20], dtype=torch.uint8).repeat(32)
    return Operand(codes.to(device), torch.ones(64, 4, device=device).to(E4M3))


@pytest.mark.parametrize("w_kind", W_KINDS)
def test_every_code_with_every_scale(device, w_kind):
    w, eye = every_code_with_every_scale(device, FINITE_SCALES), packed_identity(device)
    options = {"out_dtype": torch.float32}
    for x in ({"x": eye.values().to(device, half)} for half in X_KINDS[:2]):
        assert torch.equal(pytk.nvfp4_gemm(**x, **weights(w, w_kind), **options).cpu().double(), w.values().T)
    as_w = pytk.nvfp4_gemm(eye.codes, x_scale=eye.scale, **weights(w, w_kind), **options)
    as_x = pytk.nvfp4_gemm(w.codes, x_scale=w.scale, **weights(eye, w_kind), **options)
    assert torch.equal(as_w.cpu().double(), w.values().T) and torch.equal(as_x.cpu().double(), w.values())


def test_gemv_of_every_code_with_every_scale(device):
    a, eye = every_code_with_every_scale(device, FINITE_SCALES), packed_identity(device)
    batched = {
        "a": a.codes.expand(64, -1, -1),
        "a_scale": a.scale.expand(64, -1, -1),
        "out_dtype": torch.float32,
    }
    vectors = [{"b": eye.values().to(device, half)} for half in X_KINDS[:2]]
    for b in (*vectors, {"b": eye.codes, "b_scale": eye.scale}):
        assert torch.equal(pytk.nvfp4_gemv(**batched, **b).cpu().double(), a.values().T)
    eyes = {"a": eye.codes.expand(len(a.codes), -1, -1), "a_scale": eye.scale.expand(len(a.codes), -1, -1)}
    out = pytk.nvfp4_gemv(**eyes, b=a.codes, b_scale=a.scale, out_dtype=torch.float32)
    assert torch.equal(out.cpu().double(), a.values())


@pytest.mark.parametrize("w_kind", W_KINDS)
@pytest.mark.parametrize("x_kind", X_KINDS, ids=str)
@pytest.mark.parametrize(("n", "k"), [(464, 2688), (232, 2688), (2688, 464), (1, 16), (129, 272)])
def test_ragged_shapes(device, x_kind, w_kind, n, k):
    w, (x, values) = Operand.random(n, k, device=device), activations(x_kind, 35, k, device=device)
    guarded = Guarded(35, n, device=device)
    assert pytk.nvfp4_gemm(**x, **weights(w, w_kind), out=guarded.out) is guarded.out
    oracle.assert_exact(guarded.out, values, w.values())
    guarded.assert_untouched_outside()


@pytest.mark.parametrize("padding", [0x00, 0x7E, 0x7F])
def test_the_padding_of_blocked_scales_is_ignored(device, padding):
    w, (x, values) = (
        Operand.random(70, 208, device=device),
        activations("blocked", 3, 208, device=device, padding=padding),
    )
    oracle.assert_exact(pytk.nvfp4_gemm(**x, **weights(w, "blocked", padding)), values, w.values())
    b = Operand.random(1, 208, device=device)
    out = pytk.nvfp4_gemv(
        w.codes, b.codes, a_scale=blocked(w.scale, padding), b_scale=blocked(b.scale, padding)
    )
    oracle.assert_exact(out[None], b.values(), w.values())


def test_multiplying_and_dividing_global_scales_agree_in_both_layouts(device):
    w, x = Operand.random(200, 512, device=device), ternary(5, 512, device=device, dtype=torch.bfloat16)
    multiplier, divisor = torch.tensor(2.0**-7, device=device), torch.tensor([2.0**7], device=device)
    for kind in ("linear", "blocked"):
        for factor in (multiplier, 1 / divisor):
            out = pytk.nvfp4_gemm(x, **weights(w, kind), global_scale=factor)
            oracle.assert_exact(out, x, w.values(), w_scale=multiplier)


@pytest.mark.parametrize("w_kind", W_KINDS)
def test_a_nan_scale_reaches_its_own_outputs_only(device, w_kind):
    w, x = Operand.random(40, 256, device=device), Operand.random(6, 256, device=device)
    w.scale.view(torch.uint8)[7, 5], x.scale.view(torch.uint8)[2, 15] = 0x7F, 0xFF
    oracle.assert_exact(
        pytk.nvfp4_gemm(x.codes, x_scale=x.scale, **weights(w, w_kind)), x.values(), w.values()
    )
    wide = ternary(6, 256, device=device, dtype=torch.bfloat16)
    oracle.assert_exact(pytk.nvfp4_gemm(wide, **weights(w, w_kind)), wide, w.values())
    oracle.assert_exact(pytk.nvfp4_gemv(w.codes, wide[0], a_scale=w.scale)[None], wide[:1], w.values())


def test_default_types_and_torchs_fp4_type(device):
    w, x = Operand.random(24, 80, device=device), Operand.random(3, 80, device=device)
    out = pytk.nvfp4_gemm(x.codes.view(FP4), w.codes.view(FP4), x_scale=x.scale, w_scale=w.scale)
    oracle.assert_exact(out, x.values(), w.values())
    assert out.dtype == torch.float16
    for half in X_KINDS[:2]:
        wide = ternary(80, device=device, dtype=half)
        results = (
            pytk.nvfp4_gemm(wide, w.codes, w_scale=w.scale),
            pytk.nvfp4_gemv(w.codes, wide, a_scale=w.scale),
        )
        assert [(result.dtype, result.shape) for result in results] == [(half, (24,))] * 2


@pytest.mark.parametrize("w_kind", W_KINDS)
@pytest.mark.parametrize("x_kind", X_KINDS[1:], ids=str)
@pytest.mark.parametrize(("m", "n", "k"), [(0, 32, 64), (4, 0, 64), (4, 32, 0)])
def test_empty_sizes(device, x_kind, w_kind, m, n, k):
    w, (x, _) = Operand.random(n, k, device=device), activations(x_kind, m, k, device=device)
    bias = powers_of_two(n, device=device)
    out = pytk.nvfp4_gemm(**x, **weights(w, w_kind), bias=bias, out_dtype=torch.float32)
    assert torch.equal(out, bias.expand(m, n))


def test_batch_invariance(device):
    w = pytk.pack_nvfp4(*pytk.quantize_nvfp4(torch.randn(256, 2048, device=device))[:2])
    x = torch.randn(257, 2048, device=device, dtype=torch.bfloat16)
    rows = [
        pytk.nvfp4_gemm(x[:m], w, batch_invariant=True, out_dtype=torch.float32)[0] for m in (1, 17, 33, 257)
    ]
    assert all(torch.equal(row, rows[0]) for row in rows)


def test_compiled(device):
    def both(x, w, packed, out):
        pytk.nvfp4_gemm(x, packed, out, global_scale=0.5)
        codes, scale, factor = pytk.quantize_nvfp4(x)
        return (
            pytk.nvfp4_gemm(codes, w.codes, x_scale=scale, w_scale=w.scale, global_scale=factor),
            pytk.nvfp4_gemv(w.codes, x[0], a_scale=w.scale),
            pytk.dequantize_nvfp4(codes, scale, factor),
        )

    torch._dynamo.reset()
    compiled = torch.compile(
        both, fullgraph=True, dynamic=True, backend="inductor" if device == "cuda" else "aot_eager"
    )
    w = Operand.random(40, 96, device=device)
    for m in (3, 17):
        x, out = ternary(m, 96, device=device, dtype=torch.bfloat16), torch.empty(m, 40, device=device)
        arguments = x, w, pytk.pack_nvfp4(*w)
        assert all(map(torch.equal, compiled(*arguments, out), both(*arguments, out.clone())))
        oracle.assert_exact(out, x, w.values(), w_scale=0.5)


@pytest.mark.parametrize("half", X_KINDS[:2], ids=str)
def test_autocast_changes_nothing(device, half):
    w, x = Operand.random(8, 32, device=device), ternary(2, 32, device=device, dtype=half)
    with torch.autocast(device):
        out = pytk.nvfp4_gemm(x, pytk.pack_nvfp4(*w))
        again = pytk.dequantize_nvfp4(*pytk.quantize_nvfp4(x), dtype=half)
    oracle.assert_exact(out, x, w.values())
    assert out.dtype == half and torch.equal(again, x)


def test_backward_raises(device):
    w, x = (
        Operand.random(8, 32, device=device),
        ternary(2, 32, device=device, dtype=torch.bfloat16).requires_grad_(),
    )
    for out in pytk.nvfp4_gemm(x, pytk.pack_nvfp4(*w)), pytk.nvfp4_gemv(w.codes, x[0], a_scale=w.scale):
        with pytest.raises(RuntimeError, match="has no gradient"):
            out.sum().backward()


def zeros(*shape, dtype=torch.uint8):
    return torch.zeros(shape, dtype=dtype)


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"w": zeros(8, 116), "x": zeros(4, 232).half()}, ValueError, "K = 232.*group of 16"),
        ({"w": zeros(8, 32).half()}, TypeError, "w must be packed e2m1"),
        ({"w": zeros(8, 1).expand(8, 2**29)}, ValueError, "K must be at most 1000000000"),
        ({"w": zeros(32)}, ValueError, r"w must be \[N, K/2\]"),
        ({"w": zeros(2, 8, 32)}, ValueError, r"x must be \[2, M, K\]"),
        ({"w_scale": None}, TypeError, "needs w_scale"),
        ({"w_scale": 2.0}, TypeError, "w_scale must be a torch.Tensor"),
        ({"w_scale": zeros(8, 4).float()}, TypeError, "w_scale must be torch.float8_e4m3fn"),
        ({"w_scale": zeros(4, 8, dtype=E4M3)}, ValueError, r"w_scale has shape \[4, 8\].*\[8, 4\].*\[512\]"),
        ({"w_scale": zeros(8, 4, dtype=E4M3).to("meta")}, ValueError, "w_scale is on meta"),
        ({"w": pytk.pack_nvfp4(zeros(8, 32), zeros(8, 4, dtype=E4M3))}, TypeError, "w_scale must be None"),
        ({"x": zeros(4, 64).float()}, TypeError, "x must be torch.float16"),
        ({"x": zeros(4, 32).half()}, ValueError, "x has K = 32.*w has K = 64"),
        ({"x": zeros(4, 32)}, TypeError, "needs x_scale"),
        ({"x_scale": zeros(4, 4, dtype=E4M3)}, TypeError, "x_scale is only for a packed x"),
        ({"global_scale": torch.ones(3)}, ValueError, r"global_scale has shape \[3\]"),
        ({"bias": torch.ones(3)}, ValueError, "bias has shape"),
        ({"out_dtype": torch.uint8}, TypeError, "out_dtype"),
    ],
)
def test_gemm_misuse(change, error, message):
    out = torch.ones(4, 8)
    given = {"x": zeros(4, 64).half(), "w": zeros(8, 32), "w_scale": zeros(8, 4, dtype=E4M3), "out": out}
    with pytest.raises(error, match=message):
        pytk.nvfp4_gemm(**given | change)
    assert bool((out == 1).all()) and not pytk.nvfp4_gemm(**given).any()


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"a": zeros(2, 8, 12)}, ValueError, "a has K = 24.*group of 16"),
        ({"b": zeros(3, 32)}, ValueError, r"b must be \[2, K/2\]"),
        ({"b": zeros(2, 2, 32)}, ValueError, r"b must be \[2, K/2\]"),
        ({"b_scale": None}, TypeError, "needs b_scale"),
        ({"a_scale": zeros(8, 4, dtype=E4M3)}, ValueError, "a_scale has shape"),
        ({"out": torch.ones(8, 2)}, ValueError, r"out must have shape \[2, 8\]"),
        ({"a": pytk.pack_nvfp4(zeros(8, 32), zeros(8, 4, dtype=E4M3))}, TypeError, "standard layout"),
    ],
)
def test_gemv_misuse(change, error, message):
    given = {
        "a": zeros(2, 8, 32),
        "b": zeros(2, 32),
        "a_scale": zeros(2, 8, 4, dtype=E4M3),
        "b_scale": zeros(2, 4, dtype=E4M3),
    }
    with pytest.raises(error, match=message):
        pytk.nvfp4_gemv(**given | change)
    assert pytk.nvfp4_gemv(**given).shape == (2, 8)


def test_out_may_not_overlap_the_scales(device):
    w = Operand.random(8, 512, device=device)
    x = ternary(8, 512, device=device, dtype=torch.float16)
    with pytest.raises(ValueError, match="out overlaps w_scale"):
        pytk.nvfp4_gemm(x, w.codes, w.scale.view(torch.float32), w_scale=w.scale)


def test_explain_names_the_kernel_and_the_copies():
    w, x = Operand.random(464, 2688, device="meta"), torch.empty(3, 2688, dtype=torch.float16, device="meta")
    plan = pytk.explain(pytk.nvfp4_gemm, x, w.codes, w_scale=w.scale)
    assert "nvfp4" in plan.kernel and list(plan.copies) == ["w_scale"]
    assert pytk.explain(pytk.nvfp4_gemm, x, w.codes, w_scale=pytk.to_blocked_scales(w.scale)).copies == {}
    assert pytk.explain(pytk.nvfp4_gemm, x, pytk.pack_nvfp4(*w)).copies == {}
    a = Operand.random(9, 48, device="meta")
    plan = pytk.explain(pytk.nvfp4_gemv, a.codes, a.codes[1], a_scale=a.scale, b_scale=a.scale[1])
    assert plan.copies == {} and plan.kernel in str(plan) and plan.grid == 2


def test_the_oracle_reads_the_low_nibble_first():
    values = nvfp4_oracle.decode(torch.tensor([0xF1] * 8, dtype=torch.uint8), torch.tensor([2.0]).to(E4M3))
    assert values[:2].tolist() == [1, -12]
