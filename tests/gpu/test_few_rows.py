"""The strips family, on quantised rows and on rows that it quantises itself."""

import oracle
import pytest
import torch
from every_kernel import FEW_ROWS, PAIRINGS, PIECES, check_every_config, configs, run_forced
from inputs import E4M3, OUT_TYPES, bits, make_scale, normal, powers_of_two, ternary
from layer_oracle import ALL_SCHEMES, WITH_16_BIT_INPUT
from random_layer_calls import assert_rounded, finished

import pytk

pytestmark = pytest.mark.gpu


def strips(call):
    return [config for config in configs(call) if config.family == "strips"]


@pytest.mark.parametrize("pairing", [PAIRINGS[0], PAIRINGS[2], PAIRINGS[-1]], ids=str)
def test_plain_weights(pairing):
    for m, n, k in FEW_ROWS:
        x, w = pairing.operands(ternary, m, n, k, "cuda")
        scales = pairing.scales(x, w)
        mixes = [scales | {"bias": powers_of_two(n, device="cuda")}, scales | {"x_scale": 0.5}]
        mixes.append(scales | {"w_scale": make_scale(w, "tensor", torch.float16)})
        for factors in mixes:
            for out_type in OUT_TYPES:
                check_every_config(
                    pairing.call(x, w, **factors), oracle.gemm(x, w, **factors)[0], out_type, strips
                )


@pytest.mark.parametrize("pieces", [pieces for pieces in PIECES if pieces.x_type == E4M3], ids=str)
def test_four_bit_weights(pieces):
    for m, n, k in FEW_ROWS:
        call, x, w = pieces.call((), m, n, k, "cuda")
        factors = {"bias": powers_of_two(n, device="cuda"), "x_scale": make_scale(x, "row")}
        check_every_config(call | factors, oracle.gemm(x, w, **factors)[0], torch.float32, strips)


def test_int8_has_the_bits_of_every_other_kernel():
    x, w = (normal(rows, 8192, device="cuda", dtype=torch.int8) | 1 for rows in (5, 48))
    x[0], w[0] = 127, 127
    call = {"x": x, "w": w, "x_scale": torch.rand(5, 1).cuda(), "w_scale": torch.rand(48, 1).cuda()}
    call |= {"bias": torch.randn(48).cuda(), "out_dtype": torch.float32}
    results = [run_forced(call, config) for config in configs(call)]
    assert strips(call) and all(torch.equal(out, results[0]) for out in results)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("scheme", [s for s in ALL_SCHEMES if s not in WITH_16_BIT_INPUT])
def test_a_small_layer_is_one_launch_with_the_bits_of_two(scheme, dtype):
    for m, n, k in (1, 48, 16), (5, 16, 272), (16, 1024, 1024), (3, 256, 2064):
        x = torch.randn(m, k).to("cuda", dtype) * powers_of_two(m, 1, device="cuda", dtype=dtype)
        w, bias = pytk.quantize_weight(torch.randn(n, k).to(x), scheme), torch.randn(n).cuda()
        plan = pytk.explain(pytk.linear, x, w, bias)
        assert plan.launches == (plan.kernel,) and plan.workspace == 0
        assert_rounded(out := pytk.linear(x, w, bias), *finished(x, w, bias))
        call = w._store.format.keywords(x, None, w._stored_parts(), n) | {"bias": bias, "out_dtype": dtype}
        assert torch.equal(bits(out), bits(run_forced(call, strips(call)[0])))
        assert torch.equal(out, pytk.linear(x.detach().requires_grad_(), w, bias))
        x[0, 0] = torch.inf
        assert pytk.linear(x, w).isnan().all(1).tolist() == [True] + [False] * (m - 1)
