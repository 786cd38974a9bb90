"""Times a cold build of examples/fp8_matmul.cu by load_kernel and by torch's load_inline.

It needs a CUDA build of torch, and no GPU.
"""

import os
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

from torch.utils.cpp_extension import load_inline

import pytk
from pytk._build.files import THUNDERKITTENS
from pytk._build.toolchain import NVCC_FLAGS, require_nvcc

KERNEL = Path(__file__).parent.parent / "examples/fp8_matmul.cu"
DECLARATION = "void run(torch::Tensor a, torch::Tensor b, torch::Tensor c, double scale)"
# The least that a hand-made binding needs. It checks nothing.
BINDING = f"""
template <class Layout>
Layout layout_of(torch::Tensor t) {{
  return make_gl<Layout>(uint64_t(t.data_ptr()), 1, 1, t.size(0), t.size(1));
}}
{DECLARATION} {{
  using G = matmul_layout::globals;
  const G globals{{layout_of<decltype(G::A)>(a), layout_of<decltype(G::B)>(b), layout_of<decltype(G::C)>(c),
                  float(scale)}};
  constexpr int shared = kittens::MAX_SHARED_MEMORY - 1024;
  cudaFuncSetAttribute(kernel<matmul>, cudaFuncAttributeMaxDynamicSharedMemorySize, shared);
  kernel<matmul><<<132, 384, shared>>>(globals);
}}
"""


def with_pytk() -> None:
    pytk.load_kernel(KERNEL, "matmul", "A, B, scale -> C")


def with_torch(folder: str) -> None:
    conversions = ["HALF_OPERATORS", "HALF_CONVERSIONS", "BFLOAT16_CONVERSIONS", "HALF2_OPERATORS"]
    load_inline(
        "fp8_matmul",
        f"{DECLARATION};",
        KERNEL.read_text() + BINDING,
        functions=["run"],
        extra_cuda_cflags=[*NVCC_FLAGS, *(f"-U__CUDA_NO_{name}__" for name in conversions)],
        extra_ldflags=[f"-L{require_nvcc().include.parent / 'lib/stubs'}", "-lcuda"],
        extra_include_paths=[str(THUNDERKITTENS / part) for part in ("include", "prototype")],
        build_directory=folder,
    )


def seconds(action: Callable[[], None]) -> float:
    start = time.perf_counter()
    action()
    return time.perf_counter() - start


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        os.environ["PYTK_CACHE_DIR"] = folder
        cold, warm = seconds(with_pytk), seconds(with_pytk)
        print(f"load_kernel: cold {cold:.1f} s, warm {warm:.3f} s", flush=True)
        peer = seconds(lambda: with_torch(folder))
        print(f"load_inline: cold {peer:.1f} s, which is {peer / cold:.1f} times as long")


if __name__ == "__main__":
    main()
