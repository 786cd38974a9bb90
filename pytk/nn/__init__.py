"""Quantised layers. The tensor-parallel styles are in `pytk.nn.parallel`."""

from pytk.nn._linear import Linear
from pytk.nn._linear import _new_layer as _new_layer  # pickled models name it here
from pytk.nn._quantized_experts import _new_experts as _new_experts

__all__ = ["Linear"]
