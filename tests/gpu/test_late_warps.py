"""No kernel may hang or go wrong because a warp is late, as warps are on a GPU that processes share."""

import re

import pytest
from hooked_kernels import code_that_loads
from inputs import assert_runs

from pytk._build import shapes
from pytk._build.catalog import GemmKernel
from pytk._build.shapes import Shape

# K is one stage, fewer than all the stages, and several rounds of them.
DENSE = """
        pairing = Pairing(E4M3, E4M3, VARIANT)
        for k, (m, n, max_sms) in itertools.product((16, 656, 4200), [(403, 651, 8), (45, 139, None)]):
            for ends in None, [0, 30, m]:
                x, w = pairing.operands(ternary, m, n, k, "cuda", (), (3,) if ends else ())
                scales, offsets = pairing.scales(x, w), ends and torch.tensor(ends).int().cuda()
                exact = oracle.grouped_gemm(x, w, ends, **scales) if ends else oracle.gemm(x, w, **scales)[0]
                call = pairing.call(x, w, **scales, offsets=offsets, max_sms=max_sms)
                check(call, exact)
"""
NVFP4 = """
        for k, (m, n, max_sms) in itertools.product((16, 656, 4176), [(403, 651, 8), (45, 139, None)]):
            for layout in "linear", "prepacked":
                call, x, w = nvfp4_call(torch.bfloat16, layout, (), m, n, k, "cuda")
                check(call | {"max_sms": max_sms}, oracle.gemm(x, w)[0])
"""
PIECES = """
        for k, (m, n, max_sms) in itertools.product((16, 656, 4176), [(403, 651, 8), (45, 139, None)]):
            call, x, w = Pieces(Int4Layout(128, fp8=True), E4M3).call((), m, n, k, "cuda")
            check(call | {"max_sms": max_sms}, oracle.gemm(x, w)[0])
"""
GRADIENT = """
        for gradient, ends in itertools.product(GRADIENTS[::2], (None, [0, 30, 656, 4000])):
            call, exact = gradient.call(403, 651, 4200, ends, "cuda")
            check(call | {"max_sms": 7}, exact)
"""
# A wave's inputs are so large that the blocks wait for each other between waves.
LOCKSTEP = """
        x, w = (ternary(rows, 12288, device="cuda", dtype=torch.bfloat16) for rows in (4100, 4608))
        call = {"x": x, "w": w, "out_dtype": torch.float32}
        waiting = [config for config in configs(call) if config.workspace_bytes]
        assert {config.streams_k for config in waiting} == {False, True}
        for config in waiting:
            assert bool((run_forced(call, config) == x.double() @ w.double().T).all()), config.name
            ran.add(config.kernel)
"""


def e4m3(mainloop, *tiles):
    return [GemmKernel("e4m3", "e4m3", mainloop, shape) for shape in tiles]


def decoding(*kind):
    return [GemmKernel(*kind, Shape(m, 128, stages=4, slabs=2, slots=1, swapped=True)) for m in (32, 104)]


# Each has both drivers, and between them they have every kind of helper warp.
CASES = {
    "plain": (DENSE, e4m3("promoted", shapes.T64x64_TWICE, shapes.S16x64, shapes.T192x128)),
    "fast": (DENSE, e4m3("direct", shapes.T64x64, shapes.T64x128, shapes.T128x256)),
    "block": (
        DENSE,
        e4m3("scaled", shapes.S32x64_TWICE, shapes.T128x64) + e4m3("scaled_by_copy", shapes.T128x96),
    ),
    "lockstep": (LOCKSTEP, [GemmKernel("bf16", "bf16", "direct", shapes.T128x256)]),
    "nvfp4": (NVFP4, decoding("bf16", "nvfp4", "decoded")),
    "int4-fp8": (PIECES, decoding("e4m3", "int4_g128_fp8", "decoded_promoted")),
    "gradient": (
        GRADIENT,
        [
            GemmKernel("e4m3", "e4m3", "promoted", shapes.T128x256, fused="gradient"),
            GemmKernel("e4m3", "e4m3", "group_scaled", shapes.GROUP_SCALED, fused="gradient"),
        ],
    ),
}


@pytest.mark.nvcc
def test_the_wrapper_reaches_both_drivers(tmp_path):
    """This needs no GPU, so CI notices when a change to the kernels leaves the wrapper behind."""
    code_that_loads(tmp_path, e4m3("direct", shapes.T64x64, shapes.T128x64), late_warps=True)
    unit = (tmp_path / "unit.so").read_bytes()
    assert re.search(rb"KittensDriver\w*WithLateWarps", unit)
    assert re.search(rb"overlap_kernel\w*WithLateWarps", unit)


@pytest.mark.gpu
@pytest.mark.nvcc
@pytest.mark.parametrize("case", CASES)
def test_late_warps_change_nothing(case, tmp_path):
    calls, kernels = CASES[case]
    assert_runs(
        f"""
        {code_that_loads(tmp_path, kernels, late_warps=True)}
        import faulthandler, itertools, oracle, torch
        from every_kernel import GRADIENTS, Int4Layout, Pairing, Pieces
        from every_kernel import check_every_config, configs, nvfp4_call, run_forced
        from inputs import E4M3, ternary
        faulthandler.dump_traceback_later(120, exit=True)
        VARIANT, ran = {case!r}, set()

        def check(call, exact):
            check_every_config(call, exact, torch.float32)
            ran.update(c.kernel for c in configs(call) if c.streams_k or "group_scaled" in c.kernel)
        {calls}
        assert ran == { {kernel.name for kernel in kernels} }, ran
        """
    )


@pytest.mark.gpu
@pytest.mark.nvcc
def test_late_warps_in_the_experts(tmp_path):
    kernels = [*e4m3("scaled", shapes.T128x64), GemmKernel("bf16", "bf16", "direct", shapes.T128x64)]
    assert_runs(
        f"""
        {code_that_loads(tmp_path, kernels, late_warps=True, others=("rowwise", "moe", "fused_experts"))}
        import faulthandler, itertools
        from moe_oracle import Layer
        from random_moe_calls import check_every_path
        faulthandler.dump_traceback_later(120, exit=True)
        # The longer K goes round the stages several times, and each block takes several tiles.
        for scheme, (experts, hidden) in itertools.product((None, "fp8-block"), [(3, 256), (70, 1152)]):
            layer = Layer(experts, hidden, 512, scheme, "cuda")
            assert {{"gathered", "fused"}} <= {{*check_every_path(layer, *layer.inputs(300, 2))}}
        """
    )
