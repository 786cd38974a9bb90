"""Which kernels are built in, and the source that instantiates them."""

from dataclasses import dataclass
from itertools import groupby


@dataclass(frozen=True)
class GemmKernel:
    x_type: str
    w_type: str
    mainloop: str
    tile_m: int
    tile_n: int
    stages: int
    unroll: int = 1
    slots: int = 2
    driver: int = 0
    slabs: int = 1
    swapped: bool = False
    w_transposed: bool = False
    blocks_per_sm: int = 1

    batch: int = 1
    skew: int = 0

    @property
    def name(self) -> str:
        return f"{self.x_type}_{self.mainloop}_{self.tile_m}x{self.tile_n}{'S' * self.swapped}{'T' * self.w_transposed}_k{self.slabs}s{self.stages}d{self.driver}b{self.blocks_per_sm}{'B' * (self.batch > 1)}{'K' * self.skew}"

    def source(self) -> str:
        flags = f"{str(self.swapped).lower()}, {str(self.w_transposed).lower()}"
        driver = f"OverlapDriver<gemm, {self.unroll}>" if self.driver else "KittensDriver<gemm>"
        return f"""
namespace {self.name} {{
using tile = Tile<DType::{self.x_type}, DType::{self.w_type}, {self.tile_m}, {self.tile_n}, {self.slabs}, {flags}>;
struct gemm : gemm_template<tile, {self.mainloop.title()}Mainloop<tile>, TileStoreEpilogue<tile, {self.slots}, {self.batch}>, {self.stages}, {self.blocks_per_sm}> {{ static constexpr bool SKEW = {self.skew}; }};
const bool added = add_gemm<gemm, {driver}>("{self.name}");
}}
"""


def builtin_kernels() -> list[GemmKernel]:
    K = GemmKernel
    ks = []
    for e in (("e4m3", "e4m3", "promoted"), ("fp16", "fp16", "direct"), ("e4m3", "e4m3", "direct")):
        u = 4 if e[2] == "promoted" else 1
        ks += [K(*e, 128, n, s, u, driver=1) for n, s in ((256, 4), (224, 4), (176, 5), (128, 6))]
        if u == 1:
            ks += [K(*e, 192, 176, 4, 1, 1, driver=1)]
        if e[0] == "e4m3":
            ks += [K(*e, 128, 256, 4, u, driver=1, batch=2), K(*e, 128, 256, 4, u, driver=1, skew=1)]
        if e == ("e4m3", "e4m3", "direct"):
            continue
        ks += [K(*e, 128, 96, 6, u, driver=1)]
        ks += [K(*e, m, 128, s, u, driver=1, swapped=True) for m, s in ((224, 4), (160, 5), (96, 6))]
        for m, n, k, s, b in ((128, 64, 2, 4, 1), (64, 128, 2, 4, 1), (64, 64, 2, 6, 1), (64, 64, 2, 3, 2), (64, 32, 2, 4, 2)):
            ks.append(K(*e, m, n, s, slots=1 + (n > 64), slabs=k, blocks_per_sm=b))
        for m, n, k, s, b in ((16, 64, 2, 5, 2), (16, 64, 4, 5, 1), (32, 64, 2, 4, 2), (32, 128, 2, 5, 1)):
            ks.append(K(*e, m, n, s, slots=1, slabs=k, swapped=True, blocks_per_sm=b))
    ks += [K("int8", "int8", "direct", 128, 256, 4, driver=1), K("int8", "int8", "direct", 16, 64, 5, 1, 1, slabs=2, swapped=True, blocks_per_sm=2)]
    e = ("fp16", "fp16", "direct")
    ks += [K(*e, 128, 256, 4, driver=1, w_transposed=True), K(*e, 16, 64, 5, 1, 1, slabs=2, swapped=True, blocks_per_sm=2, w_transposed=True)]
    return ks


def builtin_sources() -> dict[str, str]:
    head = '#include "gemm.cuh"\n#include "unit.cuh"\nusing namespace pytk;\n'
    kernels = builtin_kernels()
    return {f"gemm_{i}": head + "".join(kernel.source() for kernel in kernels[i::4]) for i in range(4)}
