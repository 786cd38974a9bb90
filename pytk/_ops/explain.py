"""pytk.explain: what a call would do, without doing it."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch

import pytk._C as _C
from pytk._ops.call import Call, call_of
from pytk._ops.library import with_codes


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
    rest: "Explanation | None" = None  # always None: no call has a second GEMM launch
    stream_k: bool = False  # whether the blocks share the K of the last wave's tiles
    workspace: int = 0  # bytes that the call takes from torch's allocator while it runs
    tuned: bool = False  # whether pytk.tune chose the kernel
    # The kernels of `linear`, `moe` or `route`, whose first GEMM the fields above describe.
    launches: tuple[str, ...] = ()

    def __str__(self) -> str:
        rows = {"path": self.path}
        if self.launches:
            rows["launches"] = ", ".join(self.launches)
        if self.kernel and self.grid:
            rows |= {
                "kernel": self.kernel + ", chosen by pytk.tune" * self.tuned,
                "grid": f"{self.grid} blocks of {self.threads} threads" + ", with stream-K" * self.stream_k,
            }
        if self.tile and self.cluster:
            rows |= {
                "tile": "{} x {} x {} (M, N, K), ".format(*self.tile) + f"{self.stages} stages",
                "cluster": "{} x {} x {}".format(*self.cluster),
            }
        if self.shared_memory:
            rows["shared memory"] = f"{self.shared_memory} bytes"
        if self.kernel:
            rows["workspace"] = f"{self.workspace} bytes" if self.workspace else "none"
        rows["copies"] = "; ".join(f"{name} is copied: {why}" for name, why in self.copies.items()) or "none"
        return "\n".join(f"{name:<15}{value}" for name, value in rows.items())


# For the functions that are more than one GEMM. Each takes its function's arguments.
EXPLAINERS: dict[Callable[..., Any], Callable[..., Explanation]] = {}


def card_of(x: torch.Tensor) -> str:
    return "an H100 (modelled)" if x.is_meta else str(x.device)


def explain_config(config: _C._Config) -> dict[str, Any]:
    return {
        "kernel": config.kernel,
        "tile": config.tile,
        "cluster": config.cluster,
        "stages": config.stages,
        "grid": config.blocks,
        "threads": config.threads,
        "shared_memory": config.shared_bytes or None,
        "stream_k": config.streams_k,
        "workspace": config.workspace_bytes,
        "tuned": config.is_tuned,
    }


def explain(fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Explanation:
    """Checks `fn(*args, **kwargs)` and returns the kernel, tile, grid, memory and copies that it would use.

    Nothing is launched or written. Tensors on the meta device are planned for an H100.
    """
    if callable(fn) and fn in EXPLAINERS:
        return EXPLAINERS[fn](*args, **kwargs)
    return explain_call(with_codes(call_of(fn, *args, **kwargs)))


def explain_call(call: Call) -> Explanation:
    checked, x = _C._CheckedGemm(call), call["x"]
    if x.numel() == 0 or call["w"].numel() == 0:
        return Explanation("no kernel: the product is empty")
    if not (checked.on_hopper or x.is_meta):
        return Explanation(f"plain torch on {x.device}, which is not a Hopper GPU")
    path = f"Hopper kernel on {card_of(x)}"
    copies = {copy.name: copy.reason for copy in checked.copies()}
    return Explanation(path, copies, **explain_config(checked.choice()))
