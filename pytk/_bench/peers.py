"""Optional peers. The product never needs them."""

import functools
import importlib
import sys
from typing import Any

import torch


@functools.cache
def deep_gemm() -> Any:
    """DeepGEMM with launch overlap switched on, as pytk has it, or None."""
    try:
        module = importlib.import_module("deep_gemm")
    except ImportError:
        print("DeepGEMM is not installed, so only torch competes: pip install '.[peers]'", file=sys.stderr)
        return None
    module.set_pdl(True)
    return module


@functools.cache
def humming() -> Any:
    """Humming with its layer and tune modules, or None."""
    try:
        return __import__("humming", fromlist=["layer", "tune"])
    except ImportError:
        print(
            "Humming is not installed, so bf16 competes in its place: pip install '.[peers]'", file=sys.stderr
        )
        return None


def rows_side_by_side(scale: torch.Tensor, padding: float = 0) -> torch.Tensor:
    """`[..., rows, groups]` scales as the peers want them: column-major, columns 16 bytes apart."""
    rows = scale.shape[-2]
    padded = scale.new_full((*scale.shape[:-2], scale.shape[-1], -(-rows // 4) * 4), padding)
    return padded.mT[..., :rows, :].copy_(scale)
