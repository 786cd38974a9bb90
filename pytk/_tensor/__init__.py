"""pytk.QuantizedTensor: a weight that is stored as codes and scales, and behaves as its float values."""

import pytk._tensor.dispatch  # noqa: F401
from pytk._tensor.tensor import QuantizedTensor, quantize_weight

__all__ = ["QuantizedTensor", "quantize_weight"]
