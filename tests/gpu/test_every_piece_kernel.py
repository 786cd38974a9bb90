"""Every INT4 and MXFP4 kernel in every cluster shape."""

import oracle
import pytest
import torch
from every_kernel import PIECES, SKINNY, check_every_config, configs, run_forced
from inputs import E4M3, Guarded, powers_of_two

import pytk

pytestmark = pytest.mark.gpu
every_format = pytest.mark.parametrize("pieces", PIECES, ids=str)


# In the first, few blocks take many tiles each. The others have few enough tiles to split K.
@pytest.mark.parametrize(
    ("m", "n", "k", "max_sms"), [(403, 651, 1104, 6), (13, 139, 4176, None), (250, 270, 2240, None)]
)
@every_format
def test_ragged_batches(pieces, m, n, k, max_sms):
    call, x, w = pieces.call((2,), m, n, k, "cuda")
    factors = {"bias": powers_of_two(n, device="cuda")}
    if pieces.x_type == E4M3:
        factors["x_scale"] = powers_of_two(2, m, 1, device="cuda")
    expected = oracle.gemm(x, w, **factors)[0]
    for out_type in torch.float32, torch.bfloat16:
        check_every_config(call | factors | {"max_sms": max_sms}, expected, out_type)


@every_format
def test_ragged_groups(pieces):
    ends = [0, 30, 31, 31, 403]
    call, x, w = pieces.call((), 403, 139, 336, "cuda", (len(ends),))
    offsets = torch.tensor(ends, dtype=torch.int32).cuda()
    check_every_config(call | {"offsets": offsets}, oracle.grouped_gemm(x, w, ends), torch.float32)


@pytest.mark.parametrize("pieces", [pieces for pieces in PIECES if pieces.x_type != E4M3], ids=str)
def test_the_skinny_kernels(pieces):
    for batch, m, n, k in SKINNY:
        call, x, w = pieces.call(batch, m, n, k if n < 5000 else 336, "cuda")
        assert configs(call)[0].family == "skinny"
        bias, guarded = (
            powers_of_two(n, device="cuda"),
            Guarded(*batch, m, n, device="cuda", dtype=torch.float32),
        )
        run_forced(call | {"bias": bias, "out": guarded.out}, None)
        oracle.assert_exact(guarded.out, x, w, bias=bias)
        guarded.assert_untouched_outside()


@pytest.mark.parametrize("scheme", ["int4", "mxfp4", "int4-fp8", "mxfp4-fp8"])
@pytest.mark.parametrize("m", [64, 512])
def test_many_calls_give_the_same_bits(scheme, m):
    """Decoded registers must outlive their wgmma."""
    x = torch.randn(m, 7168, device="cuda", dtype=torch.bfloat16)
    w = pytk.quantize_weight(torch.randn(4096, 7168, device="cuda", dtype=torch.bfloat16), scheme)
    outs = torch.empty(32000 // m, m, 4096, device="cuda")
    for out in outs:
        pytk.linear(x, w, out=out)
    assert bool((outs == outs[0]).all()) and bool(outs[0].any())
