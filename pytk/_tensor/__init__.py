"""pytk.QuantizedTensor: a weight that is stored as codes and scales, and behaves as its float values."""

from pytk._tensor.dispatch import cannot_train
from pytk._tensor.tensor import QuantizedTensor, quantize_weight

__all__ = ["QuantizedTensor", "cannot_train", "quantize_weight"]
