"""Finds nvcc, and holds the flags that every unit is compiled with."""

import contextlib
import os
import re
import shutil
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

from .files import BuildError

# 12.8's ptxas runs every kernel's wgmma one at a time (its note C7515), which makes them far slower.
OLDEST_CUDA = (12, 9)
NVCC_WHEELS = [
    f"nvidia-{name}==13.0.*" for name in ("cuda-nvcc", "nvvm", "cuda-crt", "cuda-runtime", "cuda-cccl")
]
# wgmma exists only on sm_90a, so TORCH_CUDA_ARCH_LIST has no say.
NVCC_FLAGS = [
    "-std=c++20",
    "-O3",
    "-DNDEBUG",
    "-DKITTENS_HOPPER",
    "--expt-relaxed-constexpr",
    "--expt-extended-lambda",
    "-gencode=arch=compute_90a,code=sm_90a",
    "-Xcompiler=-fPIC,-fvisibility=hidden",
    "-Xptxas=-v",
]


@dataclass(frozen=True)
class Nvcc:
    path: Path
    version: tuple[int, int]
    include: Path
    lib: Path


def _probe(path: Path) -> Nvcc | None:
    """Asks the compiler where its toolkit is: the one on PATH may be a wrapper script."""
    try:
        plan = subprocess.run([path, "--dryrun", "-c", "probe.cu"], capture_output=True, text=True).stderr
    except OSError:
        return None
    top = re.search(r"^#\$ TOP=(.*)$", plan, re.MULTILINE)
    version = re.search(r"__CUDACC_VER_MAJOR__=(\d+).*?__CUDACC_VER_MINOR__=(\d+)", plan)
    if not version:
        return None
    include = re.search(r'^#\$ INCLUDES="-I([^"]*)"', plan, re.MULTILINE)
    root = Path(top[1]).resolve() if top else Path("/usr")
    headers = Path(include[1]).resolve() if include else root / "include"
    return Nvcc(path, (int(version[1]), int(version[2])), headers, root / "lib")


def _candidates() -> list[Path]:
    places = [Path(home, "bin/nvcc") for name in ("CUDA_HOME", "CUDA_PATH") if (home := os.environ.get(name))]
    if on_path := shutil.which("nvcc"):
        places.append(Path(on_path))
    places.append(Path("/usr/local/cuda/bin/nvcc"))
    places += [Path(entry, "nvidia/cu13/bin/nvcc") for entry in sys.path]
    return [place.absolute() for place in places if os.path.isfile(place)]


def toolkit_version() -> str | None:
    """That of the first nvcc's headers, if they lie beside it. Nothing is run."""
    for place in _candidates()[:1]:
        with contextlib.suppress(OSError):
            header = (place.resolve().parent.parent / "include/cuda_runtime_api.h").read_bytes()
            if found := re.search(rb"#define CUDART_VERSION +(\d+)", header):
                return found[1].decode()
    return None


def find_nvcc() -> Nvcc | None:
    """The first recent enough nvcc in CUDA_HOME, CUDA_PATH, PATH, /usr/local/cuda or NVIDIA's wheels."""
    found = map(_probe, _candidates())
    return next((nvcc for nvcc in found if nvcc and nvcc.version >= OLDEST_CUDA), None)


def require_nvcc() -> Nvcc:
    if nvcc := find_nvcc():
        return nvcc
    wheels = " ".join(f"'{wheel}'" for wheel in NVCC_WHEELS)
    raise BuildError(f"{no_nvcc()}. Set CUDA_HOME, or run: pip install {wheels}")


def no_nvcc() -> str:
    return (
        f"pytk found no working nvcc {OLDEST_CUDA[0]}.{OLDEST_CUDA[1]} or later. It also needs g++, and "
        "earlier versions serialise wgmma (ptxas's note C7515)"
    )
