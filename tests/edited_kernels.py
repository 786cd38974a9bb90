"""A few kernels built from an edited copy of the source, to run in place of the built-in ones."""

import shutil
import subprocess

from inputs import ROOT

from pytk._build import catalog
from pytk._build.files import GENERATED, THUNDERKITTENS
from pytk._build.toolchain import NVCC_FLAGS, find_nvcc


def code_that_loads(folder, kernels, edits):
    """An edit is a file, the one place in it to change, and the new text."""
    copy = shutil.copytree(ROOT / "kernels", folder / "kernels")
    for name, old, new in edits:
        text = (copy / name).read_text()
        assert text.count(old) == 1, (name, old)
        (copy / name).write_text(text.replace(old, new))
    (folder / "unit.cu").write_text(catalog.gemm_source(kernels))
    nvcc, unit = find_nvcc(), folder / "unit.so"
    includes = [copy, GENERATED, THUNDERKITTENS / "include", THUNDERKITTENS / "prototype"]
    flags = [*NVCC_FLAGS, *(f"-I{include}" for include in includes), f"-L{nvcc.lib}", "-shared"]
    subprocess.run([nvcc.path, *flags, folder / "unit.cu", "-o", unit], check=True, capture_output=True)
    return f"import pytk._C; pytk._C._set_builtin_unit({bytes(unit)!r})"
