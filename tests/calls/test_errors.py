"""Misuse raises an error that names the argument, leaves `out` alone, and harms no later call."""

import oracle
import pytest
import torch
from inputs import E4M3, ternary

import pytk


def zeros(*shape, dtype=torch.float32):
    return lambda given: torch.zeros(shape, device=given["x"].device).to(dtype)


def freed(name):
    def make(given):
        tensor = given[name].repeat(2, 1)[len(given[name]) :]
        tensor.untyped_storage().resize_(0)
        return tensor

    return make


# x is [32, 256], w is [48, 256] and out is [32, 48].
MISUSES = [
    ("x", None, TypeError, "x must be a torch.Tensor; got NoneType"),
    ("w", [[1.0]], TypeError, "w must be a torch.Tensor; got list"),
    ("out", 3, TypeError, "out must be a torch.Tensor; got int"),
    ("x", zeros(32, 256, dtype=torch.int8), TypeError, "x must be .*e4m3.*got torch.int8"),
    ("w", zeros(48, 256, dtype=torch.uint8), TypeError, "w must be .*got torch.uint8"),
    ("w", zeros(48, 256, dtype=torch.float8_e4m3fnuz), TypeError, "w must be .*got torch.float8_e4m3fnuz"),
    ("x", lambda given: given["x"].float().to_sparse(), TypeError, "x must be a dense tensor"),
    ("x", zeros(dtype=E4M3), ValueError, "x must be .*no dimensions"),
    ("x", zeros(*[1] * 16, 256, dtype=E4M3), ValueError, "x has 17 dimensions"),
    ("w", zeros(256, dtype=E4M3), ValueError, r"w must be \[N, K\].*\[256\]"),
    ("w", zeros(48, 128, dtype=E4M3), ValueError, "x has K = 256.*w has K = 128"),
    ("w", zeros(256, 48, dtype=E4M3), ValueError, "pass w.mT"),
    ("w", zeros(2, 48, 256, dtype=E4M3), ValueError, r"x must be \[L, M, K\] with L = 2"),
    ("w", lambda given: given["w"].to("meta"), ValueError, "w is on meta"),
    ("x", lambda given: given["x"][:1].expand(2**31, 256), ValueError, "too large"),
    ("x", freed("x"), ValueError, "x has no memory"),
    ("w", freed("w"), ValueError, "w has no memory"),
    ("out", zeros(48, 32), ValueError, r"out must have shape \[32, 48\]; got \[48, 32\]"),
    ("out", zeros(32, 48, dtype=torch.float64), TypeError, "out must be .*got torch.float64"),
    ("out", zeros(32, 48, dtype=torch.int32), TypeError, "out must be .*got torch.int32"),
    ("out", lambda given: given["out"].as_strided((32, 48), (0, 1)), ValueError, "out overlaps itself"),
    ("out", lambda given: given["out"].as_strided((32, 48), (47, 1)), ValueError, "out overlaps itself"),
    ("out", lambda given: given["x"][:, :48], ValueError, "out overlaps x"),
    ("out", lambda given: given["w"][16:, 100:148], ValueError, "out overlaps w"),
    ("out", lambda given: given["out"].clone().requires_grad_(), ValueError, "out is a leaf"),
    ("bias", lambda given: given["out"][3], ValueError, "out overlaps bias"),
    ("x_scale", lambda given: given["out"][:, 5], ValueError, "out overlaps x_scale"),
    ("x_scale", zeros(31), ValueError, r"x_scale has shape \[31\].*\[32\]"),
    ("x_scale", zeros(1, 32), ValueError, r"x_scale has shape \[1, 32\]"),
    ("w_scale", zeros(32), ValueError, r"w_scale has shape \[32\].*\[48\]"),
    ("w_scale", zeros(48, dtype=torch.float64), TypeError, "w_scale must be .*got torch.float64"),
    ("x_scale", "2", TypeError, "x_scale must be a number"),
    ("x_scale", True, TypeError, "x_scale must be a number"),
    ("w_scale", 1j, TypeError, "w_scale must be a number"),
    ("w_scale", 1e39, ValueError, "w_scale .*float32's range"),
    ("out_scale", 10**400, ValueError, "out_scale .*float32's range"),
    ("out_scale", zeros(48), ValueError, "out_scale must have one element"),
    ("bias", zeros(32), ValueError, r"bias has shape \[32\].*\[48\]"),
    ("bias", 1.0, TypeError, "bias must be a torch.Tensor"),
    ("out_dtype", torch.bfloat16, TypeError, "out is torch.float32 but out_dtype is torch.bfloat16"),
    ("out_dtype", torch.float64, TypeError, "out_dtype must be .*got torch.float64"),
    ("out_dtype", "bf16", TypeError, "out_dtype must be a torch.dtype"),
    ("fast_accum", "no", TypeError, "fast_accum must be True or False"),
    ("batch_invariant", None, TypeError, "batch_invariant must be True or False"),
    ("max_sms", 0, ValueError, "max_sms must be at least 1"),
    ("max_sms", 1.5, TypeError, "max_sms must be an int"),
]


@pytest.mark.parametrize(("name", "wrong", "error", "message"), MISUSES, ids=[case[3] for case in MISUSES])
def test_misuse(device, name, wrong, error, message):
    x, w = ternary(32, 256, device=device), ternary(48, 256, device=device)
    given = {"x": x, "w": w, "out": torch.full((32, 48), 7.0, device=device)}
    with pytest.raises(error, match=message):
        pytk.fp8_gemm(**{**given, name: wrong(given) if callable(wrong) else wrong})
    assert bool((given["out"] == 7).all())
    oracle.assert_exact(pytk.fp8_gemm(**given), x, w)


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["x_scale", "w_scale", "out_scale", "bias", "w", "out"])
def test_a_cpu_tensor_among_cuda_ones(name):
    given = {"x": ternary(16, 32, device="cuda"), "w": ternary(16, 32, device="cuda")}
    wrong = {"w": given["w"].cpu(), "out": torch.empty(16, 16), "bias": torch.ones(16)}.get(
        name, torch.ones(())
    )
    with pytest.raises(ValueError, match=f"{name} is on cpu; it must be on x's device, cuda:0"):
        pytk.fp8_gemm(**{**given, name: wrong})
    oracle.assert_exact(pytk.fp8_gemm(**given), **given)


def test_a_shape_with_two_meanings_names_both():
    x, w = ternary(8, 512, device="cpu"), ternary(4, 512, device="cpu")
    with pytest.raises(ValueError, match=r"w_scale has shape \[1, 4\], which could mean row .* or block"):
        pytk.fp8_gemm(x, w, w_scale=torch.ones(1, 4))
    with pytest.raises(ValueError, match=r"x_scale has shape \[4\], which could mean row .* or per-batch"):
        pytk.fp8_gemm(w.expand(4, 4, 512), x.expand(4, 8, 512), x_scale=torch.ones(4))


def test_the_pybind11_function_checks_too(device):
    x, out = ternary(16, 32, device=device), torch.empty(16, 16, device=device)
    for arguments in [(x, x, None), (x.float(), x, out), (x, "w", out), (x, x)]:
        with pytest.raises(TypeError):
            pytk._C.fp8_gemm(*arguments)
    with pytest.raises(ValueError, match="out must have shape"):
        pytk._C.fp8_gemm(x, x, out[:8])


def test_gemm_refuses_what_it_cannot_do_exactly():
    def int8(*shape):
        return torch.zeros(shape, dtype=torch.int8)

    with pytest.raises(ValueError, match=r"K = 131072; int8 sums could overflow int32 beyond K = 131071"):
        pytk.gemm(int8(1, 131072), int8(1, 131072))
    with pytest.raises(TypeError, match=r"out_dtype is torch.int32.*takes no x_scale"):
        pytk.gemm(int8(4, 16), int8(4, 16), x_scale=2.0, out_dtype=torch.int32)
    with pytest.raises(TypeError, match=r"x is torch.float16 and w is torch.bfloat16"):
        pytk.gemm(int8(4, 16).half(), int8(4, 16).bfloat16())
    with pytest.raises(TypeError, match=r"x must be FP8.*got torch.float32"):
        pytk.gemm(int8(4, 16).float(), int8(4, 16).float())
