"""Which kernels are built in, and the source that instantiates them.

M, N, K, the cluster, the scales' strides and the output type are run-time values, so a kernel is just its
input types, its main loop and a shape.
"""

from dataclasses import dataclass
from typing import NamedTuple

from . import shapes
from .shapes import ONE_TMA_BOX, Shape


class _Pieces(NamedTuple):
    weights: str  # the C++ type that decodes them
    gemms: dict[str, tuple[str, list[Shape]]]  # the main loop and the shapes, by x's type


def _int4(group: int, halves: list[Shape], fp8: list[Shape]) -> dict[str, _Pieces]:
    return {
        f"int4_g{group}{mark}": _Pieces(f"integer4::Weights<integer4::g{group}{mark}>", gemms)
        for mark, gemms in (
            ("", dict.fromkeys(("fp16", "bf16"), ("decoded", halves))),
            ("_fp8", {"e4m3": ("decoded_promoted", fp8)}),
        )
    }


# By a call's `w_format`.
_PIECE_FORMATS = {
    **_int4(32, shapes.PIECES_FEW, shapes.PIECES_PROMOTED_FEW),
    **_int4(64, shapes.PIECES_FEW, shapes.PIECES_PROMOTED_FEW),
    **_int4(128, shapes.PIECES, shapes.PIECES_FP8),
    "mxfp4": _Pieces(
        "mxfp4::WideWeights",
        {"bf16": ("decoded", shapes.PIECES), "fp16": ("decoded_promoted", shapes.PIECES_PROMOTED_FEW)},
    ),
    "mxfp4_fp8": _Pieces("mxfp4::Fp8Weights", {"e4m3": ("decoded_promoted", shapes.PIECES_FP8)}),
}
_PIECE_HEADERS = "formats/int4/weights.cuh", "formats/mxfp4/weights.cuh", "formats/nvfp4/w_loader.cuh"
# Those of them, and NVFP4's, that the kernels for a few rows take. Each says whether x is FP8.
_PIECE_WEIGHTS = {"nvfp4": ("nvfp4::Pieces", False)} | {
    name: (pieces.weights, "e4m3" in pieces.gemms) for name, pieces in _PIECE_FORMATS.items()
}

_MAINLOOPS = {
    "direct": "DirectMainloop",
    "promoted": "PromotedMainloop",
    "scaled": "ScaledMainloop",
    "block_scaled": "BlockScaledMainloop",
    "scaled_by_copy": "TmaScaledMainloop",
    "group_scaled": "GroupScaledMainloop",
    "decoded": "RegisterMainloop",
    "decoded_promoted": "PromotedRegisterMainloop",
}
# For each w that is not plain, the two loaders. It is decoded to x's type.
_LOADERS = {
    "nvfp4": "TmaXLoader<tile>, nvfp4::WLoader<tile>",
    "nvfp4_pieces": "TmaXLoader<tile>, PieceLoader<tile, nvfp4::Pieces>",
    "nvfp4words": "TmaXLoader<tile, KOrder::by_words>, nvfp4::WLoader<tile, KOrder::by_words>",
} | {
    name: f"TmaXLoader<tile>, PieceLoader<tile, {pieces.weights}>" for name, pieces in _PIECE_FORMATS.items()
}
# The steps that a kernel has between its scales and its store.
_FUSED_STEPS = {
    "": (),
    "finishing": ("ChosenActivation", "Residual"),
    "gated": ("ChosenGate",),
    "quantizing": ("ChosenGate", "GroupQuantize"),
    "gradient": (),
}
_SCHEDULERS = {"": "DenseOrGroupedScheduler", "gradient": "DenseOrKGroupedScheduler"}
_GEMM_HEADERS = (*_PIECE_HEADERS, "formats/pieces/w_loader.cuh", "gemm/parts.cuh", "unit.cuh")
_WIDE_TYPES = {"float32": "float", "float16": "half", "bfloat16": "nv_bfloat16"}
_LARGE_TILE = 128 * 176  # no smaller one is chosen for a GEMM of many long waves


@dataclass(frozen=True)
class GemmKernel:
    x_type: str
    w_type: str
    mainloop: str
    shape: Shape
    w_transposed: bool = False
    fused: str = ""  # a key of _FUSED_STEPS

    @property
    def name(self) -> str:
        shape = self.shape
        marks = (
            "_swapped" * shape.swapped
            + "_transposed" * self.w_transposed
            + "_twice" * (shape.blocks_per_sm > 1)
            + f"_{self.fused}" * bool(self.fused)
        )
        return f"gemm_{self.x_type}_{self.w_type}_{self.mainloop}_{shape.tile_m}x{shape.tile_n}{marks}"

    def _scheduler(self) -> str:
        shape = self.shape
        is_large = shape.tile_m * shape.tile_n >= _LARGE_TILE
        scheduler = f"{_SCHEDULERS.get(self.fused, 'DenseScheduler')}<tile>"
        # Split-K knows nothing of a gradient's groups along K.
        if shape.tile_m <= ONE_TMA_BOX and not (self.fused and is_large) and self.fused != "gradient":
            scheduler = f"SplitK<{scheduler}>"
        return f"Lockstep<StreamK<{scheduler}>>" if is_large else f"StreamK<{scheduler}>"

    def source(self, wrapper: str) -> str:
        shape = self.shape
        loaders = _LOADERS.get(self.w_type, "TmaXLoader<tile>, TmaWLoader<tile>")
        types = f"DType::{self.x_type}, DType::{self.x_type if self.w_type in _LOADERS else self.w_type}"
        sizes = f"{shape.tile_m}, {shape.tile_n}, {shape.stages}, {shape.slabs}, {shape.swapped}".lower()
        order = "transposed" if self.w_transposed else "k_major"
        order = "gate_up" if "ChosenGate" in _FUSED_STEPS[self.fused] else order
        steps = ["ScalarScale" if shape.scalars_only else "Scale", *_FUSED_STEPS[self.fused]]
        store = "Accumulate" if self.fused == "gradient" else "Store"
        store += f"<tile, {shape.slots}{', DType::e4m3' * ('GroupQuantize' in steps)}>"
        return f"""
namespace {self.name} {{
using tile = Tile<TileShape{{{types}, {sizes}, WOrder::{order}, {shape.blocks_per_sm}}}>;
using epilogue = Epilogue<tile, {"".join(f"{step}<tile>, " for step in steps)}{store}>;
using scheduler = {self._scheduler()};
struct gemm : gemm_template<tile, scheduler, {loaders}, {_MAINLOOPS[self.mainloop]}<tile>, epilogue> {{}};
const bool added = add_gemm<GemmLaunch<{wrapper}<gemm>>>("{self.name}");
}}
"""


def _plain_kernels() -> list[GemmKernel]:
    """Those with no steps in the epilogue but scales and a bias."""
    lists = [
        ("e4m3", "e4m3", "direct", shapes.FAST),
        ("e4m3", "e4m3", "promoted", shapes.PROMOTED),
        ("e4m3", "e4m3", "scaled", shapes.SCALED),
        ("e4m3", "e4m3", "scaled_by_copy", shapes.SCALED_BY_COPY),
        ("e4m3", "e4m3", "block_scaled", shapes.BLOCK_SCALED),
        ("int8", "int8", "direct", shapes.INT8),
        ("fp16", "fp16", "direct", shapes.FP16),
        ("bf16", "bf16", "direct", shapes.BF16),
        ("fp16", "nvfp4", "decoded", shapes.NVFP4_WEIGHTS_FP16),
        ("bf16", "nvfp4", "decoded", shapes.NVFP4_WEIGHTS),
        ("fp16", "nvfp4words", "decoded", shapes.NVFP4_BY_WORDS),
        *((x, w, *rest) for w, pieces in _PIECE_FORMATS.items() for x, rest in pieces.gemms.items()),
        *(
            (x, w, mainloop, shapes.FEW_SCALED if mainloop == "scaled" else shapes.FEW)
            for x, w in (("e4m3", "e5m2"), ("e5m2", "e4m3"), ("e5m2", "e5m2"))
            for mainloop in ("direct", "promoted", "scaled")
        ),
    ]
    return [
        *(GemmKernel(x, w, mainloop, shape) for x, w, mainloop, tiles in lists for shape in tiles),
        *(GemmKernel(x, x, "direct", shape, True) for x in ("fp16", "bf16") for shape in shapes.TRANSPOSED),
    ]


def _layer_kernels() -> list[GemmKernel]:
    """Those of pytk.linear. Each scheme has one large tile. A pass over the product serves the rest."""
    halves = [(half, w) for half in ("fp16", "bf16") for w in ("nvfp4_pieces", "int4_g128")] + [
        ("bf16", "mxfp4")
    ]
    large = [
        *((x, x, "direct", shapes.T128x256) for x in ("fp16", "bf16")),
        ("int8", "int8", "direct", shapes.FUSED_INT8),
        ("e4m3", "e4m3", "promoted", shapes.T128x256),
        ("e4m3", "e4m3", "scaled_by_copy", shapes.WIDEST_SCALED),
        *((x, w, "decoded", shapes.FUSED_PIECES) for x, w in halves),
        *(("e4m3", w, "decoded_promoted", shapes.FUSED_PIECES_FP8) for w in ("int4_g128_fp8", "mxfp4_fp8")),
    ]
    # Where x stays in 16 bits no quantiser follows, so a gate in the epilogue saves a few tokens a launch.
    small = [(x, w, "decoded", shapes.FUSED_PIECES_SMALL) for x, w in halves]
    small += [(x, x, "direct", shapes.S16x64_TWICE) for x in ("fp16", "bf16")]
    return [
        *(GemmKernel(*fields, fused=fused) for fields in large for fused in ("finishing", "gated")),
        *(GemmKernel(*fields, fused="gated") for fields in small),
        GemmKernel("e4m3", "e4m3", "scaled_by_copy", shapes.WIDEST_SCALED, fused="quantizing"),
    ]


def _gradient_kernels() -> list[GemmKernel]:
    """Those of pytk.train's weight gradients. The plain kernels serve a small one, unless it has groups."""
    return [
        *(GemmKernel(x, "e4m3", "promoted", shapes.T128x256, fused="gradient") for x in ("e4m3", "e5m2")),
        GemmKernel("e4m3", "e4m3", "group_scaled", shapes.GROUP_SCALED, fused="gradient"),
    ]


def _rowwise_source() -> str:
    by_region = ("quantize_groups", "find_maxima", "quantize_tensor", "quantize_static", "dequantize")
    kernels = {name: (f"{name}<T>", 256) for name in by_region}
    kernels |= {f"{name}_nvfp4": (f"nvfp4::{name}<T>", 256) for name in ("quantize", "dequantize")}
    kernels["quantize_blocks"] = ("quantize_blocks<T>", 512)
    for team, threads in ((32, 256), (128, 128), (256, 256), (512, 512), (1024, 1024)):
        kernels[f"quantize_rows_{team}"] = (f"quantize_rows<T, {team}, {threads}>", threads)
    added = [
        (template.replace("<T", f"<{cuda_type}"), f"{name}_{torch_name}", str(threads))
        for torch_name, cuda_type in _WIDE_TYPES.items()
        for name, (template, threads) in kernels.items()
        if (name, cuda_type) != ("quantize_rows_1024", "float")
    ]
    added += [(f"transpose<{size}>", f"transpose_{8 * size}_bit", "256") for size in (1, 2)]
    added += [
        (f"nvfp4::decode_rows<DType::fp16, {by_words}>", f"decode_nvfp4{mark}", "nvfp4::decode_threads")
        for by_words, mark in (("false", ""), ("true", "_by_words"))
    ]
    # The first type is that of the norm's weight, or of the product.
    added += [
        (
            f"{name}<{_WIDE_TYPES[other]}, {_WIDE_TYPES[own]}, {spans}>",
            f"{name}_{other}_{own}{mark}",
            "most_row_threads",
        )
        for name in ("rms_norm", "finish_rows")
        for own in _WIDE_TYPES
        for other in dict.fromkeys(("float32", own))
        for spans, mark in (("AnySpans", ""), ("OneAlignedSpan", "_aligned"))
    ]
    added.append(("spread_factors", "spread_factors", "spread_threads"))
    return _unit_source(
        (
            "formats/nvfp4/decode.cuh",
            "formats/nvfp4/quantize.cuh",
            "rowwise/row_pass.cuh",
            "rowwise/transpose.cuh",
        ),
        [f'add_kernel<{function}>("{name}", {threads})' for function, name, threads in added],
    )


def _both_ways_source() -> str:
    kernels = {"find_line_maxima": "find_line_maxima<{}>"} | {
        f"quantize_both_ways_{name}": f"quantize_both_ways<{{}}, DType::{short}>"
        for short, name in (("e4m3", "float8_e4m3fn"), ("e5m2", "float8_e5m2"))
    }
    additions = [
        f'add_kernel<{template.format(cuda_type)}>("{name}_{torch_name}", both_ways_threads)'
        for torch_name, cuda_type in _WIDE_TYPES.items()
        for name, template in kernels.items()
    ]
    return _unit_source(("rowwise/both_ways.cuh",), additions)


def _few_rows_source() -> str:
    strips = {
        f"{type}_{sums}": f"PlainStrip<DType::{type}>, Accumulation::{sums}"
        for type, sums in (("e4m3", "promoted"), ("e4m3", "scaled"), ("int8", "direct"))
    } | {
        w: f"PieceStrip<{weights}, DType::e4m3>, Accumulation::promoted"
        for w, (weights, is_fp8) in _PIECE_WEIGHTS.items()
        if is_fp8
    }
    additions = [f'add_gemm<FewRowsLaunch<{strip}>>("strips_{name}")' for name, strip in strips.items()]
    return _unit_source((*_PIECE_HEADERS, "small_m/few_rows.cuh"), additions)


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
        f"skinny_{name}{f'_{w}' * (w != 'nvfp4')}_{tokens}x{16 * pieces}": (
            f"SkinnyLaunch<{weights}, DType::{short}, {pieces}, {tokens}>"
        )
        for w, (weights, is_fp8) in _PIECE_WEIGHTS.items()
        if not is_fp8
        for short, name in (("fp16", "float16"), ("bf16", "bfloat16"))
        for pieces in (1, 2, 3, 4, 6)
        for tokens in (8, 16)
    }
    headers = "formats/nvfp4/dots.cuh", *_PIECE_HEADERS, "small_m/gemv.cuh", "small_m/skinny.cuh"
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
        } | {
            w: f"PieceStrip<{weights}, DType::{'e4m3' if is_fp8 else short}>"
            for w, (weights, is_fp8) in _PIECE_WEIGHTS.items()
        }
        additions += [
            f'add_kernel<prepare_rows<{cuda_type}>>("prepare_rows_{name}", most_row_threads)',
            f'add_kernel<combine_rows<{cuda_type}>>("combine_rows_{name}", combine_threads)',
            *(
                f'add_kernel<few_tokens<{strip}, {cuda_type}>>("few_tokens_{weights}_{name}", '
                "32 * most_strip_warps, most_vector_bytes)"
                for weights, strip in strips.items()
            ),
        ]
    headers = *_PIECE_HEADERS, "moe/few_tokens.cuh", "moe/sort.cuh", "moe/top_k.cuh"
    return _unit_source(headers, additions)


def _skinny_experts_source() -> str:
    own_weights = {("mxfp4", "bf16"): "mxfp4::WholeWeights"}
    additions = [
        f"add_kernel<skinny_experts<{own_weights.get((w, short), weights)}, DType::{short}>>("
        f'"bundles_{w}_{name}", 32 * bundle_warps, bundle_warps * bundle_ring_bytes)'
        for w, (weights, is_fp8) in _PIECE_WEIGHTS.items()
        if not is_fp8
        for short, name in (("fp16", "float16"), ("bf16", "bfloat16"))
    ]
    headers = *_PIECE_HEADERS, "formats/mxfp4/whole_weights.cuh", "moe/skinny_experts.cuh"
    return _unit_source(headers, additions)


def fused_experts_source(wrapper: str = "std::type_identity_t") -> str:
    source = _head("moe/fused_gemm.cuh", "unit.cuh")
    for type, template in (("e4m3", "fp8"), ("fp16", "16_bit"), ("bf16", "16_bit")):
        for kind, gathers in (("fused", "false"), ("gathered", "true")):
            name = f"gemm_{type}_{type}_{kind}_128x256"
            source += f"""
namespace {name} {{
struct gemm : fused_{template}_gemm<DType::{type}, {gathers}> {{}};
const bool added = add_gemm<GemmLaunch<{wrapper}<gemm>>>("{name}");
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


def builtin_sources(jobs: int = 1) -> dict[str, str]:
    """Source files by name. Each costs ten seconds before its first kernel, so few jobs get few files.

    The kernels' order, by which the planner breaks ties, is the same for any number of jobs.
    """
    kernels = _layer_kernels() + _plain_kernels()
    # At least four, so that the other files can fill the cores while the last of them ends.
    size = -(-len(kernels) // min(max(jobs, 4), 16))
    sources = {
        f"gemm_{at // size}": gemm_source(kernels[at : at + size]) for at in range(0, len(kernels), size)
    }
    return sources | {
        "gradients": gemm_source(_gradient_kernels()),
        "rowwise": _rowwise_source(),
        "both_ways": _both_ways_source(),
        "few_rows": _few_rows_source(),
        "small_m": _small_m_source(),
        "moe": _moe_source(),
        "skinny_experts": _skinny_experts_source(),
        "fused_experts": fused_experts_source(),
    }
