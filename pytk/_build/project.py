"""The ninja build of the built-in unit and of pytk._C."""

import importlib.util
import os
import re
import shlex
import shutil
import subprocess
import sys
import sysconfig
from collections.abc import Iterable
from pathlib import Path

from . import thunderkittens
from .catalog import builtin_sources
from .files import (
    BUILTIN_UNIT,
    GENERATED,
    HEADERS,
    INCLUDE,
    PACKAGE,
    PTXAS_REPORT,
    BuildError,
    files_under,
    mirror,
    write_if_changed,
)
from .toolchain import NVCC_FLAGS, Nvcc, require_nvcc
from .wgmma import wgmma_header

# Commands run in build/ and name files relative to it, so the checkout's own path is never parsed.
_RULES = """
rule nvcc
  command = mkdir -p $out.kept && $nvcc $nvcc_flags --keep --keep-dir $out.kept -MD -MF $out.d $
      -c $in -o $out 2> $out.log && mv $out.kept/*.ptx $out.ptx && rm -r $out.kept || (cat $out.log; exit 1)
  depfile = $out.d
  deps = gcc
  description = nvcc $in
rule link_unit
  command = $nvcc -shared $nvcc_link_flags $in -o $out
  description = link $out
rule cxx
  command = $cxx $cxx_flags -MMD -MF $out.d -c $in -o $out
  depfile = $out.d
  deps = gcc
  description = c++ $in
rule link_module
  command = $cxx $cxx_flags -shared -s $in -ldl -o $out
  description = link $out
"""


def _command_text(words: Iterable[object]) -> str:
    return shlex.join(str(word) for word in words).replace("$", "$$")


def _package_folder(name: str) -> Path | None:
    spec = importlib.util.find_spec(name)
    return Path(spec.origin).parent if spec and spec.origin else None


def _copy_binding_headers(target: Path) -> None:
    """An isolated build finds them in a new folder each time. Copies keep the build incremental."""
    pybind11 = _package_folder("pybind11")
    if pybind11 is None:
        raise BuildError("the build needs pybind11: pip install pybind11")
    mirror(pybind11 / "include/pybind11", target / "pybind11")
    for package, header in (("tvm_ffi", "include/dlpack/dlpack.h"), ("torch", "include/ATen/dlpack.h")):
        if (folder := _package_folder(package)) and (folder / header).is_file():
            write_if_changed(target / "dlpack.h", (folder / header).read_bytes())
            return
    raise BuildError("the build needs dlpack.h, from torch 2.10 or later or from apache-tvm-ffi")


def _ninja_file(nvcc: Nvcc, unit_sources: list[str], binding_sources: list[str], module: str) -> str:
    includes = ["../kernels", "../pytk/_include/generated"]
    includes += [f"../pytk/_include/thunderkittens/{part}" for part in ("include", "prototype")]
    system_includes = ["include", nvcc.include, sysconfig.get_path("include")]
    variables: dict[str, Iterable[object]] = {
        "nvcc": [nvcc.path],
        "nvcc_flags": [*NVCC_FLAGS, *(f"-I{folder}" for folder in includes)],
        "nvcc_link_flags": [
            "-arch=sm_90a",
            "--no-device-link",
            f"-L{nvcc.lib}",
            "-Xlinker=-s,--exclude-libs,ALL",
        ],
        "cxx": shlex.split(os.environ.get("CXX") or "g++"),
        # A call crosses a dozen small files, so link-time inlining shortens it.
        "cxx_flags": [
            *("-std=c++20", "-O3", "-flto=auto", "-fno-plt", "-Wall", "-fPIC", "-fvisibility=hidden"),
            "-I../kernels",
            *(f"-isystem{folder}" for folder in system_includes),
        ],
    }
    lines = [f"{name} = {_command_text(words)}" for name, words in variables.items()]
    objects = {source: f"{module}.dir/{source.removeprefix('../')}.o" for source in binding_sources}
    lines.append(_RULES)
    lines += [f"build {source}.o: nvcc {source}" for source in unit_sources]
    lines += [f"build {target}: cxx {source}" for source, target in objects.items()]
    lines.append(f"build {BUILTIN_UNIT.name}: link_unit {' '.join(f'{source}.o' for source in unit_sources)}")
    lines.append(f"build {module}: link_module {' '.join(objects.values())}")
    return "\n".join(lines) + "\n"


def _jobs() -> int:
    return int(os.environ.get("MAX_JOBS") or len(os.sched_getaffinity(0)))


def _run_ninja(folder: Path) -> None:
    ninja = shutil.which("ninja") or shutil.which("ninja", path=os.path.dirname(sys.executable))
    if ninja is None:
        raise BuildError("the build needs ninja: pip install ninja")
    if subprocess.run([ninja, "-C", folder, "-j", str(_jobs())]).returncode:
        raise BuildError("compiling pytk failed; the compiler's messages are above")


def _compiler_report(compiled: Path) -> str:
    """ptxas's messages, and which of the instructions that matter each kernel was given."""
    lines = [Path(f"{compiled}.log").read_text()]
    for kernel in Path(f"{compiled}.ptx").read_text().split(".entry ")[1:]:
        found = sorted(set(re.findall(r"\b(wgmma\.mma_async|mma\.sync|cp\.async\.bulk\.tensor)", kernel)))
        lines.append(f"opcodes of {kernel.partition('(')[0]}: {' '.join(found)}")
    return "\n".join(lines) + "\n"


def _check_not_serialized(report: str, nvcc: Nvcc) -> None:
    """ptxas only leaves a note where it runs wgmma one at a time, and pip would hide that."""
    if notes := re.findall(r".*\(C75\d\d\).*serializ.*", report):
        raise BuildError(
            f"{nvcc.path} (CUDA {nvcc.version[0]}.{nvcc.version[1]}) serialised wgmma in {len(notes)} "
            "kernels, which would make them far slower. Set CUDA_HOME to another toolkit, such as 13.0.\n"
            + notes[0]
        )


def build(root: Path) -> list[Path]:
    """Brings the products in the source tree up to date, and returns the files that a wheel must add."""
    nvcc, folder = require_nvcc(), root / "build"
    thunderkittens.provide(root)
    mirror(root / "kernels", HEADERS, without=("binding/*", "*.cpp"))
    write_if_changed(GENERATED / "pytk_wgmma.cuh", wgmma_header())
    _copy_binding_headers(folder / "include")
    units = {f"units/{name}.cu": text for name, text in builtin_sources(_jobs()).items()}
    for name, text in units.items():
        write_if_changed(folder / name, text)
    binding = [f"../{path.relative_to(root)}" for path in sorted(root.glob("kernels/**/*.cpp"))]
    module = f"_C{sysconfig.get_config_var('EXT_SUFFIX')}"
    write_if_changed(folder / "build.ninja", _ninja_file(nvcc, list(units), binding, module))
    _run_ninja(folder)

    report = "".join(_compiler_report(folder / f"{name}.o") for name in units)
    _check_not_serialized(report, nvcc)
    libraries = [
        write_if_changed(PACKAGE / name, (folder / name).read_bytes(), 0o755)
        for name in (BUILTIN_UNIT.name, module)
    ]
    write_if_changed(PTXAS_REPORT, report)
    return [*files_under(INCLUDE), *libraries]
