"""Every kernel in every cluster shape, and both sides of every point where the planner changes its mind."""

import os
import shutil

import oracle
import pytest
import torch
from every_kernel import FAMILIES, configs, operands, run_forced
from inputs import E4M3, OUT_TYPES, Guarded, assert_runs, bits, normal, powers_of_two, ternary

import pytk

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("out_type", OUT_TYPES)
@pytest.mark.parametrize("family", FAMILIES, ids=str)
def test_ragged_batches_with_few_blocks(family, out_type):
    """Few blocks make each take many tiles, and K is no multiple of any ring."""
    m, n, k = 403, 651, 2200
    x, w = operands(ternary, family, m, n, k, "cuda", batch=(2,))
    factors = {"x_scale": powers_of_two(2, m, 1, device="cuda"), "w_scale": powers_of_two(2, n, 1, device="cuda")}
    factors |= {"bias": torch.randint(-9, 9, (n,), device="cuda").half(), "out_scale": 0.25}
    expected = torch.from_numpy(oracle.rounded(oracle.gemm(x, w, **factors)[0], out_type)).cuda()
    options = {**factors, "fast_accum": family[2], "max_sms": 16}
    for config in configs(x, w, **options):
        guarded = Guarded(2, m, n, device="cuda", dtype=out_type)
        run_forced(config, x, w, guarded.out, **options)
        assert torch.equal(guarded.out.double(), expected), (config.kernel, config.cluster)
        guarded.assert_untouched_outside()


@pytest.mark.parametrize("k", [16, 300, 1024])
@pytest.mark.parametrize("family", FAMILIES, ids=str)
def test_unscaled_with_short_k_on_the_whole_card(family, k):
    x, w = operands(normal, family, 1100, 1300, k, "cuda")
    out_type = torch.int32 if x.dtype == torch.int8 else torch.float32
    unsplit = None
    for config in configs(x, w, fast_accum=family[2]):
        out = run_forced(config, x, w, torch.full((1100, 1300), 7, dtype=out_type, device="cuda"), fast_accum=family[2])
        if unsplit is None and config.cluster[2] == 1:
            oracle.assert_close(out, x, w, fast_accum=family[2])
            unsplit = out
        elif config.cluster[2] == 1:
            # batch_invariant rests on this.
            assert torch.equal(out, unsplit), (config.kernel, config.cluster)
    assert unsplit is not None


@pytest.mark.parametrize(("dtype", "n", "k"), [(E4M3, 4096, 1024), (torch.float16, 256, 7168), (torch.int8, 1000, 2048)])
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


@pytest.mark.skipif(not shutil.which("compute-sanitizer"), reason="needs compute-sanitizer")
def test_memcheck_is_clean():
    """With torch's caching off, each tensor is an allocation of exactly its size."""
    report = assert_runs(
        """
        import torch, pytk
        from every_kernel import FAMILIES, configs, operands, run_forced
        from inputs import ternary

        def factors(m, n):
            return {name: torch.ones(size).cuda() for name, size in [("x_scale", m), ("w_scale", n), ("bias", n)]}

        w = ternary(1536, 4096, device="cuda")
        for m in 8352, 1, 129:
            pytk.fp8_gemm(ternary(m, 4096, device="cuda"), w, **factors(m, 1536))
        for family in FAMILIES:
            x, w = operands(ternary, family, 197, 267, 528, "cuda")
            out, options = torch.empty(197, 267, device="cuda"), {**factors(197, 267), "fast_accum": family[2]}
            for config in configs(x, w, **options):
                if config.cluster[2] <= 2:
                    run_forced(config, x, w, out, **options)
        torch.cuda.synchronize()
        """,
        prefix=["compute-sanitizer", "--error-exitcode=1", "--kernel-name=kns=pytk"],
        env={**os.environ, "PYTORCH_NO_CUDA_MEMORY_CACHING": "1"},
    )
    assert "ERROR SUMMARY: 0 errors" in report
