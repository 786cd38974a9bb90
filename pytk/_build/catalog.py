"""Which kernels are built in, and the source that instantiates them.

M, N, K, the cluster, the scales' strides and the output type are run-time values, so a kernel is just its
input types, its main loop and a shape.
"""

from dataclasses import dataclass, replace
from functools import partial


@dataclass(frozen=True)
class Shape:
    tile_m: int
    tile_n: int
    stages: int
    slabs: int = 1  # of 128 bytes of K in a stage; small tiles take several to spread a stage's fixed cost
    slots: int = 2  # of 2 KB for each warp's output
    swapped: bool = False
    blocks_per_sm: int = 1  # with 2, the next call's blocks are ready before this one's finish
    scalars_only: bool = False  # no shared memory is left for a bias or row scales


# Three stages with slots for a whole tile measured 1 to 2% slower than four with slots for half of one.
T128x256 = Shape(128, 256, stages=4)
T128x240 = Shape(128, 240, stages=4)
T128x224 = Shape(128, 224, stages=4)
T128x208 = Shape(128, 208, stages=4)
T128x192 = Shape(128, 192, stages=5, slots=1)
T128x176 = Shape(128, 176, stages=5)
T128x160 = Shape(128, 160, stages=5)
T128x128 = Shape(128, 128, stages=6)
T128x96 = Shape(128, 96, stages=7, slots=1)
T128x80 = Shape(128, 80, stages=7)
T192x176 = Shape(192, 176, stages=4, slots=1)
T192x128 = Shape(192, 128, stages=5, slots=1)

T128x64 = Shape(128, 64, stages=8, slots=1)
T64x128 = Shape(64, 128, stages=4, slabs=2)
T64x96 = Shape(64, 96, stages=5, slabs=2)
T64x64 = Shape(64, 64, stages=6, slabs=2, slots=1)
T64x64_TWICE = Shape(64, 64, stages=3, slabs=2, slots=1, blocks_per_sm=2)
T64x32_TWICE = Shape(64, 32, stages=4, slabs=2, slots=1, blocks_per_sm=2)

_swapped = partial(Shape, swapped=True)
S224x128 = _swapped(224, 128, stages=4)
S32x64_TWICE = _swapped(32, 64, stages=4, slabs=2, slots=1, blocks_per_sm=2)
S16x64 = _swapped(16, 64, stages=5, slabs=4, slots=1)
S16x64_TWICE = _swapped(16, 64, stages=5, slabs=2, slots=1, blocks_per_sm=2)
# M is a count of tokens and may be anything. Stream-K fills the last wave, so the heights need only cover M
# with little to spare. Of those in steps of 8, these are the ones that the others could not stand in for.
_ANY_M = [
    S224x128,
    _swapped(200, 128, stages=5, slots=1),
    _swapped(176, 128, stages=5),
    _swapped(152, 128, stages=5),
    _swapped(136, 128, stages=5),
    _swapped(120, 128, stages=6),
    _swapped(104, 128, stages=6),
    _swapped(104, 192, stages=5, slots=1),
    _swapped(104, 64, stages=5, slabs=2, slots=1),
    _swapped(80, 64, stages=5, slabs=2),
]

_SMALL = [T128x64, T64x96, T64x64_TWICE, T64x32_TWICE, S32x64_TWICE, S16x64, S16x64_TWICE]
_COMMON = [T128x256, T128x224, T128x176, T128x128, T128x96, *_SMALL]
_FLOATS = [*_COMMON, T128x208, T128x160, T128x80, *_ANY_M]
# Three warpgroups have few registers to spare, for promoting, for scaling or for converting integer sums.
_HALF = [*_FLOATS, T128x192, T64x128, _swapped(168, 192, stages=4, slots=1)]
_HALF += [_swapped(80, 128, stages=4, slabs=2, slots=1)]
_FAST = [*_HALF, T192x176]
_HALF += [_swapped(288, 128, stages=4, slots=1), _swapped(272, 128, stages=4, slots=1)]
_PROMOTED = [*_FLOATS, T128x240, T192x128, T64x64, _swapped(240, 128, stages=4)]
_PROMOTED += [_swapped(64, 128, stages=4, slabs=2, slots=1)]
_INT8 = [*_COMMON, T64x64, S224x128]
# The ring of scales takes some shared memory and some registers.
_WIDEST_SCALED = replace(T128x256, scalars_only=True)
_SCALED_WIDE = [_WIDEST_SCALED, replace(T128x128, slots=1), T128x64]
_SCALED = [*_SCALED_WIDE, T128x224, T128x160, _swapped(96, 128, stages=6), T64x64_TWICE]
_SCALED += [S32x64_TWICE, replace(S16x64_TWICE, stages=4)]
_SCALED_BY_COPY = [*_SCALED_WIDE, replace(T128x192, stages=4, slots=2), T128x96]
_SCALED_BY_COPY += [T128x80, replace(T192x128, stages=4, slots=2)]
_SCALED_BY_COPY += [T128x160, Shape(64, 128, stages=8)]
# The wide ones serve experts with few rows each, whose K may be too short to hide a narrow tile's start.
_BLOCK_SCALED = [
    _swapped(136, 128, stages=5),
    _swapped(64, 128, stages=4, slabs=2, slots=1),
    _swapped(80, 192, stages=5, slots=1),
    _swapped(48, 192, stages=6, slots=1),
    _swapped(32, 192, stages=3, slabs=2, slots=1),
    _swapped(32, 256, stages=5, slots=1),
    S16x64,
]
# Rarer calls get fewer shapes, which keeps the build short.
_FEW = [T128x256, T128x64, S16x64_TWICE]
_FEW_SCALED = [T128x224, S32x64_TWICE]
_TRANSPOSED = [T128x256, T128x128, T64x64, S16x64_TWICE]

# NVFP4 weights are always wgmma's 64-row operand. A slab is 64 of K, and takes 36 bytes of each row of w.
_nvfp4 = partial(Shape, swapped=True, slots=1)
_NVFP4_WEIGHTS = [
    _nvfp4(176, 192, stages=5, slots=2),
    _nvfp4(152, 192, stages=6, slots=2),
    _nvfp4(80, 192, stages=5, slabs=2),
    _nvfp4(64, 192, stages=6, slabs=2),
    _nvfp4(48, 192, stages=7, slabs=2),
    _nvfp4(320, 128, stages=4, slots=2),
    _nvfp4(304, 128, stages=4, slots=2),
    _nvfp4(256, 128, stages=5, slots=2),
    _nvfp4(224, 128, stages=5, slots=2),
    _nvfp4(200, 128, stages=6, slots=2),
    _nvfp4(176, 128, stages=6, slots=2),
    _nvfp4(128, 128, stages=4, slabs=2, slots=2),
    _nvfp4(104, 128, stages=5, slabs=2),
    _nvfp4(80, 128, stages=6, slabs=2),
    _nvfp4(160, 64, stages=4, slabs=2, slots=2),
    _nvfp4(104, 64, stages=6, slabs=2),
    _nvfp4(64, 128, stages=4, slabs=4),
    _nvfp4(48, 128, stages=4, slabs=4),
    _nvfp4(32, 128, stages=5, slabs=2, blocks_per_sm=2),
    _nvfp4(16, 128, stages=3, slabs=4, blocks_per_sm=2),
    _nvfp4(16, 64, stages=5, slabs=4, blocks_per_sm=2),
]
# For a few rows of an x that was itself NVFP4, and so could be decoded in the order that suits w.
_NVFP4_BY_WORDS = [
    _nvfp4(128, 128, stages=4, slabs=2, slots=2),
    _nvfp4(128, 64, stages=5, slabs=2, slots=2),
    _nvfp4(64, 128, stages=4, slabs=4),
    _nvfp4(32, 128, stages=5, slabs=2, blocks_per_sm=2),
]


_MAINLOOPS = {
    "direct": "DirectMainloop",
    "promoted": "PromotedMainloop",
    "scaled": "ScaledMainloop",
    "block_scaled": "BlockScaledMainloop",
    "scaled_by_copy": "TmaScaledMainloop",
    "decoded": "RegisterMainloop",
}
# For each w that is not plain, the two loaders. It is decoded to x's type.
_LOADERS = {
    "nvfp4": "TmaXLoader<tile>, nvfp4::WLoader<tile>",
    "nvfp4words": "TmaXLoader<tile, KOrder::by_words>, nvfp4::WLoader<tile, KOrder::by_words>",
}
_GEMM_HEADERS = ("formats/nvfp4/w_loader.cuh", "gemm/parts.cuh", "unit.cuh")
_LARGE_TILE = 128 * 176  # no smaller one is chosen for a GEMM of many long waves
ONE_TMA_BOX = 256  # a taller tile needs its cluster to load x, and so cannot split K


@dataclass(frozen=True)
class GemmKernel:
    x_type: str
    w_type: str
    mainloop: str
    shape: Shape
    w_transposed: bool = False

    @property
    def name(self) -> str:
        shape = self.shape
        marks = (
            "_swapped" * shape.swapped
            + "_transposed" * self.w_transposed
            + "_twice" * (shape.blocks_per_sm > 1)
        )
        return f"gemm_{self.x_type}_{self.w_type}_{self.mainloop}_{shape.tile_m}x{shape.tile_n}{marks}"

    def source(self, wrapper: str) -> str:
        shape = self.shape
        loaders = _LOADERS.get(self.w_type, "TmaXLoader<tile>, TmaWLoader<tile>")
        types = f"DType::{self.x_type}, DType::{self.x_type if self.w_type in _LOADERS else self.w_type}"
        sizes = f"{shape.tile_m}, {shape.tile_n}, {shape.stages}, {shape.slabs}, {shape.swapped}".lower()
        order = "transposed" if self.w_transposed else "k_major"
        scheduler = "DenseOrGroupedScheduler<tile>"
        scheduler = f"SplitK<{scheduler}>" if shape.tile_m <= ONE_TMA_BOX else scheduler
        scheduler = f"StreamK<{scheduler}>"
        scheduler = f"Lockstep<{scheduler}>" if shape.tile_m * shape.tile_n >= _LARGE_TILE else scheduler
        scale = "ScalarScale" if shape.scalars_only else "Scale"
        return f"""
namespace {self.name} {{
using tile = Tile<TileShape{{{types}, {sizes}, WOrder::{order}, {shape.blocks_per_sm}}}>;
using epilogue = Epilogue<tile, {scale}<tile>, Store<tile, {shape.slots}>>;
using scheduler = {scheduler};
struct gemm : gemm_template<tile, scheduler, {loaders}, {_MAINLOOPS[self.mainloop]}<tile>, epilogue> {{}};
const bool added = add_gemm<GemmLaunch<{wrapper}<gemm>>>("{self.name}");
}}
"""


def dense_shapes(x_type: str, promoted: bool, w_transposed: bool) -> list[Shape]:
    if w_transposed:
        return _TRANSPOSED
    return _PROMOTED if promoted else {"int8": _INT8, "fp16": _HALF, "bf16": _HALF}.get(x_type, _FAST)


def _gemm_sources() -> dict[str, list[GemmKernel]]:
    def kernels(
        x: str, w: str, mainloop: str, shapes: list[Shape], transposed: bool = False
    ) -> list[GemmKernel]:
        return [GemmKernel(x, w, mainloop, shape, transposed) for shape in shapes]

    files = {
        "e4m3_direct": kernels("e4m3", "e4m3", "direct", _FAST),
        "e4m3_promoted": kernels("e4m3", "e4m3", "promoted", _PROMOTED),
        "e4m3_scaled": kernels("e4m3", "e4m3", "scaled", _SCALED),
        "e4m3_scaled_by_copy": kernels("e4m3", "e4m3", "scaled_by_copy", _SCALED_BY_COPY),
        "e4m3_block_scaled": kernels("e4m3", "e4m3", "block_scaled", _BLOCK_SCALED),
        "int8": kernels("int8", "int8", "direct", _INT8),
    }
    for half in ("fp16", "bf16"):
        files[half] = kernels(half, half, "direct", _HALF) + kernels(half, half, "direct", _TRANSPOSED, True)
        files[f"{half}_nvfp4"] = kernels(half, "nvfp4", "decoded", _NVFP4_WEIGHTS)
    files["fp16_nvfp4"] += kernels("fp16", "nvfp4words", "decoded", _NVFP4_BY_WORDS)
    for x, w in (("e4m3", "e5m2"), ("e5m2", "e4m3"), ("e5m2", "e5m2")):
        files[f"{x}_{w}"] = (
            kernels(x, w, "direct", _FEW)
            + kernels(x, w, "promoted", _FEW)
            + kernels(x, w, "scaled", _FEW_SCALED)
        )
    return files


def _rowwise_source() -> str:
    by_region = ("quantize_groups", "find_maxima", "quantize_tensor", "dequantize")
    kernels = {name: (f"{name}<T>", 256) for name in by_region}
    kernels |= {f"{name}_nvfp4": (f"nvfp4::{name}<T>", 256) for name in ("quantize", "dequantize")}
    kernels["quantize_blocks"] = ("quantize_blocks<T>", 512)
    for team, threads in ((32, 256), (128, 128), (256, 256), (512, 512), (1024, 1024)):
        kernels[f"quantize_rows_{team}"] = (f"quantize_rows<T, {team}, {threads}>", threads)
    added = [
        (template.replace("<T", f"<{cuda_type}"), f"{name}_{torch_name}", str(threads))
        for torch_name, cuda_type in (("float32", "float"), ("float16", "half"), ("bfloat16", "nv_bfloat16"))
        for name, (template, threads) in kernels.items()
        if (name, cuda_type) != ("quantize_rows_1024", "float")
    ]
    added += [(f"transpose<{size}>", f"transpose_{8 * size}_bit", "256") for size in (1, 2)]
    added += [
        (f"nvfp4::decode_rows<DType::fp16, {by_words}>", f"decode_nvfp4{mark}", "nvfp4::decode_threads")
        for by_words, mark in (("false", ""), ("true", "_by_words"))
    ]
    return _unit_source(
        ("formats/nvfp4/decode.cuh", "formats/nvfp4/quantize.cuh", "rowwise/transpose.cuh"),
        [f'add_kernel<{function}>("{name}", {threads})' for function, name, threads in added],
    )


def _small_m_source() -> str:
    vectors = {
        "nvfp4": "CodedDot<",
        "float16": "WideDot<DType::fp16, ",
        "bfloat16": "WideDot<DType::bf16, ",
    }
    # The planner takes the first of equals, so wider loads come first.
    launches = {
        f"gemv_{vector}_by_{16 * blocks}": f"GemvLaunch<nvfp4::{dot}{blocks}>>"
        for vector, dot in vectors.items()
        for blocks in (2, 1)
    }
    launches |= {
        f"skinny_{name}_{tokens}x{16 * pieces}": (
            f"SkinnyLaunch<nvfp4::Pieces, DType::{short}, {pieces}, {tokens}>"
        )
        for short, name in (("fp16", "float16"), ("bf16", "bfloat16"))
        for pieces in (1, 2, 3, 4, 6)
        for tokens in (8, 16)
    }
    headers = "formats/nvfp4/dots.cuh", "formats/nvfp4/w_loader.cuh", "small_m/gemv.cuh", "small_m/skinny.cuh"
    return _unit_source(headers, [f'add_gemm<{launch}>("{name}")' for name, launch in launches.items()])


def _moe_source() -> str:
    additions = [
        'add_kernel<sort_pairs>("sort_pairs", sort_threads, 8 * max_experts)',
        'add_kernel<choose_top_k>("choose_top_k", 32 * top_k_warps, 12 * max_experts)',
    ]
    for short, name, cuda_type in (("fp16", "float16", "half"), ("bf16", "bfloat16", "nv_bfloat16")):
        strips = {
            name: f"PlainStrip<DType::{short}>",
            "float8_e4m3fn": "PlainStrip<DType::e4m3>",
            "int8": "PlainStrip<DType::int8>",
            "nvfp4": f"PieceStrip<nvfp4::Pieces, DType::{short}>",
        }
        additions += [
            f'add_kernel<prepare_rows<{cuda_type}>>("prepare_rows_{name}", most_row_threads)',
            f'add_kernel<combine_rows<{cuda_type}>>("combine_rows_{name}", combine_threads)',
            *(
                f'add_kernel<few_tokens<{strip}, {cuda_type}>>("few_tokens_{weights}_{name}", '
                "32 * few_tokens_warps, few_tokens_most_bytes)"
                for weights, strip in strips.items()
            ),
        ]
    headers = "formats/nvfp4/w_loader.cuh", "moe/few_tokens.cuh", "moe/sort.cuh", "moe/top_k.cuh"
    return _unit_source(headers, additions)


def _fused_experts_source() -> str:
    source = _head("moe/fused_gemm.cuh", "unit.cuh")
    for type, template in (("e4m3", "fp8"), ("fp16", "16_bit"), ("bf16", "16_bit")):
        for kind, gathers in (("fused", "false"), ("gathered", "true")):
            name = f"gemm_{type}_{type}_{kind}_128x256"
            source += f"""
namespace {name} {{
struct gemm : fused_{template}_gemm<DType::{type}, {gathers}> {{}};
const bool added = add_gemm<GemmLaunch<gemm>>("{name}");
}}
"""
    return source


def _unit_source(headers: tuple[str, ...], additions: list[str]) -> str:
    added = "".join(f"    {addition},\n" for addition in additions)
    return _head(*headers, "unit.cuh") + f"const bool added[] = {{\n{added}}};\n"


def _head(*headers: str) -> str:
    return "".join(f'#include "{header}"\n' for header in headers) + "using namespace pytk;\n"


def gemm_source(kernels: list[GemmKernel], wrapper: str = "std::type_identity_t") -> str:
    """`wrapper` names a C++ template that takes each GEMM template and gives the one to launch."""
    return _head(*_GEMM_HEADERS) + "".join(kernel.source(wrapper) for kernel in kernels)


def builtin_sources() -> dict[str, str]:
    """Source files by name. Each costs seconds before its first kernel, so they are few."""
    sources = {f"gemm_{name}": gemm_source(kernels) for name, kernels in _gemm_sources().items()}
    return sources | {
        "rowwise": _rowwise_source(),
        "small_m": _small_m_source(),
        "moe": _moe_source(),
        "fused_experts": _fused_experts_source(),
    }
