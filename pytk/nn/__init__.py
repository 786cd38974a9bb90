"""Quantised layers. The tensor-parallel styles are in `pytk.nn.parallel`."""

from pytk.nn._linear import Linear

__all__ = ["Linear"]
