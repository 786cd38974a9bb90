"""What the compiler made of the built-in kernels, from the report that the build ships."""

import re
import subprocess

import pytest

import pytk._C as _C
from pytk._build.files import BUILTIN_UNIT, PTXAS_REPORT

REPORT = PTXAS_REPORT.read_text()


def test_every_kernel_compiled_for_hopper_without_spills():
    entries = re.findall(r"Compiling entry function '(\w+)' for 'sm_90a'", REPORT)
    assert len(entries) == len(_C._kernel_names())
    frames = re.findall(r"properties for (\w+)\s+(\d+) bytes stack frame, (\d+) bytes spill stores", REPORT)
    assert {name for name, *_ in frames} >= set(entries)
    assert [frame for frame in frames if frame[1:] != ("0", "0")] == []


def test_ptxas_left_no_note():
    """Serialised wgmma and an ignored setmaxnreg come as coded notes, not as errors."""
    assert re.findall(r".*(?:\(C\d+\)|serializ|Performance Loss|warning).*", REPORT) == []


@pytest.mark.parametrize("name", [name for name in _C._kernel_names() if name.startswith("gemm")])
def test_every_gemm_is_made_of_wgmma_and_tma(name):
    (opcodes,) = re.findall(rf"^opcodes of \w*\d{name}\d\w*: (.*)$", REPORT, re.MULTILINE)
    assert {"wgmma.mma_async", "cp.async.bulk.tensor"} <= set(opcodes.split())
    assert "mma.sync" not in opcodes.split()


@pytest.mark.parametrize("library", [BUILTIN_UNIT, _C.__file__], ids=["unit", "module"])
def test_neither_torch_nor_cuda_is_linked(library):
    linked = subprocess.run(["ldd", library], capture_output=True, text=True, check=True).stdout
    assert "libc.so" in linked
    assert re.findall(r"^\s*lib(?:torch|c10|cu)\S*", linked, re.MULTILINE) == []
