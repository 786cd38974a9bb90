"""The tiles and pipelines of the built-in GEMM kernels, in a list for each kind of call."""

from dataclasses import dataclass, replace
from functools import partial

ONE_TMA_BOX = 256  # a taller tile needs its cluster to load x, and so cannot split K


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


def _without(shapes: list[Shape], tiles: set[tuple[int, int]]) -> list[Shape]:
    return [shape for shape in shapes if (shape.tile_m, shape.tile_n) not in tiles]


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
T192x96 = Shape(192, 96, stages=5, slots=1)

T128x64 = Shape(128, 64, stages=8, slots=1)
T64x128 = Shape(64, 128, stages=4, slabs=2)
T64x96 = Shape(64, 96, stages=5, slabs=2)
T64x64 = Shape(64, 64, stages=6, slabs=2, slots=1)
T64x64_TWICE = Shape(64, 64, stages=3, slabs=2, slots=1, blocks_per_sm=2)
T64x32_TWICE = Shape(64, 32, stages=4, slabs=2, slots=1, blocks_per_sm=2)

_swapped = partial(Shape, swapped=True)
S240x128 = _swapped(240, 128, stages=4)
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
    _swapped(80, 128, stages=4, slabs=2, slots=1),
    _swapped(80, 64, stages=5, slabs=2),
]

_SMALL = [T128x64, T64x96, T64x64_TWICE, T64x32_TWICE, S32x64_TWICE, S16x64, S16x64_TWICE]
_COMMON = [T128x256, T128x224, T128x176, T128x128, T128x96, *_SMALL]
_FLOATS = [*_COMMON, T128x208, T128x160, T128x80, *_ANY_M]
# Three warpgroups have few registers to spare, for promoting, for scaling or for converting integer sums.
_DIRECT = [*_FLOATS, T128x192, T64x128, _swapped(168, 192, stages=4, slots=1)]
BF16 = _without(_DIRECT, {(128, n) for n in (64, 80, 176, 208)})
BF16 += [T192x96, S240x128, _swapped(288, 128, stages=4, slots=1)]
# Rarer calls do without these, which keeps the build short. The cost model puts their mean loss under 0.5%.
_SPARED = {(128, n) for n in (64, 80, 96, 176, 192, 208)} | {(m, 128) for m in (80, 104, 120, 136, 152)}
_SPARED |= {(192, 96), (104, 192), (80, 64)}
FP16 = _without(BF16, _SPARED)
FAST = [*_without(_DIRECT, _SPARED), T192x176]
PROMOTED = [*_FLOATS, T128x240, T192x128, S240x128, _swapped(64, 128, stages=4, slabs=2, slots=1)]
INT8 = [*_COMMON, S224x128]
# The ring of scales takes some shared memory and some registers.
WIDEST_SCALED = replace(T128x256, scalars_only=True)
_SCALED_WIDE = [WIDEST_SCALED, replace(T128x128, slots=1), T128x64]
SCALED = [*_SCALED_WIDE, T128x224, T128x160, _swapped(96, 128, stages=6), T64x64_TWICE]
SCALED += [T64x96, S32x64_TWICE, replace(S16x64_TWICE, stages=4)]
SCALED_BY_COPY = [*_SCALED_WIDE, replace(T128x192, stages=4, slots=2), T128x96]
SCALED_BY_COPY += [T128x80, replace(T192x128, stages=4, slots=2)]
SCALED_BY_COPY += [T128x224, T128x160, T192x96, Shape(192, 64, stages=6, slots=1)]
GROUP_SCALED = replace(T128x128, slots=1)
# The wide ones serve experts with few rows each, whose K may be too short to hide a narrow tile's start.
BLOCK_SCALED = [
    _swapped(136, 128, stages=5),
    _swapped(64, 128, stages=4, slabs=2, slots=1),
    _swapped(48, 128, stages=4, slabs=2, slots=1),
    _swapped(80, 192, stages=5, slots=1),
    _swapped(48, 192, stages=6, slots=1),
    _swapped(32, 192, stages=3, slabs=2, slots=1),
    _swapped(32, 256, stages=5, slots=1),
    S16x64,
]
# Rarer calls get fewer shapes, which keeps the build short.
FEW = [T128x256, T128x64, S16x64_TWICE]
FEW_SCALED = [T128x224, S32x64_TWICE]
TRANSPOSED = [T128x256, T128x128, T64x64, S16x64_TWICE]

# 4-bit weights are always wgmma's 64-row operand. A slab of a 16-bit x is 64 of K, and takes about 36 bytes
# of each row of w.
_decoded = partial(Shape, swapped=True, slots=1)
NVFP4_WEIGHTS = [
    _decoded(176, 192, stages=5, slots=2),
    _decoded(152, 192, stages=6, slots=2),
    _decoded(80, 192, stages=5, slabs=2),
    _decoded(64, 192, stages=6, slabs=2),
    _decoded(48, 192, stages=7, slabs=2),
    _decoded(320, 128, stages=4, slots=2),
    _decoded(304, 128, stages=4, slots=2),
    _decoded(256, 128, stages=5, slots=2),
    _decoded(224, 128, stages=5, slots=2),
    _decoded(200, 128, stages=6, slots=2),
    _decoded(176, 128, stages=6, slots=2),
    _decoded(128, 128, stages=4, slabs=2, slots=2),
    _decoded(104, 128, stages=5, slabs=2),
    _decoded(80, 128, stages=6, slabs=2),
    _decoded(160, 64, stages=4, slabs=2, slots=2),
    _decoded(104, 64, stages=6, slabs=2),
    _decoded(64, 128, stages=4, slabs=4),
    _decoded(48, 128, stages=4, slabs=4),
    _decoded(32, 128, stages=5, slabs=2, blocks_per_sm=2),
    _decoded(16, 128, stages=3, slabs=4, blocks_per_sm=2),
    _decoded(16, 64, stages=5, slabs=4, blocks_per_sm=2),
]
NVFP4_WEIGHTS_FP16 = _without(NVFP4_WEIGHTS, {(152, 192), (64, 192), (160, 64), (104, 64), (176, 128)})
# For a few rows of an x that was itself NVFP4, and so could be decoded in the order that suits w.
NVFP4_BY_WORDS = [
    _decoded(128, 128, stages=4, slabs=2, slots=2),
    _decoded(128, 64, stages=5, slabs=2, slots=2),
    _decoded(64, 128, stages=4, slabs=4),
    _decoded(32, 128, stages=5, slabs=2, blocks_per_sm=2),
]
# The same for INT4 and MXFP4. Rarer groups and types get the fewer shapes.
PIECES_FEW = [
    _decoded(256, 128, stages=5, slots=2),
    _decoded(128, 128, stages=4, slabs=2, slots=2),
    _decoded(48, 128, stages=4, slabs=4),
    _decoded(16, 128, stages=4, slabs=2, blocks_per_sm=2),
]
PIECES = [
    _decoded(176, 192, stages=5, slots=2),
    _decoded(80, 192, stages=5, slabs=2),
    _decoded(48, 192, stages=7, slabs=2),
    _decoded(304, 128, stages=4, slots=2),
    _decoded(256, 128, stages=5, slots=2),
    _decoded(200, 128, stages=6, slots=2),
    _decoded(128, 128, stages=4, slabs=2, slots=2),
    _decoded(104, 128, stages=5, slabs=2),
    _decoded(64, 128, stages=4, slabs=4),
    _decoded(48, 128, stages=4, slabs=2, blocks_per_sm=2),
    _decoded(32, 128, stages=5, slabs=2, blocks_per_sm=2),
    _decoded(16, 128, stages=3, slabs=4, blocks_per_sm=2),
    _decoded(16, 64, stages=5, slabs=4, blocks_per_sm=2),
]
PIECES_PROMOTED_FEW = [
    _decoded(160, 128, stages=5, slots=2),
    _decoded(64, 128, stages=5, slabs=2),
    _decoded(16, 128, stages=3, slabs=2, blocks_per_sm=2),
]
PIECES_FP8 = [
    *PIECES_PROMOTED_FEW[1:],
    _decoded(256, 128, stages=4, slots=2),
    _decoded(224, 128, stages=5, slots=2),
    _decoded(176, 128, stages=6, slots=2),
    _decoded(128, 128, stages=7, slots=2),
    _decoded(128, 192, stages=6, slots=2),
    _decoded(48, 192, stages=5, slabs=2),
    _decoded(32, 128, stages=3, slabs=2, blocks_per_sm=2),
    _decoded(16, 64, stages=6, slabs=2, blocks_per_sm=2),
]
# With a layer's activation or residual in the epilogue.
FUSED_INT8 = replace(T128x256, slots=1)  # with more columns at a time, converting the sums would spill
FUSED_PIECES = _decoded(256, 128, stages=5, slots=2)
FUSED_PIECES_FP8 = _decoded(256, 128, stages=4, slots=2)
FUSED_PIECES_SMALL = _decoded(16, 128, stages=3, slabs=4, blocks_per_sm=2)


def dense_shapes(x_type: str, promoted: bool, w_transposed: bool) -> list[Shape]:
    if w_transposed:
        return TRANSPOSED
    return PROMOTED if promoted else {"int8": INT8, "fp16": FP16, "bf16": BF16}.get(x_type, FAST)
