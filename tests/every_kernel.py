"""Workloads that between them reach every built-in kernel, and a way to force each config."""

import itertools

import torch
from inputs import E4M3, E5M2

import pytk._C as _C
from pytk._ops.call import GemmCall

# x's type, w's type, fast_accum, and whether w is the transposed view of a [K, N] matrix.
FAMILIES = [(*pair, fast, False) for pair in itertools.product((E4M3, E5M2), repeat=2) for fast in (False, True)]
FAMILIES += [(dtype, dtype, False, view) for dtype in (torch.float16, torch.bfloat16) for view in (False, True)]
FAMILIES += [(torch.int8, torch.int8, False, False)]


def operands(make, family, m, n, k, device, batch=()):
    """Aligned views of exactly this size, whatever its remainders."""
    x_type, w_type, _, transposed = family

    def aligned(rows, cols, dtype):
        return make(*batch, rows, -(-cols // 16) * 16, device=device, dtype=dtype)[..., :cols]

    return aligned(m, k, x_type), aligned(k, n, w_type).mT if transposed else aligned(n, k, w_type)


def configs(*args, **kwargs):
    return _C._CheckedGemm(GemmCall(*args, **kwargs)).configs()


def run_forced(config, *args, **kwargs):
    return _C._launch_gemm(GemmCall(*args, **kwargs), config)
