"""compute-sanitizer over every kernel. With torch's caching off, each tensor is an allocation of
exactly its size."""

import os
import re
import shutil
import textwrap

import pytest
from hooked_kernels import code_that_loads
from inputs import assert_runs

from pytk._build.catalog import GemmKernel
from pytk._build.shapes import S16x64, T128x64, T128x96

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.skipif(not shutil.which("compute-sanitizer"), reason="needs compute-sanitizer"),
]
every_tool = pytest.mark.parametrize("tool", ["memcheck", "synccheck", "racecheck"])

# In these kernels a warp reads or writes shared memory together, and then one lane arrives on a semaphore.
# racecheck credits only that lane's accesses. The last two tests show that it objects to nothing else.
ONE_LANE_ARRIVES = re.compile(r"gemm_e\dm\d_e\dm\d_(scaled|block_scaled|fused|gathered)")

HEAD = """
import collections, itertools, math, torch, pytk
from every_kernel import PAIRINGS, NVFP4_X_TYPES, SKINNY, configs, nvfp4_call, run_forced
from inputs import ternary

turns = itertools.count()

def run_configs(call):
    "Each kernel alone, in its largest grid and splitting K; or one of those in turn, for the slowest tool."
    kinds = collections.defaultdict(dict)
    for config in sorted(configs(call), key=lambda config: math.prod(config.cluster)):
        m, n, k = config.cluster
        if k <= 3:
            kinds[config.kernel][m * n > 1, k > 1] = config
    for found in (list(kind.values()) for kind in kinds.values()):
        for config in [found[next(turns) % len(found)]] if TOOL == "racecheck" else found:
            run_forced(call, config)
"""


def assert_clean(tool, code):
    """Returns the accesses that racecheck reported in the kernels that are excused."""
    report = assert_runs(
        f"TOOL = {tool!r}{HEAD}{textwrap.dedent(code)}\ntorch.cuda.synchronize()",
        prefix=[
            "compute-sanitizer",
            f"--tool={tool}",
            "--print-limit=5000",
            "--show-backtrace=no",
            "--kernel-name=kns=pytk",
        ],
        env={**os.environ, "PYTORCH_NO_CUDA_MEMORY_CACHING": "1"},
    )
    print(report)
    if tool != "racecheck":
        assert "ERROR SUMMARY: 0 errors" in report
        return []
    shown, errors, warnings = map(
        int, re.search(r"SUMMARY: (\d+) haz.*?(\d+) err.*?(\d+) warn", report).groups()
    )
    accesses = re.findall(r"access at (.*)", report)
    assert shown == errors + warnings and bool(shown) == bool(accesses)
    assert [access for access in accesses if not ONE_LANE_ARRIVES.search(access)] == []
    return accesses


@pytest.mark.parametrize("third", range(3))
@every_tool
def test_every_gemm_with_and_without_wild_offsets(tool, third):
    assert_clean(
        tool,
        f"""
        wild = torch.tensor([-7, 150, 20, 10**9], dtype=torch.int32).cuda()
        for pairing in PAIRINGS[{third}::3]:
            for offsets, batch in (None, ()), (wild, (4,)):
                x, w = pairing.operands(ternary, 197, 403, 656, "cuda", (), batch)
                out, biases = torch.empty(197, 403).cuda(), pairing.biases(torch.ones(403).cuda())
                bias = biases[0 if offsets is None else -1]
                run_configs(pairing.call(x, w, out, **pairing.scales(x, w), **bias, offsets=offsets))
        """,
    )


@every_tool
def test_stream_k(tool):
    assert_clean(
        tool,
        """
        from every_kernel import streamed
        for pairing in PAIRINGS[0], PAIRINGS[2], PAIRINGS[-1]:
            x, w = pairing.operands(ternary, 197, 403, 4200, "cuda")
            found = streamed(call := pairing.call(x, w, **pairing.scales(x, w), max_sms=11))
            assert len(found) > 8
            for config in found[:: len(found) // 4 if TOOL == "racecheck" else 1]:
                run_forced(call, config)
        """,
    )


@every_tool
def test_exact_size_scales_and_the_quantisers(tool):
    assert_clean(
        tool,
        """
        w = ternary(1536, 4096, device="cuda")
        for m in (1, 129) if TOOL == "racecheck" else (8352, 1, 129):
            sizes = dict(x_scale=m, w_scale=1536, bias=1536)
            factors = {name: torch.ones(size).cuda() for name, size in sizes.items()}
            pytk.fp8_gemm(ternary(m, 4096, device="cuda"), w, **factors)
        for granularity in "tensor", "row", "group", "block":
            for cols in 333, 2048, 40000:
                t = torch.randn(131, cols).bfloat16().cuda()
                pytk.dequantize(*pytk.quantize(t, torch.int8, granularity))
        """,
    )


@every_tool
def test_layers_and_norms(tool):
    assert_clean(
        tool,
        """
        from every_kernel import FUSED_CALLS
        # racecheck is slow, so it takes one kernel for each loader and step.
        for fused in FUSED_CALLS[4::11] if TOOL == "racecheck" else FUSED_CALLS:
            x, w, bias, options = fused.arguments("cuda")
            pytk.linear(x, w, bias, **options)
        for cols, granularity in itertools.product((333, 2048, 17000), ("row", "group")):
            x = torch.randn(3, cols).bfloat16().cuda()
            pytk.rms_norm_quantize(x, x[0].clone(), 1e-6, torch.int8, granularity, residual=x)
            pytk.quantize(x, torch.int8, scale=torch.ones(3, 1).cuda())
            w = torch.randn(2 * cols, 16).to(x)
            pytk.linear(w[:3], w, activation="geglu", residual=x, out_granularity=granularity)
        """,
    )


@every_tool
def test_training(tool):
    assert_clean(
        tool,
        """
        from every_kernel import GRADIENTS
        wild = torch.tensor([-7, 150, 20, 10**9], dtype=torch.int32).cuda()
        for gradient in GRADIENTS:
            call = gradient.call(197, 264, 300, [0] * 4, "cuda")[0] | dict(k_ends=wild)
            for dtype in torch.float32, torch.bfloat16:
                run_configs(call | dict(out=torch.zeros(4, 197, 264, dtype=dtype).cuda(), accumulate=True))
        for recipe, (n, k) in itertools.product(("tensor", "row", "block"), ((136, 144), (5, 131))):
            x, w = torch.randn(403, k).bfloat16().cuda(), torch.randn(4, n, k).cuda()
            pytk.train.grouped_linear(x.requires_grad_(), w.requires_grad_(), wild, recipe).sum().backward()
            pytk.train.Linear(k, n, device="cuda", recipe=recipe)(x).sum().backward()
        """,
    )


@every_tool
def test_few_rows(tool):
    assert_clean(
        tool,
        """
        from every_kernel import FEW_ROWS
        schemes = "fp8", "fp8-block", "int8", "int4-fp8", "mxfp4-fp8"
        for scheme, (m, n, k) in itertools.product(schemes, FEW_ROWS[:2]):
            x, bias = torch.randn(m, k).bfloat16().cuda(), torch.randn(n).cuda()
            w = pytk.quantize_weight(torch.randn(n, k).to(x), scheme)
            assert pytk.explain(pytk.linear, x, w, bias).kernel.startswith("strips")
            pytk.linear(x, w, bias)
            call = w._store.format.keywords(x, None, w._stored_parts(), n) | dict(bias=bias)
            run_forced(call, next(config for config in configs(call) if config.family == "strips"))
        """,
    )


@every_tool
def test_nvfp4(tool):
    assert_clean(
        tool,
        """
        for x_type in NVFP4_X_TYPES:
            for layout in "linear", "blocked", "prepacked":
                run_configs(nvfp4_call(x_type, layout, (), 197, 267, 528, "cuda")[0])
        run_configs(nvfp4_call(torch.uint8, "blocked", (), 37, 267, 528, "cuda")[0])
        for batch, m, n, _ in SKINNY:
            run_forced(nvfp4_call(torch.bfloat16, "prepacked", batch, m, n, 208, "cuda")[0], None)
        for k in 48, 2080:
            t = torch.randn(13, k).half().cuda()
            codes, scale, factor = pytk.quantize_nvfp4(t)
            pytk.dequantize_nvfp4(codes, scale, factor)
            pytk.nvfp4_gemv(codes, codes[-1], a_scale=scale, b_scale=scale[-1])
            pytk.nvfp4_gemv(codes, t[-1], a_scale=pytk.to_blocked_scales(scale))
        """,
    )


@pytest.mark.parametrize("half", range(2))
@every_tool
def test_int4_and_mxfp4(tool, half):
    assert_clean(
        tool,
        f"""
        from every_kernel import PIECES
        wild = torch.tensor([-7, 50, 20, 10**9], dtype=torch.int32).cuda()
        for pieces in PIECES[{half}::2]:
            run_configs(pieces.call((), 70, 139, 336, "cuda")[0])
            run_forced(pieces.call((), 70, 139, 336, "cuda", (4,))[0] | dict(offsets=wild), None)
            for batch, m, n, _ in SKINNY[-3:] if TOOL == "racecheck" else SKINNY[::2]:
                run_forced(pieces.call(batch, m, n, 80, "cuda")[0], None)
        """,
    )


@pytest.mark.parametrize("half", range(2))
@every_tool
def test_experts_with_wild_ids_and_the_router(tool, half):
    assert_clean(
        tool,
        f"""
        from moe_oracle import SCHEMES, Layer
        from random_moe_calls import checked_call, paths_of, run_moe
        for scheme in SCHEMES[{half}::2]:
            for tokens, hidden, inner in (2, 208, 48), (150, 256, 128):
                layer = Layer(3, hidden, inner, scheme, "cuda", biased=tokens == 2)
                x, ids, weights = layer.inputs(tokens, 2)
                ids[0, 0], ids[1, 1] = -1, 2**40
                call = checked_call(x, layer.gate_up, layer.down, ids, weights, **layer.options)
                for path in sorted({{*paths_of(call)}} - {{"gathered"}}):
                    run_moe(call, torch.empty_like(x), path)
        # A K that four warps share, and a last team that has only some of its pieces.
        layer = Layer(2, 2064, 48, ("int4", "mxfp4")[{half}], "cuda", biased=True)
        x, ids, weights = layer.inputs(27, 2)
        call = checked_call(x, layer.gate_up, layer.down, ids, weights, **layer.options)
        run_moe(call, torch.empty_like(x), "skinny")
        # Enough pairs for a cluster to sort them.
        layer = Layer(70, 16, 16, None, "cuda")
        layer(*layer.inputs(40 if TOOL == "racecheck" else 1500, 6))
        x, w = torch.randn(13, 64).half().cuda(), torch.randn(72 + 1000 * {half}, 64).half().cuda()
        pytk.route(x, w, 5)
        pytk.route(x, w, 5, scoring="sigmoid", groups=8, top_groups=3, choice_bias=w[:, 0].float())
        """,
    )


@pytest.mark.parametrize("scheme", [None, "fp8-block"])
@every_tool
def test_experts_that_gather_their_rows(tool, scheme):
    """Only these kernels hold a semaphore for cp.async."""
    assert_clean(
        tool,
        f"""
        import faulthandler
        from moe_oracle import Layer
        from random_moe_calls import checked_call, run_moe
        layer = Layer(3, 256, 128, {scheme!r}, "cuda")
        faulthandler.dump_traceback_later(90, exit=True)
        for tokens in 40, 150:
            x, ids, weights = layer.inputs(tokens, 2)
            ids[0, 0], ids[1, 1] = -1, 2**40
            run_moe(checked_call(x, layer.gate_up, layer.down, ids, weights), torch.empty_like(x), "gathered")
        """,
    )


@pytest.mark.nvcc
@every_tool
def test_plans_and_the_transposition(tool):
    assert_clean(
        tool,
        """
        from plan_oracle import check_on_ternary, random_plan
        for plan in map(random_plan, (0, 3, 7, 15, 22)):
            check_on_ternary(plan, plan.build(), 129, 272, 144, "cuda")
        for dtype in torch.float8_e4m3fn, torch.float16:
            x = ternary(131, 77, device="cuda", dtype=dtype).T
            pytk.gemm(x, x)
        """,
    )


@pytest.mark.nvcc
@pytest.mark.parametrize("tool", ["memcheck", "synccheck"])
def test_new_combinations_and_a_template_under_the_overlap_driver(tool):
    assert_clean(
        tool,
        """
        from inputs import ROOT, make_scale, side_by_side
        from pytk._custom.gemms import Gemms
        x, w = ternary(197, 656, device="cuda"), ternary(4, 384, 656, device="cuda")
        scales = {"x_scale": side_by_side(make_scale(x, "group")), "w_scale": make_scale(w, "block")}
        wild = torch.tensor([-7, 150, 20, 10**9], dtype=torch.int32).cuda()
        run_configs(Gemms(ROOT / "examples/grouped_swiglu.cu").call(x, w, **scales, offsets=wild, gated=True))
        source, signature = ROOT / "examples/fp8_matmul.cu", "A[M, K], B[N, K], scale -> C[M, N]"
        matmul = pytk.load_kernel(source, "matmul", signature, grid=2, driver="overlap")
        matmul(ternary(300, 384, device="cuda"), ternary(320, 384, device="cuda"), 1.0)
        """,
    )


@pytest.mark.nvcc
@pytest.mark.parametrize("every_lane", [False, True])
def test_racecheck_is_content_when_every_lane_arrives(every_lane, tmp_path):
    kernels = [
        GemmKernel("e4m3", "e4m3", "scaled", T128x64),
        GemmKernel("e4m3", "e4m3", "scaled_by_copy", T128x96),
        GemmKernel("e4m3", "e4m3", "block_scaled", S16x64),
    ]
    code = f"""
        {code_that_loads(tmp_path, kernels, "every_lane_arrives" if every_lane else None)}
        x, w = PAIRINGS[2].operands(ternary, 197, 403, 2064, "cuda")
        call = PAIRINGS[2].call(x, w, **PAIRINGS[2].scales(x, w))
        for config in configs(call):
            if config.cluster == (1, 1, 1):
                run_forced(call, config)
        """
    reported = {re.search(r"gemm_\w+", access)[0] for access in assert_clean("racecheck", code)}
    assert reported == (set() if every_lane else {kernel.name for kernel in kernels})


@pytest.mark.nvcc
def test_racecheck_is_content_with_the_experts_when_every_lane_arrives(tmp_path):
    kernels, others = [GemmKernel("e4m3", "e4m3", "scaled", T128x64)], ("rowwise", "moe", "fused_experts")
    code = f"""
        {code_that_loads(tmp_path, kernels, "every_lane_arrives", others=others)}
        from moe_oracle import Layer
        from random_moe_calls import checked_call, explain_moe, run_moe
        layer = Layer(3, 1024, 128, "fp8-block", "cuda")
        x, ids, weights = layer.inputs(40, 2)
        call = checked_call(x, layer.gate_up, layer.down, ids, weights)
        for path in "gathered", "fused":
            assert explain_moe(call, path).cluster == (1, 1, 1), "with this hook, multicasting would hang"
            run_moe(call, torch.empty_like(x), path)
        """
    assert assert_clean("racecheck", code) == []
