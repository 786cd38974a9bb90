"""The kernels' tests must fail when a fault is planted in a copy of the source, and pass when none is."""

import shutil
import subprocess

import pytest
from inputs import ROOT, run_python

from pytk._build import catalog
from pytk._build.files import GENERATED, THUNDERKITTENS
from pytk._build.toolchain import NVCC_FLAGS, find_nvcc

pytestmark = [pytest.mark.gpu, pytest.mark.nvcc]

FAULTS = {
    "none": ("gemm.cuh", "#pragma once", "#pragma once"),
    "the last column is dropped": ("epilogue/chunk.cuh", "n - at.col)", "n - at.col - 1)"),
    "a row past the edge is stored": ("epilogue/chunk.cuh", "end_row - at.row)", "end_row - at.row + 1)"),
    "a short tile's shares are misplaced": ("inputs/source.cuh", "? input.edge_box_rows :", "? 0 :"),
    "a row takes its neighbour's scale": (
        "epilogue/scaling.cuh",
        "first_row, 8, rows.limit",
        "first_row, 7, rows.limit",
    ),
    "a slab takes the last one's scales": (
        "mainloop/scale_readers.cuh",
        "groups - 1) * k_stride",
        "groups - 2) * k_stride",
    ),
    "w's scales are not fetched again": ("mainloop/scale_copier.cuh", "turn == 31", "turn == 32"),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_planted_fault_is_caught(fault, tmp_path):
    name, right, wrong = FAULTS[fault]
    planted = shutil.copytree(ROOT / "kernels", tmp_path / "kernels") / name
    assert planted.read_text().count(right) == 1
    planted.write_text(planted.read_text().replace(right, wrong))
    kernels = [
        catalog.GemmKernel("e4m3", "e4m3", mainloop, catalog.T128x64)
        for mainloop in ("promoted", "scaled", "scaled_by_copy")
    ]
    (tmp_path / "unit.cu").write_text(catalog.gemm_source(kernels))
    nvcc, unit = find_nvcc(), tmp_path / "unit.so"
    folders = [tmp_path / "kernels", GENERATED, THUNDERKITTENS / "include", THUNDERKITTENS / "prototype"]
    flags = [*NVCC_FLAGS, *(f"-I{folder}" for folder in folders), f"-L{nvcc.lib}", "-shared"]
    subprocess.run([nvcc.path, *flags, tmp_path / "unit.cu", "-o", unit], check=True, capture_output=True)
    result = run_python(
        f"""
        import pytk._C, runpy
        from every_kernel import Family
        from inputs import E4M3
        pytk._C._set_builtin_unit({bytes(unit)!r})
        test = runpy.run_path({str(ROOT / "tests/gpu/test_every_kernel.py")!r})["test_ragged_batches"]
        for variant in "plain", "block":
            test(Family(E4M3, E4M3, variant), 403, 651, 6)
        """
    )
    assert result.returncode == 0 if fault == "none" else "AssertionError" in result.stderr, result.stderr
