"""Compilers and drivers that cannot give fast, running kernels."""

from pathlib import Path

import pytest

import pytk._C as _C
from pytk._build import project, toolchain
from pytk._build.files import PTXAS_REPORT, BuildError

# As nvcc 12.8 prints it.
NOTE = (
    "ptxas info    : (C7515) Potential Performance Loss: wgmma.mma_async instructions are serialized due to "
    "non wgmma instructions defining accumulator registers of a wgmma between start and end of the pipeline "
    "stage in the function 'gemm'"
)


def test_nvcc_12_8_is_refused_with_the_reason(tmp_path, monkeypatch):
    (nvcc := tmp_path / "nvcc").write_text(
        "#!/bin/sh\necho __CUDACC_VER_MAJOR__=12 __CUDACC_VER_MINOR__=8 >&2\n"
    )
    nvcc.chmod(0o755)
    monkeypatch.setattr(toolchain, "_candidates", lambda: [nvcc])
    with pytest.raises(BuildError, match=r"12\.9 or later.*C7515"):
        toolchain.require_nvcc()
    nvcc.write_text(nvcc.read_text().replace("=8", "=9"))
    assert toolchain.require_nvcc().version == (12, 9)


def test_a_build_that_serialised_wgmma_fails():
    nvcc = toolchain.Nvcc(Path("nvcc"), (14, 0), Path(), Path())
    project._check_not_serialized(report := PTXAS_REPORT.read_text(), nvcc)
    with pytest.raises(BuildError, match=r"CUDA 14\.0\) serialised wgmma(.|\n)*C7515"):
        project._check_not_serialized(report + NOTE, nvcc)


def test_a_cuda_12_driver_is_told_how_to_build_kernels_that_it_runs():
    advice = _C._driver_advice(12080)
    assert "supports CUDA 12.8" in advice and "cuda-nvcc-impl=12.9" in advice and "pip install" in advice
    assert "pip install" not in _C._driver_advice(13000)
