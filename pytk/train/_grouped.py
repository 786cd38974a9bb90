"""pytk.train.grouped_linear."""

import torch

from pytk._ops.checks import check_beside, check_tensor
from pytk.train._product import checked_input, product
from pytk.train._recipes import check_recipe


def grouped_linear(
    x: torch.Tensor, w: torch.Tensor, offsets: torch.Tensor, recipe: str = "row"
) -> torch.Tensor:
    """Multiplies each group of rows of `x` by its own matrix of `w`, with gradients for both.

    Args:
        x: `[rows, K]` in fp32, bf16 or fp16, with the groups one after another and unpadded.
        w: `[G, N, K]` in any of those types.
        offsets: int32 `[G]` on x's device: the row at which each group ends. An offset below an earlier one
            gives an empty group, and one past the end counts as the end.
        recipe: "tensor", "row" or "block". Groups share no scale.

    The result is `[rows, N]` in x's type, or in autocast's. Rows after the last group are zero, as their
    gradient is, and add nothing to w's.
    """
    check_recipe(recipe)
    x = checked_input(x, w, "x", "w")
    if w.dim() != 3:
        raise ValueError(f"w must be [G, N, K]; got shape {list(w.shape)}")
    if x.dim() != 2 or x.shape[1] != w.shape[2]:
        raise ValueError(
            f"w has K = {w.shape[2]}, so x must be [rows, {w.shape[2]}]; got shape {list(x.shape)}"
        )
    check_tensor("offsets", offsets, (torch.int32,))
    check_beside("offsets", offsets, (torch.int32,), w.shape[:1], x)
    return product(x, w, None, offsets.clamp(0, x.shape[0]).cummax(0).values, recipe)
