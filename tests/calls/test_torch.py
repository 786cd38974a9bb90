"""Living with torch: compilation, autograd, modes and subclasses."""

import oracle
import pytest
import torch
from inputs import E4M3, powers_of_two, ternary
from torch._subclasses import FakeTensorMode
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx

import pytk


@pytest.fixture
def compiled(device):
    torch._dynamo.reset()
    # Inductor's CPU back end takes half a minute to compile these few casts.
    backend = "inductor" if device == "cuda" else "aot_eager"
    return lambda fn, **options: torch.compile(fn, fullgraph=True, backend=backend, **options)


def test_compile_with_dynamic_m(device, compiled):
    def layer(x, weight, x_scale):
        w = weight.to(E4M3).T
        out = torch.empty(x.shape[0], w.shape[0], device=x.device)
        pytk.fp8_gemm(x, w, out, x_scale=x_scale, w_scale=0.5)
        return out + 1, pytk.fp8_gemm(x, w, fast_accum=True, max_sms=8)

    fn, weight = compiled(layer, dynamic=True), ternary(128, 96, device=device, dtype=torch.float32)
    for m in (1, 17, 256):
        x, x_scale = ternary(m, 128, device=device), powers_of_two(m, 1, device=device)
        shifted, allocated = fn(x, weight, x_scale)
        oracle.assert_exact(shifted, x, weight.T, x_scale=x_scale, w_scale=0.5, bias=1.0)
        oracle.assert_exact(allocated, x, weight.T)


def test_compiled_calls_write_a_view_and_check_their_arguments(device, compiled):
    fn = compiled(lambda x, w, out: pytk.gemm(x, w, out[:, 16:48]))
    x, w = (ternary(32, 64, device=device, dtype=torch.int8) for _ in range(2))
    out = torch.zeros(32, 64, dtype=torch.int32, device=device)
    oracle.assert_exact(fn(x, w, out), x, w)
    oracle.assert_exact(out[:, 16:48], x, w)
    with pytest.raises(ValueError, match="K = 64"):
        fn(x, w[:, :32], out)


@pytest.mark.parametrize("compiles", [False, True])
@pytest.mark.parametrize("gives_out", [False, True])
@pytest.mark.parametrize("name", ["x", "w_scale", "bias"])
def test_forward_works_and_backward_raises(device, compiled, name, gives_out, compiles):
    given = {name: ternary(16, 32, device=device, dtype=torch.bfloat16) for name in "xw"}
    given |= {"w_scale": powers_of_two(16, 1, device=device), "bias": powers_of_two(16, device=device)}
    given[name].requires_grad_()

    def fn(**tensors):
        return pytk.gemm(out=torch.empty(16, 16, device=device) if gives_out else None, **tensors)

    out = (compiled(fn) if compiles else fn)(**given)
    oracle.assert_exact(out, **given)
    with pytest.raises(RuntimeError, match="has no gradient"):
        out.sum().backward()


def test_forward_mode_gradients_raise():
    x = torch.ones(4, 16, dtype=torch.float16)
    with forward_ad.dual_level(), pytest.raises(RuntimeError, match="has no gradient"):
        pytk.gemm(forward_ad.make_dual(x, x), x)


def test_overwriting_a_saved_tensor_is_noticed(device):
    x, out = ternary(16, 32, device=device), torch.ones(16, 16, device=device)
    product = (torch.ones(16, 16, device=device, requires_grad=True) * out).sum()
    pytk.fp8_gemm(x, x, out)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        product.backward()


@pytest.mark.parametrize("mode", ["no_grad", "inference_mode", "autocast"])
def test_parameters_under_modes(device, mode):
    x, w = ternary(16, 1024, device=device), torch.nn.Parameter(ternary(24, 1024, device=device))
    with torch.autocast(device) if mode == "autocast" else getattr(torch, mode)():
        out = pytk.fp8_gemm(x, w, torch.empty(16, 24, device=device), x_scale=1.001953125)
    oracle.assert_exact(out, x, w, x_scale=1.001953125)


def test_fake_and_meta_tensors_give_shapes():
    with FakeTensorMode():
        fake = pytk.fp8_gemm(torch.empty(3, 5, 64, dtype=E4M3), torch.empty(7, 64, dtype=E4M3))
    meta = pytk.fp8_gemm(ternary(3, 5, 64, device="meta"), ternary(7, 64, device="meta"))
    assert (fake.shape, fake.dtype) == (meta.shape, meta.dtype) == ((3, 5, 7), torch.bfloat16)


def test_a_tracer_sees_the_call(device):
    x, w = ternary(16, 32, device=device), ternary(16, 32, device=device)
    traced = make_fx(lambda x, w: pytk.fp8_gemm(x, w))(w.clone(), w)
    oracle.assert_exact(traced(x, w), x, w)
