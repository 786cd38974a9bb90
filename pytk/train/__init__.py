"""FP8 training. Weights stay float parameters, and all three GEMMs of a layer run in FP8."""

from pytk.train._convert import convert
from pytk.train._grouped import grouped_linear
from pytk.train._linear import Linear
from pytk.train._module import _new_module as _new_module  # pickled models name it here

__all__ = ["Linear", "convert", "grouped_linear"]
