"""The stored layouts of INT4 and MXFP4: pieces of 16 rows by 64 of K, as a warp's lanes read them."""

from pytk._ops.pieces.int4 import Int4Layout
from pytk._ops.pieces.layout import PieceLayout
from pytk._ops.pieces.mxfp4 import Mxfp4Layout
from pytk._ops.run import PLAIN_PATHS

__all__ = ["LAYOUTS", "Int4Layout", "Mxfp4Layout", "PieceLayout"]

LAYOUTS: list[PieceLayout] = [
    layout
    for fp8 in (False, True)
    for layout in (*(Int4Layout(group, fp8) for group in (32, 64, 128)), Mxfp4Layout(fp8))
]
PLAIN_PATHS.update({layout.name: layout.plain_product for layout in LAYOUTS})
