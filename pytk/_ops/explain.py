"""pytk.explain: what a call would do, without doing it."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

import pytk._C as _C
from pytk._ops.call import FP8_GEMM, GEMM, GemmCall
from pytk._ops.gemm import fp8_gemm, gemm, grouped_gemm
from pytk._ops.granularity import unambiguous_scales
from pytk._ops.library import with_codes
from pytk._ops.nvfp4.gemm import gemm_call, gemv_call, nvfp4_gemm, nvfp4_gemv


@dataclass(frozen=True)
class Explanation:
    """How a call runs. The fields after `copies` are None where they do not apply."""

    path: str
    copies: dict[str, str] = field(default_factory=dict)  # argument -> why it is copied
    kernel: str | None = None
    tile: tuple[int, int, int] | None = None  # M, N, K
    cluster: tuple[int, int, int] | None = None  # blocks along M, N, K
    stages: int | None = None
    grid: int | None = None
    threads: int | None = None
    shared_memory: int | None = None  # bytes for each block
    rest: "Explanation | None" = None  # a second launch, which takes what would be a short last wave

    def __str__(self) -> str:
        rows = {"path": self.path}
        if self.kernel:
            rows |= {"kernel": self.kernel, "grid": f"{self.grid} blocks of {self.threads} threads"}
        if self.tile and self.cluster:
            rows |= {
                "tile": "{} x {} x {} (M, N, K), ".format(*self.tile) + f"{self.stages} stages",
                "cluster": "{} x {} x {}".format(*self.cluster),
            }
        if self.shared_memory:
            rows["shared memory"] = f"{self.shared_memory} bytes"
        if self.rest:
            rows["then"] = f"{self.rest.path}: {self.rest.kernel}, {self.rest.grid} blocks"
        rows["copies"] = "; ".join(f"{name} is copied: {why}" for name, why in self.copies.items()) or "none"
        return "\n".join(f"{name:<15}{value}" for name, value in rows.items())


def _as_call(fn: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> GemmCall:
    if fn is _C.fp8_gemm:
        given = inspect.signature(lambda A, B, C: None).bind(*args, **kwargs).arguments
        return GemmCall(given["A"], given["B"], given["C"], function=FP8_GEMM)
    if fn not in (fp8_gemm, gemm, grouped_gemm, nvfp4_gemm, nvfp4_gemv):
        raise TypeError(
            f"fn must be pytk's fp8_gemm, gemm, grouped_gemm, nvfp4_gemm or nvfp4_gemv; got {fn!r}"
        )
    bound = inspect.signature(fn).bind(*args, **kwargs)
    bound.apply_defaults()
    if fn is nvfp4_gemm:
        return GemmCall(*gemm_call(**bound.arguments))
    if fn is nvfp4_gemv:
        return GemmCall(*gemv_call(**bound.arguments))
    kinds = [bound.arguments.pop(name) for name in ("x_granularity", "w_granularity")]
    call = GemmCall(**bound.arguments, function=FP8_GEMM if fn is fp8_gemm else GEMM)
    x_scale, w_scale = unambiguous_scales(call.x, call.w, call.x_scale, call.w_scale, *kinds)
    return with_codes(call._replace(x_scale=x_scale, w_scale=w_scale))


def _describe(config: "_C._Config", path: str) -> Explanation:
    return Explanation(
        path=path,
        kernel=config.kernel,
        tile=config.tile,
        cluster=config.cluster,
        stages=config.stages,
        grid=config.blocks,
        threads=config.threads,
        shared_memory=config.shared_bytes,
    )


def explain(fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Explanation:
    """Checks `fn(*args, **kwargs)` and returns the kernel, tile, grid, shared memory and copies it would use.

    Nothing is launched or written. Tensors on the meta device are planned for an H100.
    """
    call = _as_call(fn, args, kwargs)
    checked = _C._CheckedGemm(call)
    if call.x.numel() == 0 or call.w.numel() == 0:
        return Explanation("no kernel: the product is empty")
    if not (checked.on_hopper or call.x.is_meta):
        return Explanation(f"plain torch on {call.x.device}, which is not a Hopper GPU")
    path = f"Hopper kernel on {'an H100 (modelled)' if call.x.is_meta else call.x.device}"
    if plan := checked.warp_plan():
        kernel, grid, threads, shared_bytes = plan
        return Explanation(
            path,
            dict(checked.copies()),
            kernel,
            grid=grid,
            threads=threads,
            shared_memory=shared_bytes or None,
        )
    launches = checked.ways()[0]
    row, col = launches.cut
    part = f"rows from {row}" if row else f"columns from {col}"
    rest = _describe(launches.rest, part) if launches.rest else None
    return replace(_describe(launches.first, path), copies=dict(checked.copies()), rest=rest)
