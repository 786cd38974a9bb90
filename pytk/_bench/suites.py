"""The suites. Shapes are (M, N, K) unless a suite says otherwise."""

from collections.abc import Callable
from functools import partial

import torch

from pytk._bench.block import block_scaled, quantizer
from pytk._bench.contest import Contest, Shape, Suite
from pytk._bench.dense import fp8, half, int8
from pytk._bench.four_bit import four_bit
from pytk._bench.grouped import grouped
from pytk._bench.layer import epilogue, host_time, norm
from pytk._bench.llama import llama_block
from pytk._bench.models import WIDE, unseen_shapes
from pytk._bench.moe import GPT_OSS, MODELS, ROUTERS, TOKENS, moe, route
from pytk._bench.nvfp4 import both_packed, gemv, weights_only
from pytk._bench.plans import planned
from pytk._bench.train import grouped_layer, mlp, weight_gradient
from pytk._bench.whole_model import whole_model
from pytk._formats import FORMATS
from pytk.train._recipes import RECIPES

SQUARE = [(4096, 4096, 4096), (8192, 8192, 8192)]
LARGE = [
    *SQUARE,
    (2048, 2048, 2048),
    (1024, 4096, 4096),
    (4096, 7168, 2048),
    (4096, 2112, 7168),
    (4096, 28672, 4096),
    (4096, 4096, 14336),
]
DECODE = [
    (1, 4096, 4096),
    (16, 4096, 14336),
    (64, 7168, 2048),
    (128, 2112, 7168),
    (128, 28672, 4096),
    (256, 4096, 4096),
]
ROUTER = [(m, 256, 7168) for m in (1, 16, 64, 256, 901, 4096, 14104)]
OTHER_ROUTERS = [(m, n, k) for n, k in ((128, 4096), (384, 6144)) for m in (8, 200, 2000, 16384)]
GROUPED = [
    (g, mean, n, k) for g in (8, 32) for n, k in ((4096, 7168), (7168, 2048)) for mean in (16, 128, 2048)
]
FOUR_BIT = [(7168, 16384), (4096, 7168), (7168, 2048)]
GEMV = [(7168, 16384, 1), (4096, 7168, 8), (7168, 2048, 4)]
MLP = [(4096, 4096, 4096), (4096, 28672, 4096), (600, 28672, 4096), (16, 28672, 4096)]
FINISHED = [(m, *nk) for m in (16, 4096) for nk in ((28672, 4096), (4096, 14336))]
# Each power of two, and the M just past it, where a tile's edge costs most.
SWEEP = [
    (m, 4096, 4096)
    for m in sorted({1, 4, 8192} | {m for p in range(4, 13) for m in (2**p, 2**p + 1, 3 * 2 ** (p - 1))})
]

_FIXED = [
    Suite("large-fast", "FP8, tensor scales, fast accumulation", LARGE, partial(fp8, fast_accum=True)),
    Suite("large-default", "FP8, tensor scales, promoted", LARGE, fp8),
    Suite("large-row", "FP8, row scales, promoted", LARGE, partial(fp8, row_scales=True)),
    Suite("large-block", "FP8, 1 x 128 and 128 x 128 scales", LARGE, block_scaled),
    Suite(
        "sustained-fast",
        "FP8, fast accumulation, at the power limit",
        SQUARE[:1],
        partial(fp8, fast_accum=True),
        "sustained",
    ),
    Suite("sustained-default", "FP8, promoted, at the power limit", SQUARE[:1], fp8, "sustained"),
    Suite("host", "host time of an eager call, with tensor scales and out", [(128, 256, 256)], fp8, "host"),
    Suite("decode-tensor", "FP8, tensor scales, promoted", DECODE, partial(fp8, with_floor=True)),
    Suite("decode-row", "FP8, row scales, promoted", DECODE, partial(fp8, row_scales=True, with_floor=True)),
    Suite(
        "decode-block", "FP8, 1 x 128 and 128 x 128 scales", DECODE, partial(block_scaled, with_floor=True)
    ),
    Suite(
        "router-fp16",
        "fp16, DeepSeek-V3's router",
        ROUTER,
        partial(half, dtype=torch.float16, with_floor=True),
    ),
    Suite(
        "router-others",
        "bf16, other routers",
        OTHER_ROUTERS,
        partial(half, dtype=torch.bfloat16, with_floor=True),
    ),
    Suite("square-bf16", "bf16", SQUARE, partial(half, dtype=torch.bfloat16, with_floor=True)),
    Suite("square-fp16", "fp16", SQUARE, partial(half, dtype=torch.float16, with_floor=True)),
    Suite("square-int8", "int8 to int32", SQUARE, partial(int8, with_floor=True)),
    Suite("grouped", "FP8 experts with uneven loads, block scales", GROUPED, grouped, axes="G,mean M,N,K"),
    Suite(
        "moe-block",
        "a whole layer of experts, as fp8-block",
        [(tokens, *model) for model in MODELS.values() for tokens in TOKENS],
        partial(moe, scheme="fp8-block"),
        axes="T,E,top-k,H,I",
    ),
    Suite(
        "moe-bf16",
        "a whole layer of Qwen3-30B's experts, in bf16",
        [(tokens, *MODELS["Qwen3-30B"]) for tokens in TOKENS],
        partial(moe, scheme=None),
        axes="T,E,top-k,H,I",
    ),
    Suite(
        "moe-int4",
        "a whole layer of experts, as int4",
        [(tokens, *model) for model in MODELS.values() for tokens in TOKENS],
        partial(moe, scheme="int4"),
        axes="T,E,top-k,H,I",
    ),
    Suite(
        "moe-mxfp4",
        "a whole layer of gpt-oss-20b's experts, as mxfp4",
        [(tokens, *GPT_OSS) for tokens in TOKENS],
        partial(moe, scheme="mxfp4"),
        axes="T,E,top-k,H,I",
    ),
    Suite(
        "route",
        "the routers of Qwen3-30B and DeepSeek-V3",
        [(tokens, *router) for router in ROUTERS for tokens in (1, 16, 256)],
        route,
        axes="T,E,H",
    ),
    *(
        Suite(
            f"quantize-{name}",
            f"bf16 to e4m3, {name} scales",
            [(8192, 7168)],
            partial(quantizer, granularity=name),
            axes="M,K",
        )
        for name in ("row", "group", "block", "tensor")
    ),
    Suite("gemv", "NVFP4 matrices and vectors, standard layout", GEMV, gemv, axes="M,K,L"),
    Suite("nvfp4-both", "x and w in NVFP4, standard layout", [(128, *nk) for nk in FOUR_BIT], both_packed),
    Suite(
        "nvfp4-decode",
        "bf16 x, prepacked NVFP4 w",
        [(m, *nk) for m in (1, 16, 128) for nk in FOUR_BIT],
        partial(weights_only, against_humming=True),
    ),
    Suite(
        "nvfp4-standard",
        "bf16 x, NVFP4 w in the standard layout",
        [(16, *nk) for nk in FOUR_BIT],
        partial(weights_only, against_humming=True, prepacked=False),
    ),
    Suite("nvfp4-large", "bf16 x, prepacked NVFP4 w", [(4096, *nk) for nk in FOUR_BIT], weights_only),
    *(
        Suite(
            f"{weights}-{name}",
            f"{weights}{x} against {'Humming' if against_humming else 'bf16'}",
            [(m, *nk) for m in rows for nk in FOUR_BIT],
            partial(four_bit, scheme=weights + x, against_humming=against_humming),
        )
        for weights in ("int4", "mxfp4")
        for name, x, rows, against_humming in (
            ("decode", "", (1, 16, 128), True),
            ("large", "", (512, 4096), False),
            ("fp8", "-fp8", (512, 4096), True),
            ("fp8-large", "-fp8", (4096,), False),
        )
    ),
    Suite("plan-plain", "an FP8 GemmPlan with no epilogue", [*LARGE[:1], *LARGE[2:6], *DECODE], planned),
    Suite("plan-gelu", "an FP8 GemmPlan with GELU", MLP, partial(planned, epilogue="gelu")),
    Suite("plan-swiglu", "an FP8 GemmPlan with SwiGLU", MLP, partial(planned, epilogue="swiglu")),
    *(
        Suite(
            f"{name}-{scheme}",
            f"{title} Llama-3-8B block, as {scheme}",
            [(16,), (4096,)],
            partial(llama_block, scheme=scheme, whole=name == "block"),
            axes="tokens",
        )
        for name, title in {"layers": "the linear layers of a", "block": "a whole"}.items()
        for scheme in ("fp8", "fp8-block", "int8", "nvfp4")
    ),
    Suite(
        "model-moe",
        "eight layers of Qwen3-30B-A3B in transformers, as fp8-block",
        [(1,), (4096,)],
        partial(whole_model, architecture="qwen3_moe", scheme="fp8-block"),
        axes="tokens",
    ),
    *(
        Suite(
            f"model-{name}",
            f"eight layers of Llama-3-8B in transformers, as {scheme}: {title}",
            [(tokens,)],
            partial(
                whole_model, architecture="llama", scheme=scheme, fused=name != "unfused", compiled=not eager
            ),
            "eager" if eager else "burst",
            "tokens",
        )
        for name, scheme, title, tokens, eager in (
            ("unfused", "fp8", "an eager step, not fused", 1, True),
            ("eager", "fp8", "an eager step", 1, True),
            ("prefill", "fp8", "an eager prefill", 4096, True),
            *((s, s, "a compiled step in a graph", 1, False) for s in ("fp8", "fp8-block", "nvfp4", "int4")),
        )
    ),
    *(
        Suite(
            f"host-{s}",
            f"host time of a layer, as {s}",
            [(16, 1024, 1024)],
            partial(host_time, scheme=s),
            "host",
        )
        for s in FORMATS
    ),
    *(
        Suite(f"epilogue-{s}", f"{s} with SwiGLU or a residual", FINISHED, partial(epilogue, scheme=s))
        for s in FORMATS
    ),
    *(
        Suite(
            f"norm-{name}",
            f"RMSNorm to e4m3, {name} scales",
            [(8192, 7168)],
            partial(norm, granularity=name),
            axes="M,K",
        )
        for name in ("row", "group")
    ),
    *(
        Suite(
            f"train-{recipe}{'-compiled' * compiled}",
            f"a SwiGLU MLP's forward and backward, {recipe} recipe, {'compiled' if compiled else 'eager'}",
            [(8192, 4096, 14336)],
            partial(mlp, recipe=recipe, compiled=compiled),
            "eager",
            "T,H,I",
        )
        for compiled in (False, True)
        for recipe in RECIPES
    ),
    *(
        Suite(
            f"train-grouped-{recipe}",
            f"forward and backward through uneven experts, {recipe} recipe",
            [(8, 2048, 4096, 7168)],
            partial(grouped_layer, recipe=recipe),
            "eager",
            "G,mean M,N,K",
        )
        for recipe in RECIPES
    ),
    Suite(
        "train-gradient",
        "a weight gradient with group scales on both operands, added to fp32",
        [(14336, 4096, 8192), (4096, 14336, 8192), (4096, 4096, 8192), (7168, 2048, 4096)],
        weight_gradient,
    ),
    Suite("wide-fp8", "real layers, FP8 with tensor scales", WIDE, fp8),
    Suite("wide-row", "real layers, FP8 with row scales", WIDE, partial(fp8, row_scales=True)),
    Suite("wide-block", "real layers, FP8 with block scales", WIDE, block_scaled),
    Suite("wide-bf16", "real layers, bf16", WIDE, partial(half, dtype=torch.bfloat16)),
    Suite("wide-int8", "real layers, int8 to int32", WIDE, int8),
    Suite(
        "wide-nvfp4",
        "real layers, bf16 x and prepacked NVFP4 w",
        WIDE,
        partial(weights_only, against_humming=True, against_bf16=True),
    ),
    Suite("sweep", "FP8, tensor scales, promoted, N = K = 4096", SWEEP, fp8),
]


def _unseen(seed: int) -> list[Suite]:
    cases: dict[str, tuple[str, Callable[[Shape], Contest]]] = {
        "fp8": ("FP8 with tensor scales", fp8),
        "bf16": ("bf16", partial(half, dtype=torch.bfloat16)),
        "block": ("FP8 with block scales", block_scaled),
        "nvfp4": (
            "bf16 x and prepacked NVFP4 w",
            partial(weights_only, against_humming=True, against_bf16=True),
        ),
    }
    return [
        Suite(f"unseen-{name}", f"shapes from seed {seed}, {title}", unseen_shapes(seed), contest)
        for name, (title, contest) in cases.items()
    ]


def select(names: list[str], seed: int = 0) -> list[Suite]:
    """A name is a suite's own, or the part before its hyphen. No names means all."""
    suites = [*_unseen(seed), *_FIXED]

    def matches(suite: Suite, name: str) -> bool:
        return name in (suite.name, suite.name.split("-")[0])

    for name in names:
        if not any(matches(suite, name) for suite in suites):
            raise ValueError(
                f"there is no suite {name!r}; choose from {', '.join(suite.name for suite in suites)}"
            )
    return [suite for suite in suites if not names or any(matches(suite, name) for name in names)]
