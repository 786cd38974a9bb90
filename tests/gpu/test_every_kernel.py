"""Every kernel in every cluster shape, and both sides of every point where the planner changes its mind."""

import oracle
import pytest
import torch
from every_kernel import PAIRINGS, check_every_config, configs, run_forced
from inputs import E4M3, OUT_TYPES, bits, make_scale, normal, powers_of_two, ternary

import pytk

pytestmark = pytest.mark.gpu


# In the first, few blocks take many tiles each. The second has few enough tiles for every kernel to split K.
@pytest.mark.parametrize(("m", "n", "max_sms"), [(403, 651, 6), (45, 139, None), (250, 270, None)])
@pytest.mark.parametrize("pairing", PAIRINGS, ids=str)
def test_ragged_batches(pairing, m, n, max_sms):
    x, w = pairing.operands(ternary, m, n, 4200, "cuda", (2,), (2,))
    for bias in pairing.biases(torch.randint(-9, 9, (n,), device="cuda").half()):
        factors = {**pairing.scales(x, w), **bias, "out_scale": 0.25}
        expected = oracle.gemm(x, w, **factors)[0]
        for out_type in OUT_TYPES:
            check_every_config(pairing.call(x, w, **factors, max_sms=max_sms), expected, out_type)


@pytest.mark.parametrize("pairing", PAIRINGS, ids=str)
def test_each_mix_of_factors(pairing):
    """The epilogue has a path for each, and a block's next tile must not get its last one's."""
    x, w = pairing.operands(ternary, 403, 651, 300, "cuda", (2,), (2,))
    mixes = [
        {"x_scale": make_scale(x, x_kind), "w_scale": make_scale(w, w_kind)}
        for x_kind, w_kind in (("matrix", "matrix"), ("row", "matrix"), ("matrix", "row"))
    ]
    mixes.append({"bias": powers_of_two(651, device="cuda")})
    if pairing.variant == "block":
        scales = pairing.scales(x, w)
        mixes = [scales, scales | {"out_scale": 0.25}, scales | {"w_scale": make_scale(w, "matrix")}]
        mixes += [scales | {"w_scale": make_scale(w, "row")}, scales | {"x_scale": make_scale(x, "row")}]
    for factors in mixes:
        expected = oracle.gemm(x, w, **factors)[0]
        check_every_config(pairing.call(x, w, **factors, max_sms=8), expected, torch.bfloat16)


@pytest.mark.parametrize(("ends", "n"), [([0, 1, 30, 30, 330, 2700, 2716, 2801], 651), ([9, 50], 100)])
@pytest.mark.parametrize("pairing", PAIRINGS, ids=str)
def test_uneven_groups(pairing, ends, n):
    x, w = pairing.operands(ternary, ends[-1], n, 1100, "cuda", (), (len(ends),))
    for bias in pairing.biases(torch.randint(-9, 9, (len(ends), n), device="cuda").float()):
        factors = pairing.scales(x, w) | bias
        call = pairing.call(x, w, **factors, offsets=torch.tensor(ends, dtype=torch.int32, device="cuda"))
        check_every_config(call, oracle.grouped_gemm(x, w, ends, **factors), torch.bfloat16)


@pytest.mark.parametrize("k", [16, 300, 1024])
@pytest.mark.parametrize("pairing", PAIRINGS, ids=str)
def test_every_tile_gives_the_same_bits(pairing, k):
    """batch_invariant rests on this."""
    x, w = pairing.operands(normal, 1100, 1300, k, "cuda")
    scales = {name: 1.1 * scale for name, scale in pairing.scales(x, w).items() if pairing.variant == "block"}
    call = pairing.call(
        x,
        w,
        **scales,
        out_dtype=torch.int32 if x.dtype == torch.int8 else torch.float32,
        batch_invariant=True,
    )
    # Each result is kept, so that none is written over its predecessor's right answer.
    results = [(config, run_forced(call, config)) for config in configs(call)]
    oracle.assert_close(results[0][1], x, w, fast_accum=call["fast_accum"], **scales)
    assert [
        (config.kernel, config.cluster) for config, out in results if not torch.equal(out, results[0][1])
    ] == []


@pytest.mark.parametrize(
    ("dtype", "n", "k"), [(E4M3, 4096, 1024), (torch.float16, 256, 7168), (torch.int8, 1000, 2048)]
)
def test_both_sides_of_every_threshold(dtype, n, k):
    x, w = ternary(2200, k, device="cuda", dtype=dtype), ternary(n, k, device="cuda", dtype=dtype)
    expected = torch.from_numpy(oracle.gemm(x, w)[0]).cuda()
    plans = [pytk.explain(pytk.gemm, x[:m], w) for m in range(1, len(x))]
    choices = [(plan.kernel, plan.cluster) for plan in plans]
    thresholds = [m for m in range(1, len(choices)) if choices[m - 1] != choices[m]]
    assert thresholds
    for m in (side for threshold in thresholds for side in (threshold, threshold + 1)):
        assert torch.equal(pytk.gemm(x[:m], w, out_dtype=torch.float32).double(), expected[:m]), m


def test_long_runs_repeat_their_bits():
    x, w = normal(3000, 4096, device="cuda"), normal(5000, 4096, device="cuda")
    first = bits(pytk.fp8_gemm(x, w)).cuda()
    assert all(torch.equal(pytk.fp8_gemm(x, w).view(torch.uint8), first) for _ in range(100))
