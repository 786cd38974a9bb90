"""Quantised layers. The tensor-parallel styles are in `pytk.nn.parallel`."""

from pytk.nn._linear import Linear
from pytk.nn._linear import _new_layer as _new_layer  # pickled models name it here

__all__ = ["Linear"]
