"""pytk.train.Linear, and the same forward for transformers' Conv1D."""

from typing import Any

import torch

from pytk._ops.checks import WIDE_TYPES, check_beside
from pytk.train._module import FORWARDS, Trained
from pytk.train._product import checked_input, product
from pytk.train._recipes import check_recipe


def _linear(x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None, recipe: str) -> torch.Tensor:
    check_recipe(recipe)
    x = checked_input(x, weight, "the input", "the weight")
    n, k = weight.shape
    if x.dim() == 0 or x.shape[-1] != k:
        raise ValueError(
            f"the layer has {k} input features, so the input must be [..., {k}]; got {list(x.shape)}"
        )
    check_beside("the bias", bias, WIDE_TYPES, (n,), x)
    if x.dim() == 2:
        return product(x, weight, bias, None, recipe)
    return product(x.reshape(x.shape[:-1].numel(), k), weight, bias, None, recipe).view(*x.shape[:-1], n)


class Linear(Trained, torch.nn.Linear):
    """`torch.nn.Linear`, with the same parameters, whose forward and backward GEMMs run in FP8.

    `recipe` is "tensor", "row" or "block". The output has the input's type, or autocast's.
    """

    # Saved models name the class, so the name must outlive any move of this module.
    __module__ = "pytk.train"
    _converted_from = torch.nn.Linear

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
        *,
        recipe: str = "row",
    ) -> None:
        check_recipe(recipe)
        torch.nn.Linear.__init__(self, in_features, out_features, bias, device, dtype)
        self.recipe = recipe

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        return _linear(input, self.weight, self.bias, self.recipe)


class TransposedLinear(Trained):
    def forward(self: Any, x: torch.Tensor) -> torch.Tensor:
        return _linear(x, self.weight.T, self.bias, self.recipe)


FORWARDS.update(linear=Linear, transposed=TransposedLinear)
