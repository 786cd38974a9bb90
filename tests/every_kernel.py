"""Workloads that between them reach every built-in GEMM kernel, and a way to force each config."""

import itertools
from typing import NamedTuple

import torch
from inputs import E4M3, E5M2, make_scale

import pytk._C as _C
from pytk._ops.call import GemmCall


class Family(NamedTuple):
    x_type: torch.dtype
    w_type: torch.dtype
    variant: str = "plain"  # or "fast", "block" for scales along K, or "transposed" for a w stored [K, N]

    def __str__(self):
        return "-".join(str(field).removeprefix("torch.") for field in self)

    def operands(self, make, m, n, k, device, x_batch=(), w_batch=()):
        """Aligned views of exactly this size, whatever its remainders."""

        def aligned(batch, rows, cols, dtype):
            return make(*batch, rows, -(-cols // 16) * 16, device=device, dtype=dtype)[..., :cols]

        w = (
            aligned(w_batch, k, n, self.w_type).mT
            if self.variant == "transposed"
            else aligned(w_batch, n, k, self.w_type)
        )
        return aligned(x_batch, m, k, self.x_type), w

    def scales(self, x, w):
        kinds = ("group", "block") if self.variant == "block" else ("row", "row")
        return {"x_scale": make_scale(x, kinds[0]), "w_scale": make_scale(w, kinds[1], torch.bfloat16)}

    def call(self, *args, **kwargs):
        return GemmCall(*args, **kwargs, fast_accum=self.variant == "fast")


FAMILIES = [
    Family(*fields) for fields in itertools.product((E4M3, E5M2), (E4M3, E5M2), ("plain", "fast", "block"))
]
FAMILIES += [
    Family(half, half, variant)
    for half in (torch.float16, torch.bfloat16)
    for variant in ("plain", "transposed")
]
FAMILIES += [Family(torch.int8, torch.int8)]


def configs(call):
    return _C._CheckedGemm(call).configs()


def run_forced(call, config):
    return _C._launch_gemm(call, config)
