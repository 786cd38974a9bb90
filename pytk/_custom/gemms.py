"""Runs a source file's own combinations of the GEMM's parts. docs/extending.md shows how."""

import os
from pathlib import Path
from typing import Any

import torch

import pytk._C as _C
from pytk._custom.dispatch import load_unit
from pytk._jit.source import Source
from pytk._ops.call import Call


class Gemms:
    """The kernels in a file's `PYTK_GEMMS`. A call takes the binding's keywords."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self._unit, self.log = load_unit(Source.read(Path(path).stem, Path(path)))

    def call(self, x: torch.Tensor, w: torch.Tensor, **keywords: Any) -> Call:
        return {"x": x, "w": w, "unit": self._unit, **keywords}

    def __call__(self, x: torch.Tensor, w: torch.Tensor, **keywords: Any) -> torch.Tensor:
        return _C._gemm(**self.call(x, w, **keywords))
