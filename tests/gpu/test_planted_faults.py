"""The kernels' tests must fail when a hook plants a fault, and pass when none does."""

import pytest
from hooked_kernels import HOOKS, code_that_loads
from inputs import ROOT, run_python

from pytk._build.catalog import GemmKernel
from pytk._build.shapes import GROUP_SCALED, Shape, T128x64

FAULTS = [
    "drop_the_last_column",
    "store_a_row_too_many",
    "misplace_edge_boxes",
    "take_a_neighbours_scale",
    "gather_the_wrong_bias",
    "repeat_a_slabs_scales",
    "keep_old_w_scales",
    "drop_a_partial_sum",
]
WRONG_ZERO_POINT = "take_a_neighbours_zero_point"
EXPERT_FAULTS = [
    "gather_another_row",
    "sort_the_wrong_token",
    "drop_a_strips_share",
    "choose_an_expert_again",
]
# The source files that each is built into, and the test that must catch it with its arguments.
OTHER_FAULTS = {
    "take_the_next_groups_slab": (
        (),
        "gpu/test_weight_gradients.py",
        "test_ragged_gradients(GRADIENTS[2], [1, 900])",
    ),
    "take_a_neighbours_group_scale": (
        (),
        "gpu/test_weight_gradients.py",
        "test_ragged_gradients(GRADIENTS[2], None)",
    ),
    "leave_out_a_warp": (
        ("rowwise",),
        "gpu/test_row_passes.py",
        "test_a_norm_of_many_rows(torch.bfloat16, 'row')",
    ),
    "drop_a_team_members_sums": (
        ("moe", "skinny_experts"),
        "calls/test_moe.py",
        "assert_skinny_path(Layer(2, 1024, 64, 'int4', 'cuda'), [3, 20])",
    ),
    "drop_a_warps_share": (("few_rows",), "gpu/test_few_rows.py", "test_plain_weights(PAIRINGS[0])"),
    "miss_a_lines_first_values": (
        ("both_ways",),
        "train/test_both_ways.py",
        "test_each_orientation_is_quantizes('group', torch.bfloat16, 'cuda')",
    ),
}


def test_the_kernels_have_these_hooks_and_no_others():
    """This needs no GPU, so CI notices when a change to the kernels leaves a fault behind."""
    assert {*FAULTS, *OTHER_FAULTS, *EXPERT_FAULTS, WRONG_ZERO_POINT, "every_lane_arrives"} == HOOKS


@pytest.mark.gpu
@pytest.mark.nvcc
@pytest.mark.parametrize("fault", [None, *FAULTS])
def test_a_planted_fault_is_caught(fault, tmp_path):
    mainloops = "promoted", "scaled", "scaled_by_copy"
    kernels = [GemmKernel("e4m3", "e4m3", mainloop, T128x64) for mainloop in mainloops]
    result = run_python(
        f"""
        {code_that_loads(tmp_path, kernels, fault)}
        import runpy
        from every_kernel import Pairing
        from inputs import E4M3
        test = runpy.run_path({str(ROOT / "tests/gpu/test_every_kernel.py")!r})["test_ragged_batches"]
        for variant in "plain", "block":
            test(Pairing(E4M3, E4M3, variant), 403, 651, 6)
        """
    )
    assert "AssertionError" in result.stderr if fault else result.returncode == 0, result.stderr


@pytest.mark.gpu
@pytest.mark.nvcc
@pytest.mark.parametrize("fault", [None, WRONG_ZERO_POINT])
def test_a_fault_in_decoding_is_caught(fault, tmp_path):
    kernel = GemmKernel("bf16", "int4_g32", "decoded", Shape(128, 128, stages=4, swapped=True))
    result = run_python(
        f"""
        {code_that_loads(tmp_path, [kernel], fault)}
        import runpy, torch
        from every_kernel import Int4Layout, Pieces
        test = runpy.run_path({str(ROOT / "tests/gpu/test_every_piece_kernel.py")!r})["test_ragged_batches"]
        test(Pieces(Int4Layout(32, fp8=False), torch.bfloat16), 403, 651, 1104, 6)
        """
    )
    assert "AssertionError" in result.stderr if fault else result.returncode == 0, result.stderr


@pytest.mark.gpu
@pytest.mark.nvcc
@pytest.mark.parametrize("is_planted", [False, True])
@pytest.mark.parametrize("fault", OTHER_FAULTS)
def test_a_fault_in_training_or_in_a_layer_is_caught(fault, is_planted, tmp_path):
    sources, file, call = OTHER_FAULTS[fault]
    kernels = [] if sources else [GemmKernel("e4m3", "e4m3", "group_scaled", GROUP_SCALED, fused="gradient")]
    result = run_python(
        f"""
        {code_that_loads(tmp_path, kernels, fault if is_planted else None, others=sources)}
        import runpy
        eval({call!r}, runpy.run_path({str(ROOT / "tests" / file)!r}))
        """
    )
    assert "AssertionError" in result.stderr if is_planted else result.returncode == 0, result.stderr


@pytest.mark.gpu
@pytest.mark.nvcc
@pytest.mark.parametrize("fault", [None, *EXPERT_FAULTS])
def test_a_fault_in_the_experts_or_the_router_is_caught(fault, tmp_path):
    kernels = [GemmKernel("bf16", "bf16", "direct", T128x64)]
    result = run_python(
        f"""
        {code_that_loads(tmp_path, kernels, fault, others=("moe", "fused_experts"))}
        import pytk
        from moe_oracle import Layer, assert_routed
        from random_moe_calls import check_every_path
        layer = Layer(3, 256, 128, None, "cuda")
        for tokens in 2, 150:
            x, ids, weights = layer.inputs(tokens, 2)
            check_every_path(layer, x, ids, weights)
        router = layer.gate_up[0]
        assert_routed(*pytk.route(x, router, 4), x, router, 4)
        """
    )
    assert "AssertionError" in result.stderr if fault else result.returncode == 0, result.stderr
