"""Other libraries' interfaces, on pytk's kernels."""

from pytk.compat import cutlass

__all__ = ["cutlass"]
