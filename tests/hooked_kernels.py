"""A few kernels built with a test hook on, or inside a wrapper, to run in place of the built-in ones."""

import re
import subprocess

from inputs import ROOT

from pytk._build import catalog
from pytk._build.files import GENERATED, THUNDERKITTENS
from pytk._build.toolchain import NVCC_FLAGS, find_nvcc

# kernels/abi/test_hooks.h says what a hook is.
HOOKS = {
    name
    for path in (ROOT / "kernels").rglob("*.cuh")
    for name in re.findall(r"PYTK_HOOKED\((\w+)\)", path.read_text())
}


def code_that_loads(folder, kernels, hook=None, late_warps=False, others=()):
    """`others` names built-in source files to add."""
    assert hook is None or hook in HOOKS
    head = f'#define PYTK_TEST_HOOK "{hook}"\n' if hook else ""
    head += '#include "late_warps.cuh"\n' * late_warps
    wrapper = "WithLateWarps" if late_warps else "std::type_identity_t"
    builtin = catalog.builtin_sources() | {"fused_experts": catalog.fused_experts_source(wrapper)}
    sources = {"gemms": catalog.gemm_source(kernels, wrapper)} | {name: builtin[name] for name in others}
    for name, text in sources.items():
        (folder / f"{name}.cu").write_text(head + text)
    nvcc, unit = find_nvcc(), folder / "unit.so"
    includes = [ROOT / "kernels", ROOT / "tests/gpu", GENERATED]
    includes += [THUNDERKITTENS / "include", THUNDERKITTENS / "prototype"]
    flags = [*NVCC_FLAGS, *(f"-I{include}" for include in includes), f"-L{nvcc.lib}", "-shared"]
    files = [folder / f"{name}.cu" for name in sources]
    subprocess.run([nvcc.path, *flags, *files, "-o", unit], check=True, capture_output=True)
    return f"import pytk._C; pytk._C._set_builtin_unit({bytes(unit)!r})"
