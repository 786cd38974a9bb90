"""pytk.linear against the oracle."""

import numpy as np
import oracle
import pytest
import torch
from four_bit_oracle import Plain
from inputs import E4M3, Guarded, bits
from layer_oracle import ALL_SCHEMES, WITH_16_BIT_INPUT, assert_output, seen_input, stored_weight
from moe_oracle import GATED, UNGATED

import pytk

every_scheme = pytest.mark.parametrize("scheme", [None, *ALL_SCHEMES])
N, K = 72, 208


def drawn(*shape, device, dtype=torch.bfloat16):
    return torch.randn(shape).to(device, dtype)


def made(scheme, device, dtype=torch.bfloat16, k=K):
    """A weight, and the values that it should hold."""
    w = drawn(N, k, device=device, dtype=dtype) / 4
    return (pytk.quantize_weight(w, scheme), stored_weight(w, scheme)) if scheme else (w, oracle.values(w))


@every_scheme
@pytest.mark.parametrize("k", [200, K])
def test_any_leading_dimensions_and_views(scheme, k, device):
    for dtype, leading in (torch.bfloat16, (2, 9)), (torch.float16, ()), (torch.bfloat16, (3, 0)):
        (w, values), bias = made(scheme, device, dtype, k), drawn(N, device=device, dtype=dtype)
        x = drawn(*leading, 2 * k, device=device, dtype=dtype)[..., ::2]
        out = pytk.linear(x, w, bias)
        assert out.shape == (*leading, N)
        if x.numel():
            assert_output(out, x, values, bias, scheme or "nvfp4")


@pytest.mark.parametrize("activation", [None, *GATED, *UNGATED])
@pytest.mark.parametrize("scheme", [None, "int8", "int4"])
def test_the_activation_and_the_residual_are_rounded_once(scheme, activation, device):
    (w, values), x, bias = made(scheme, device), drawn(2, 5, K, device=device), drawn(N, device=device)
    product = (seen_input(x, scheme) if scheme else oracle.values(x)) @ values.T + oracle.values(bias)
    if activation in GATED:
        exact = GATED[activation](*np.split(product, 2, -1))
    else:
        exact = UNGATED[activation](product) if activation else product
    residual = drawn(*exact.shape, device=device)
    for added, expected in (None, exact), (residual, exact + oracle.values(residual)):
        out = pytk.linear(x, w, bias, activation=activation, residual=added)
        assert (out.shape, out.dtype) == (exact.shape, x.dtype)
        slack = 1e-4 * (1 + np.abs(product).max())
        np.testing.assert_array_less(
            np.abs(oracle.values(out) - expected), oracle.spacing(expected, x.dtype) / 2 + slack
        )


@pytest.mark.parametrize("scheme", [s for s in ALL_SCHEMES if s not in WITH_16_BIT_INPUT])
def test_an_x_that_is_already_quantised(scheme, device):
    for dtype in torch.bfloat16, torch.float16:
        w, x = made(scheme, device, dtype)[0], drawn(2, 5, K, device=device, dtype=dtype)
        pair = pytk.quantize(
            x, torch.int8 if scheme == "int8" else E4M3, "group" if "block" in scheme else "row"
        )
        for options in {}, {"activation": "swiglu"}:
            assert torch.equal(bits(pytk.linear(pair, w, **options)), bits(pytk.linear(x, w, **options)))


def test_a_quantised_x_is_gathered_by_g_idx(device):
    plain, x = Plain.random("int4-fp8", N, K, scattered=True), drawn(5, K, device=device)
    out = pytk.linear(pytk.quantize(x, E4M3, "row"), plain.weight(device))
    assert_output(out, x, plain.values(), None, "int4-fp8")


@pytest.mark.parametrize("scheme", [None, "fp8", "mxfp4"])
@pytest.mark.parametrize("activation", [None, "relu"])
def test_out_and_its_type(scheme, activation, device):
    w, x = made(scheme, device)[0], drawn(9, K, device=device)
    wide = pytk.linear(x, w, activation=activation, out_dtype=torch.float32)
    guarded = Guarded(9, N, device=device, offset=1)
    assert pytk.linear(x, w, activation=activation, out=guarded.out) is guarded.out
    assert wide.dtype == torch.float32 and torch.equal(guarded.out, wide)
    guarded.assert_untouched_outside()
    pytk.linear(x, w, activation=activation, residual=guarded.out, out=guarded.out)
    assert torch.equal(guarded.out, 2 * wide)


@pytest.mark.parametrize("scheme", ["fp8-block", "nvfp4", "int4"])
def test_one_matrix_of_a_stack_and_a_transposed_weight(scheme, device):
    floats, x = drawn(3, N, K, device=device), drawn(5, K, device=device)
    stack, one = (pytk.quantize_weight(w, scheme) for w in (floats, floats[1]))
    turned = pytk.QuantizedTensor.from_parts(**one.parts(), transposed=True)
    for same in stack[1], turned.T:
        assert torch.equal(pytk.linear(x, same), pytk.linear(x, one))


@pytest.mark.parametrize(
    ("scheme", "compiled"),
    [(None, False), ("int8", False), ("mxfp4", False), (None, True), ("int4-fp8", True)],
)
def test_gradients(scheme, compiled, device):
    (w, values), gradient = made(scheme, device), drawn(2, 5, N // 2, device=device)
    given = [drawn(*shape, device=device) for shape in ((2, 5, K), (N,), gradient.shape)] + [w] * (not scheme)
    x, bias, residual, *_ = given = [t.requires_grad_() for t in given]

    def call(x, bias, residual):
        return pytk.linear(x, w, bias, activation="swiglu", residual=residual)

    torch.compiler.reset()
    run = torch.compile(call, fullgraph=True, backend="aot_eager") if compiled else call
    got = torch.autograd.grad(run(x, bias, residual), given, gradient)
    seen = seen_input(x, scheme) if scheme else oracle.values(x)
    exact = [torch.tensor(t, requires_grad=True) for t in (seen, *map(oracle.values, given[1:3]), values)]
    gate, up = (exact[0] @ exact[3].T + exact[1]).chunk(2, -1)
    result = gate * gate.sigmoid() * up + exact[2]
    expected = torch.autograd.grad(result, exact[: len(got)], gradient.double().cpu())
    for own, wanted in zip(got, expected, strict=True):
        assert own.dtype == torch.bfloat16 and (own.cpu() - wanted).norm() < 0.006 * wanted.norm()


def test_a_gradient_passes_through_out_and_stops_at_codes(device):
    w, x = made("int4-fp8", device)[0], drawn(5, K, device=device).requires_grad_()
    through_out, plain = (pytk.linear(x, w, out=out) for out in (x.new_empty(5, N), None))
    assert torch.equal(*(torch.autograd.grad(out.sum(), x)[0] for out in (through_out, plain)))
    bias = drawn(N, device=device).requires_grad_()
    pytk.linear(pytk.quantize(x.detach(), E4M3, "row"), w, bias).sum().backward()
    assert bias.grad.tolist() == [5] * N
    with pytest.raises(RuntimeError, match="has no gradient"):
        pytk.linear(pytk.quantize(x, E4M3, "row"), w, bias).sum().backward()
    with pytest.raises(RuntimeError, match="cannot train a quantised weight"):
        pytk.linear(x, w.requires_grad_()).sum().backward()


def test_compiled_with_a_quantised_x_and_out(device):
    w = Plain.random("int4-fp8", N, K, scattered=True).weight(device)

    def call(x, out):
        return pytk.linear(pytk.quantize(x, E4M3, "row"), w, out=out)

    torch.compiler.reset()
    compiled = torch.compile(call, fullgraph=True, dynamic=True, backend="aot_eager")
    for rows in 5, 9:
        x, out = drawn(rows, K, device=device), drawn(rows, N, device=device)
        compiled(x, out)
        assert torch.equal(out, pytk.linear(x, w))


@pytest.mark.gpu
@every_scheme
def test_a_graph_follows_its_inputs(scheme):
    w, x, residual = made(scheme, "cuda")[0], drawn(16, K, device="cuda"), drawn(16, N // 2, device="cuda")
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        out = pytk.linear(x, w, activation="geglu", residual=residual)
    x.normal_(), residual.normal_()
    graph.replay()
    assert torch.equal(out, pytk.linear(x, w, activation="geglu", residual=residual))


@every_scheme
def test_explain(scheme):
    x, w = (torch.empty(rows, 4096, dtype=torch.bfloat16, device="meta") for rows in (256, 1024))
    w = pytk.quantize_weight(w, scheme) if scheme else w
    alone, gated = (pytk.explain(pytk.linear, x, w, activation=name) for name in (None, "swiglu"))
    assert alone.launches[-1] == alone.kernel and len(alone.launches) == 1 + (
        scheme not in (None, *WITH_16_BIT_INPUT)
    )
    assert gated.launches[-1] == "finish_rows_float32_bfloat16_aligned" and gated.workspace >= 256 * 1024 * 4
    uneven = pytk.explain(pytk.linear, x.view(4, 64, -1)[:, :50], w, activation="swiglu")
    assert uneven.kernel and "then the activation in separate calls" in uneven.path


@pytest.mark.parametrize("scheme", [None, "fp8", "fp8-block", "int4"])
@pytest.mark.parametrize("granularity", ["row", "group"])
def test_a_result_that_is_quantised_for_the_next_layer(scheme, granularity, device):
    x, floats = drawn(2, 5, 208, device=device), drawn(608, 208, device=device) / 8
    w = pytk.quantize_weight(floats, scheme) if scheme else floats
    for options in (
        {},
        {"activation": "swiglu"},
        {"activation": "gelu", "residual": drawn(2, 5, 608, device=device)},
    ):

        def call(options=options):
            return pytk.linear(x, w, out_granularity=granularity, **options)

        expected = pytk.quantize(pytk.linear(x, w, **options), E4M3, granularity)
        torch.compiler.reset()
        for data, scale in call(), torch.compile(call, fullgraph=True, backend="aot_eager")():
            assert torch.equal(bits(data), bits(expected[0])) and torch.equal(scale, expected[1])
            assert scale.stride() == expected[1].stride()


def test_explain_and_tune_write_nothing(device):
    w, x = made("fp8", device)[0], drawn(5, K, device=device)
    out = x.new_ones(5, N)
    for ask in pytk.explain, pytk.tune:
        assert ("plain torch" in ask(pytk.linear, x, w, out=out).path) == (device == "cpu")
    assert bool((out == 1).all())


def test_misuse_is_named_and_leaves_out_alone(device):
    (int4, _), (fp8, _), (plain, _) = (made(scheme, device) for scheme in ("int4", "int4-fp8", None))
    x, out = drawn(5, K, device=device), torch.ones(5, N, device=device)
    pair, groups = (pytk.quantize(x, E4M3, kind) for kind in ("row", "group"))
    odd, stack = (pytk.quantize_weight(w, "int4") for w in (plain[:71], plain[None]))
    for message, changes in {
        r"so x must be \[..., 208\]": {"x": drawn(5, 224, device=device)},
        "x's dtype must be": {"x": x.double()},
        "x must be a torch.Tensor": {"x": None},
        "w must be a torch.Tensor": {"w": None},
        "codes without their scale": {"x": pair[0], "w": fp8},
        "int4 w takes its x in floats": {"x": pair},
        "plain w takes its x in floats": {"x": pair, "w": plain},
        "got 3 items": {"x": pytk.quantize_nvfp4(x[:, :192])},
        "x's data's dtype must be torch.float8_e4m3fn": {"x": pytk.quantize(x, torch.int8, "row"), "w": fp8},
        "x's scale must be a torch.Tensor": {"x": (pair[0], None), "w": fp8},
        "x_scale": {"x": groups, "w": fp8},
        "plain weights must have x's type": {"w": plain.half()},
        "A stack goes to pytk.grouped_gemm": {"w": stack},
        "cuts or reorders": {"w": int4[:16]},
        "w is on meta": {"w": int4.to("meta")},
        r"bias must have shape \[72\]": {"bias": out[0, 1:]},
        "activation must be one of": {"activation": "tanh"},
        "w has 71": {"w": odd, "activation": "swiglu"},
        r"out must have shape \[5, 36\]": {"activation": "swiglu"},
        r"residual must have shape \[5, 72\]": {"residual": x[0, :N]},
        "they must agree": {"out_dtype": torch.float16},
        "out_dtype must be one of": {"out_dtype": torch.int32},
        "out_granularity must be": {"out": None, "out_granularity": "tensor"},
        "out must be None with an out_granularity": {"out_granularity": "row"},
        "one of torch.float8_e4m3fn": {"out": None, "out_granularity": "row", "out_dtype": torch.float16},
        "out.*bias": {"bias": out[0], "activation": "relu"},
        "out.*residual": {"residual": out[:1].expand(5, N)},
    }.items():
        with pytest.raises((TypeError, ValueError), match=message):
            pytk.linear(**{"x": x, "w": int4, "out": out} | changes)
    assert bool((out == 1).all())
