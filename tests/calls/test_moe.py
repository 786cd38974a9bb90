"""pytk.moe against the oracle, on every path."""

import math
import random

import numpy as np
import oracle
import pytest
import torch
from inputs import Guarded, bits
from moe_oracle import GATED, SCHEMES, UNGATED, Layer
from random_moe_calls import check_every_path, check_moe

import pytk
from pytk._moe.call import checked_call
from pytk._moe.run import _launch_of, run_moe

SKINNY = "nvfp4", "int4", "mxfp4"


def poison_free_memory(device):
    """The allocator hands this memory to the next workspace."""
    for size in 2**10, 2**17, 2**23:
        torch.full((size,), math.nan, device=device)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("tokens", [1, 3, 300])
@pytest.mark.parametrize("scheme", SCHEMES)
def test_every_scheme_on_every_path(scheme, tokens, dtype, device):
    layer = Layer(6, 640, 256, scheme, device, dtype)
    poison_free_memory(device)
    paths = check_every_path(layer, *layer.inputs(tokens, 3))
    if device == "cuda":
        own = ["gathered", "fused"] * (scheme in (None, "fp8-block")) + ["skinny"] * (scheme in SKINNY)
        assert paths == ["few tokens"] * (tokens < 300) + own + ["general"]


@pytest.mark.parametrize("activation", [*GATED, *UNGATED])
@pytest.mark.parametrize(
    ("scheme", "biased"), [(None, True), ("fp8-block", False), ("int8", True), ("int4", True)]
)
def test_activations_and_biases(scheme, biased, activation, device):
    layer = Layer(4, 256, 128, scheme, device, activation=activation, biased=biased)
    check_every_path(layer, *layer.inputs(20, 2))


@pytest.mark.parametrize("scheme", SCHEMES)
@pytest.mark.parametrize(("hidden", "inner"), [(1, 1), (7, 3), (72, 40), (200, 129), (336, 208), (4112, 16)])
def test_any_sizes(scheme, hidden, inner, device):
    layer = Layer(3, hidden, inner, scheme, device, biased=True, interleaved=inner % 8 == 0)
    poison_free_memory(device)
    check_every_path(layer, *layer.inputs(9, 2))


def assert_skinny_path(layer, counts):
    """Each expert gets its count of tokens."""
    x, _, weights = layer.inputs(sum(counts), 1)
    ids = torch.repeat_interleave(torch.tensor(counts))[torch.randperm(len(x)), None].cuda()
    call = checked_call(x, layer.gate_up, layer.down, ids, weights, **layer.options)
    poison_free_memory("cuda")
    outs = [run_moe(call, torch.empty_like(x), "skinny") for _ in range(3)]
    layer.assert_output(outs[0], x, ids, weights)
    assert all(torch.equal(bits(out), bits(outs[0])) for out in outs)


@pytest.mark.gpu
@pytest.mark.parametrize("scheme", SKINNY)
@pytest.mark.parametrize(("hidden", "inner"), [(16, 16), (80, 1232), (2896, 528), (7184, 48)])
@pytest.mark.parametrize(
    ("activation", "interleaved"), [("swiglu", False), ("geglu", True), ("relu2", False)]
)
def test_bundles_and_teams_of_every_size(activation, interleaved, hidden, inner, scheme):
    layer = Layer(
        12, hidden, inner, scheme, "cuda", activation=activation, biased=True, interleaved=interleaved
    )
    assert_skinny_path(layer, [0, 1, 7, 8, 9, 0, 16, 17, 23, 24, 25, 59])


def test_a_row_of_block_scales_that_looks_like_row_scales(device):
    layer = Layer(2, 2048, 8, "fp8-block", device)
    check_every_path(layer, *layer.inputs(5, 2))


@pytest.mark.parametrize("seed", range(30))
def test_random_calls(seed, device):
    torch.manual_seed(seed)
    check_moe(random.Random(seed), device, 600 if device == "cuda" else 300)


@pytest.mark.parametrize("scheme", SCHEMES)
def test_a_negative_id_does_not_wrap_around_the_map(scheme, device):
    layer = Layer(2, 256, 128, scheme, device)
    x, _, weights = layer.inputs(1, 2)
    ids, local = (torch.tensor([pair], device=device) for pair in ([-1, 2], [-1, 0]))
    weights[0, 0] = math.nan
    poison_free_memory(device)
    table = torch.tensor([-1, -1, 0, 1], dtype=torch.int32, device=device)
    check_every_path(layer, x, ids, weights, local, expert_map=table)


def test_ids_far_out_of_range_add_nothing(device):
    layer = Layer(4, 256, 128, "fp8-block", device)
    x, ids, weights = layer.inputs(4, 3)
    ids[0] = torch.tensor([2**32, 2**32 + 1, -(2**32)])
    ids[1, :2] = torch.tensor([2**63 - 1, -(2**63)])
    check_every_path(layer, x, ids, weights)
    assert not layer(x, ids, weights)[0].any()


@pytest.mark.parametrize("scheme", [None, "fp8-block", "nvfp4"])
def test_every_token_to_one_expert(scheme, device):
    layer = Layer(8, 256, 128, scheme, device)
    x, ids, weights = layer.inputs(2500, 2)
    check_every_path(layer, x, torch.full_like(ids, 5), weights)


@pytest.mark.parametrize(("experts", "scheme"), [(1024, None), (2500, None), (2500, "mxfp4")])
def test_many_experts_most_of_them_empty(experts, scheme, device):
    layer = Layer(experts, 32, 16, scheme, device)
    check_every_path(layer, *layer.inputs(10, 8))


@pytest.mark.parametrize(("tokens", "top_k", "experts"), [(0, 2, 3), (4, 0, 3), (4, 2, 0)])
def test_nothing_to_add(tokens, top_k, experts, device):
    layer = Layer(experts, 64, 32, "fp8", device)
    x, ids, weights = layer.inputs(tokens, top_k)
    out = layer(x, ids, weights, torch.full_like(x, math.nan))
    assert out.shape == x.shape and not out.any()


@pytest.mark.parametrize("tokens", [2, 200])
@pytest.mark.parametrize("scheme", SCHEMES)
def test_a_row_of_nan_spoils_no_other(scheme, tokens, device):
    layer = Layer(64, 256, 256, scheme, device)
    x, router = layer.inputs(tokens, 2)[0], torch.randn(64, 256).to(device, torch.bfloat16) / 16
    clean = layer(x, *pytk.route(x, router, 2))
    x[0] = math.nan
    ids, weights = pytk.route(x, router, 2)
    assert 0 <= ids[0].min() < ids[0].max() < 64
    out = layer(x, ids, torch.where(weights.isnan(), 1, weights))
    assert out[0].isnan().all() and torch.equal(bits(out[1:]), bits(clean[1:]))


def test_leading_dimensions_and_a_strided_out(device):
    layer = Layer(4, 96, 48, "int8", device)
    for tokens in 2, 60:
        x, ids, weights = layer.inputs(tokens, 2)
        flat = layer(x, ids, weights)
        assert torch.equal(
            layer(*(t.view(2, tokens // 2, -1) for t in (x, ids, weights))), flat.view(2, -1, 96)
        )
        guarded = Guarded(96, tokens, device=device, dtype=x.dtype, offset=1)
        assert torch.equal(layer(x, ids, weights, guarded.out.T), flat)
        guarded.assert_untouched_outside()


@pytest.mark.parametrize("scheme", SCHEMES[1:])
def test_fp32_tokens_and_a_range_of_experts(scheme, device):
    layer = Layer(6, 128, 64, scheme, device, torch.float32)
    x, ids, weights = layer.inputs(30, 2)
    x = x.bfloat16().float()
    out = pytk.moe(x, layer.gate_up[2:5], layer.down[2:5], ids - 2, weights)
    assert out.dtype == torch.float32
    layer.assert_output(out, x, torch.where((ids >= 2) & (ids < 5), ids, -1), weights)


@pytest.mark.parametrize("tokens", [1, 50])
def test_the_two_weights_may_differ_in_scheme(tokens, device):
    layer = Layer(4, 256, 128, "fp8-block", device)
    x, ids, weights = layer.inputs(tokens, 2)
    # Float values leave the second product only less rounded.
    down = layer.down.dequantize(torch.float32).bfloat16()
    layer.assert_output(pytk.moe(x, layer.gate_up, down, ids, weights), x, ids, weights)


@pytest.mark.gpu
@pytest.mark.parametrize("tokens", [1, 4, 40, 700])
@pytest.mark.parametrize("scheme", [None, "fp8-block", "int8", "int4"])
def test_a_graph_follows_new_ids(scheme, tokens):
    layer = Layer(64, 256, 256, scheme, "cuda")
    given, graph = layer.inputs(tokens, 4), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        # The second call reads what the first wrote, with no kernel between them.
        middle = layer(*given)
        out = layer(middle, *given[1:])
    for _ in range(3):
        for old, new in zip(given, layer.inputs(tokens, 4), strict=True):
            old.copy_(new)
        graph.replay()
        layer.assert_output(middle, *given)
        assert torch.equal(bits(out), bits(layer(middle, *given[1:])))


@pytest.mark.parametrize("scheme", [None, "fp8-block", "nvfp4"])
def test_compiled_with_its_gradients(scheme, device):
    layer = Layer(4, 128, 64, scheme, device, biased=True)
    gate_up, down, options = layer.gate_up, layer.down, layer.options
    router = torch.randn(4, 128).to(device, torch.bfloat16) / 11

    def block(x):
        return pytk.moe(x, gate_up, down, *pytk.route(x, router, 2), **options)

    torch.compiler.reset()
    compiled = torch.compile(block, fullgraph=True, dynamic=True, backend="aot_eager")
    for tokens in 5, 33:
        x = layer.inputs(tokens, 2)[0].requires_grad_()
        results = [(out := f(x), *torch.autograd.grad(out.square().sum(), x)) for f in (block, compiled)]
        torch.testing.assert_close(*results, rtol=0, atol=0)


def float64_layer(layer, x, ids, weights, gate_up, down, gate_up_bias, down_bias):
    functional = torch.nn.functional
    product = (
        torch.einsum("th,tjnh->tjn", x, gate_up[ids % layer.experts]) + gate_up_bias[ids % layer.experts]
    )
    gate, up = (product[..., ::2], product[..., 1::2]) if layer.interleaved else product.chunk(2, -1)
    low = gate.clamp(max=7)
    hidden = {
        "relu": product.relu(),
        "relu2": product.relu() ** 2,
        "gelu": functional.gelu(product),
        "gelu_tanh": functional.gelu(product, approximate="tanh"),
        "silu": functional.silu(product),
        "swiglu": functional.silu(gate) * up,
        "geglu": functional.gelu(gate, approximate="tanh") * up,
        "swiglu_clamped": low * (1.702 * low).sigmoid() * (up.clamp(-7, 7) + 1),
    }[layer.activation]
    results = (
        torch.einsum("tji,tjhi->tjh", hidden, down[ids % layer.experts]) + down_bias[ids % layer.experts]
    )
    return (results * (weights * (ids < layer.experts))[..., None]).sum(1)


@pytest.mark.parametrize("activation", [*GATED, *UNGATED])
@pytest.mark.parametrize("scheme", [None, "fp8-block"])
def test_gradients(scheme, activation, device):
    layer = Layer(
        5, 72, 40, scheme, device, activation=activation, biased=True, interleaved=activation == "geglu"
    )
    x, ids, weights = layer.inputs(13, 2)
    ids[ids == 3] = 5  # so expert 3 is empty, and some pairs have none
    leaves = [
        x,
        weights,
        layer.gate_up,
        layer.down,
        layer.options["gate_up_bias"],
        layer.options["down_bias"],
    ]
    exact = [t.bfloat16().double().cpu() if t.dim() == 3 else t.double().cpu() for t in leaves]
    trained = [index for index in range(6) if scheme is None or index not in (2, 3)]
    upstream = torch.randn_like(x)
    wanted = [exact[index].requires_grad_() for index in trained]
    given = [leaves[index].requires_grad_() for index in trained]
    found = torch.autograd.grad(layer(x, ids, weights), given, upstream)
    out = float64_layer(layer, exact[0], ids.cpu(), *exact[1:])
    for own, right in zip(found, torch.autograd.grad(out, wanted, upstream.double().cpu()), strict=True):
        np.testing.assert_allclose(
            oracle.values(own), right, rtol=2**-7, atol=2**-7 * float(right.abs().max())
        )
        assert not own[right.to(device) == 0].any()


def test_a_quantised_weight_refuses_to_train(device):
    layer = Layer(2, 32, 16, "fp8", device)
    layer.down.requires_grad_()
    with pytest.raises(RuntimeError, match="cannot train a quantised weight"):
        layer(*layer.inputs(3, 1)).sum().backward()


def meta_call(scheme, tokens, experts=128, hidden=2048, inner=768):
    def empty(*shape, dtype=torch.bfloat16):
        return torch.empty(shape, dtype=dtype, device="meta")

    weights = empty(experts, 2 * inner, hidden), empty(experts, hidden, inner)
    weights = [pytk.quantize_weight(w, scheme) if scheme else w for w in weights]
    return empty(tokens, hidden), *weights, empty(tokens, 8, dtype=torch.int32), empty(tokens, 8)


@pytest.mark.parametrize("scheme", SCHEMES)
def test_explain_gives_the_launches_and_memory_that_is_linear_in_tokens(scheme):
    one, some, many = (pytk.explain(pytk.moe, *meta_call(scheme, tokens)) for tokens in (1, 4096, 40960))
    assert len(one.launches) == 2 and "few tokens" in str(one) and "sort_pairs" in some.launches
    assert 9 < many.workspace / some.workspace <= 10
    assert many.workspace <= (40960 * 8 + 128 * 15) * (2 * 2048 + 6 * 768 + 128)


@pytest.mark.parametrize("scheme", SCHEMES)
def test_only_4_bit_experts_with_a_few_rows_take_the_skinny_path(scheme):
    paths = [pytk.explain(pytk.moe, *meta_call(scheme, tokens)).path for tokens in (2, 16, 256, 512)]
    assert ["skinny" in path for path in paths] == [False, scheme in SKINNY, scheme in SKINNY, False]


@pytest.mark.parametrize("scheme", [None, "fp8", "fp8-block", "nvfp4"])
@pytest.mark.parametrize(("experts", "hidden", "inner"), [(2, 384, 128), (1, 4096, 128), (4, 256, 4096)])
def test_no_gemm_of_a_layer_splits_k(experts, hidden, inner, scheme):
    """A row's bits would then follow its place among its expert's, which changes from run to run."""
    x, *weights = (
        torch.empty(shape, dtype=torch.float16, device="meta")
        for shape in ((111, hidden), (experts, 2 * inner, hidden), (experts, hidden, inner))
    )
    weights = [pytk.quantize_weight(w, scheme) if scheme else w for w in weights]
    call = checked_call(x, *weights, x[:, :1].long(), x[:, :1])
    gemms = pytk._C._explain_moe(_launch_of(call, x, "general"))[2]
    assert [(gemm.cluster[2], gemm.streams_k) for gemm in gemms] == [(1, False)] * 2


@pytest.mark.gpu
def test_a_small_layer_with_a_long_k_repeats_its_bits():
    layer = Layer(2, 2048, 128, None, "cuda", torch.float16, "gelu_tanh")
    x, ids, weights = layer.inputs(333, 1)
    outs = torch.stack([layer(x, ids, weights, torch.empty_like(x).float()) for _ in range(50)])
    assert bool((bits(outs) == bits(outs[0])).all())


@pytest.mark.gpu
@pytest.mark.parametrize("tokens", [1, 20, 900])
def test_the_workspace_is_all_that_a_call_takes(tokens):
    layer = Layer(32, 256, 512, "fp8-block", "cuda")
    x, ids, weights = layer.inputs(tokens, 2)
    out, before = torch.empty_like(x), torch.cuda.memory_stats()["requested_bytes.all.current"]
    torch.cuda.reset_peak_memory_stats()
    layer(x, ids, weights, out)
    explained = pytk.explain(pytk.moe, x, layer.gate_up, layer.down, ids, weights)
    assert torch.cuda.memory_stats()["requested_bytes.all.peak"] - before == explained.workspace


BAD = [
    ("x", lambda x: x[:, :32], ValueError, "x has H = 32"),
    ("x", lambda x: x.half(), TypeError, "plain weights must have x's type"),
    ("x", lambda x: x.int(), TypeError, "x's dtype"),
    ("x", lambda x: x[0, 0], ValueError, r"x must be \[T, H\]"),
    ("gate_up", lambda w: w[0], ValueError, "gate_up must have three dimensions"),
    ("gate_up", lambda w: w[:, :32], ValueError, r"must be \[E, 2I, H\] and \[E, H, I\]"),
    ("gate_up", lambda w: w.to("meta"), ValueError, "gate_up is on meta"),
    ("gate_up", lambda w: pytk.quantize_weight(w, "fp8").mT, ValueError, "gate_up is a view that cuts"),
    ("gate_up", lambda w: pytk.quantize_weight(w.repeat(2, 1, 1), "fp8")[::2], ValueError, "view that cuts"),
    ("down", lambda w: w[:2], ValueError, r"down is \[2, 64, 32\]"),
    ("down", lambda w: None, TypeError, "down must be a torch.Tensor"),
    ("expert_ids", lambda ids: ids.float(), TypeError, "expert_ids's dtype"),
    ("expert_ids", lambda ids: ids[1:], ValueError, "expert_ids must be"),
    ("expert_weights", lambda weights: weights[:, :1], ValueError, "expert_weights must have the shape"),
    ("activation", lambda _: "tanh", ValueError, "activation must be one of"),
    ("activation", lambda _: "relu", ValueError, r"\[E, I, H\]"),
    ("down_bias", lambda bias: bias[0], ValueError, r"down_bias must have shape \[4, 64\]"),
    ("expert_map", lambda _: torch.zeros(4), TypeError, "expert_map's dtype"),
    ("out", lambda out: out[1:], ValueError, "out must have shape"),
    ("out", lambda out: out[:1].expand(5, 64), ValueError, "out overlaps itself"),
    ("out", lambda out: out.half(), TypeError, "out's dtype"),
]


@pytest.mark.parametrize(("name", "change", "kind", "message"), BAD)
def test_a_bad_argument_is_named_and_out_is_left_alone(name, change, kind, message, device):
    layer = Layer(4, 64, 32, None, device, biased=True)
    x, ids, weights = layer.inputs(5, 2)
    call = {
        "x": x,
        "gate_up": layer.gate_up,
        "down": layer.down,
        "expert_ids": ids,
        "expert_weights": weights,
    }
    call |= layer.options | {"out": (out := torch.full_like(x, 3))}
    with pytest.raises(kind, match=message):
        pytk.moe(**call | {name: change(call.get(name))})
    assert (out == 3).all()


def test_out_may_not_be_x(device):
    layer = Layer(4, 64, 32, "int8", device)
    x, ids, weights = layer.inputs(5, 2)
    with pytest.raises(ValueError, match="out overlaps x"):
        layer(x, ids, weights, x)
