"""Every NVFP4 kernel in every cluster shape and every layout."""

import oracle
import pytest
import torch
from every_kernel import NVFP4_X_TYPES, SKINNY, check_every_config, configs, gemv_call, nvfp4_call
from inputs import E4M3, Guarded, powers_of_two

import pytk
import pytk._C as _C

pytestmark = pytest.mark.gpu


# In the first, few blocks take many tiles each. The others have few enough tiles to split K.
@pytest.mark.parametrize(
    ("m", "n", "k", "max_sms"),
    [(403, 651, 1104, 6), (13, 139, 4176, None), (101, 400, 2320, 7), (250, 270, 2240, None)],
)
@pytest.mark.parametrize("layout", ["linear", "blocked", "prepacked"])
@pytest.mark.parametrize("x_type", NVFP4_X_TYPES, ids=str)
def test_ragged_batches(x_type, layout, m, n, k, max_sms):
    call, x, w = nvfp4_call(x_type, layout, (2,), m, n, k, "cuda")
    scale, bias = powers_of_two(2, n, 1, device="cuda"), powers_of_two(n, device="cuda")
    expected = oracle.gemm(x, w, w_scale=scale, bias=bias)[0]
    for out_type in torch.float32, torch.bfloat16, E4M3:
        check_every_config(
            call | {"global_scale": scale, "bias": bias, "max_sms": max_sms}, expected, out_type
        )


@pytest.mark.parametrize("x_type", NVFP4_X_TYPES, ids=str)
@pytest.mark.parametrize(("batch", "m", "n", "k"), SKINNY)
def test_the_skinny_kernels(x_type, batch, m, n, k):
    call, x, w = nvfp4_call(x_type, "prepacked", batch, m, n, k, "cuda")
    assert configs(call)[0].family == "skinny"
    scale_type = torch.float32 if x_type == torch.uint8 else x_type
    scale, bias = powers_of_two(n, 1, device="cuda", dtype=scale_type), powers_of_two(n, device="cuda")
    for out_type in torch.float32, torch.bfloat16, E4M3:
        guarded = Guarded(*batch, m, n, device="cuda", dtype=out_type, offset=1)
        _C._gemm(**call | {"global_scale": scale, "bias": bias, "out": guarded.out})
        oracle.assert_exact(guarded.out, x, w, w_scale=scale, bias=bias)
        guarded.assert_untouched_outside()


@pytest.mark.parametrize("k", [48, 4160])
@pytest.mark.parametrize("layout", ["linear", "blocked"])
@pytest.mark.parametrize("x_type", NVFP4_X_TYPES, ids=str)
def test_the_gemv_kernels(x_type, layout, k):
    call, x, w = gemv_call(x_type, layout, (3,), 139, k, "cuda")
    check_every_config(call, oracle.gemm(x, w)[0][:, 0], torch.float32)


@pytest.mark.parametrize("form", ["prepacked", "standard", "both packed"])
def test_a_thousand_calls_give_the_same_bits(form):
    """Decoded registers must outlive their wgmma."""
    x = torch.randn(64, 7168, device="cuda", dtype=torch.bfloat16)
    w, w_scale, _ = pytk.quantize_nvfp4(torch.randn(4096, 7168, device="cuda"))
    given = {"w": pytk.pack_nvfp4(w, w_scale)} if form == "prepacked" else {"w": w, "w_scale": w_scale}
    if form == "both packed":
        x, given["x_scale"], _ = pytk.quantize_nvfp4(x)
    outs = torch.empty(1000, 64, 4096, device="cuda")
    for out in outs:
        pytk.nvfp4_gemm(x, **given, out=out)
    assert bool((outs == outs[0]).all()) and bool(outs[0].any())


def test_graphs_see_new_values():
    call, x, w = nvfp4_call(torch.float16, "linear", (), 5, 200, 512, "cuda")
    factor, graph = torch.ones((), device="cuda"), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        many = pytk.nvfp4_gemm(x, call["w"], w_scale=call["w_scale"], global_scale=factor)
        one = pytk.nvfp4_gemv(call["w"], x[0], a_scale=call["w_scale"], global_scale=factor)
    x.mul_(2), factor.fill_(4)
    graph.replay()
    oracle.assert_exact(many, x, w, w_scale=4.0)
    assert torch.equal(one, many[0])


@pytest.mark.parametrize("layout", ["linear", "prepacked"])
def test_a_packed_x_keeps_the_promise_of_batch_invariant(layout):
    (x, x_scale, _), w = (pytk.quantize_nvfp4(torch.randn(rows, 2048, device="cuda")) for rows in (300, 1024))
    given = {"w": pytk.pack_nvfp4(*w[:2])} if layout == "prepacked" else {"w": w[0], "w_scale": w[1]}
    given |= {"batch_invariant": True, "out_dtype": torch.float32}
    whole = pytk.nvfp4_gemm(x, x_scale=x_scale, **given)
    for m in 1, 16, 128, 129:
        assert torch.equal(pytk.nvfp4_gemm(x[:m], x_scale=x_scale[:m], **given), whole[:m])
