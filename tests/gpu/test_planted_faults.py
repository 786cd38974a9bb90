"""The kernels' tests must fail when a fault is planted in a copy of the source, and pass when none is."""

import pytest
from edited_kernels import code_that_loads
from inputs import ROOT, run_python

from pytk._build.catalog import GemmKernel, T128x64

FAULTS = {
    "none": ("gemm.cuh", "#pragma once", "#pragma once"),
    "the last column is dropped": ("epilogue/chunk.cuh", "n - at.col)", "n - at.col - 1)"),
    "a row past the edge is stored": ("epilogue/chunk.cuh", "end_row - at.row)", "end_row - at.row + 1)"),
    "a short tile's shares are misplaced": ("inputs/source.cuh", "? input.edge_box_rows :", "? 0 :"),
    "a row takes its neighbour's scale": (
        "epilogue/scaling.cuh",
        "from.rows[row + 8]",
        "from.rows[row + 7]",
    ),
    "a lane gathers the wrong column's bias": ("epilogue/scaling.cuh", "lane, 32, g.n};", "lane, 31, g.n};"),
    "a slab takes the last one's scales": (
        "mainloop/scale_readers.cuh",
        "groups - 1) * k_stride",
        "groups - 2) * k_stride",
    ),
    "w's scales are not fetched again": ("mainloop/scale_copier.cuh", "turn == 31", "turn == 32"),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_fault_has_one_place_in_the_source(fault):
    """This needs no GPU, so CI notices when a change to the kernels leaves a fault behind."""
    name, old, _ = FAULTS[fault]
    assert (ROOT / "kernels" / name).read_text().count(old) == 1


@pytest.mark.gpu
@pytest.mark.nvcc
@pytest.mark.parametrize("fault", FAULTS)
def test_a_planted_fault_is_caught(fault, tmp_path):
    mainloops = "promoted", "scaled", "scaled_by_copy"
    kernels = [GemmKernel("e4m3", "e4m3", mainloop, T128x64) for mainloop in mainloops]
    result = run_python(
        f"""
        {code_that_loads(tmp_path, kernels, [FAULTS[fault]])}
        import runpy
        from every_kernel import Family
        from inputs import E4M3
        test = runpy.run_path({str(ROOT / "tests/gpu/test_every_kernel.py")!r})["test_ragged_batches"]
        for variant in "plain", "block":
            test(Family(E4M3, E4M3, variant), 403, 651, 6)
        """
    )
    assert result.returncode == 0 if fault == "none" else "AssertionError" in result.stderr, result.stderr
