"""How each recipe quantises the operands of a layer's three GEMMs."""

from typing import NamedTuple

import torch

E4M3 = torch.float8_e4m3fn


class Recipe(NamedTuple):
    of_tokens: str  # the granularity of inputs and of gradients
    of_weights: str
    gradient_type: torch.dtype


RECIPES = {
    # One scale must span every token's gradient, which takes e5m2's range.
    "tensor": Recipe("tensor", "tensor", torch.float8_e5m2),
    "row": Recipe("row", "row", E4M3),
    "block": Recipe("group", "block", E4M3),
}


def check_recipe(recipe: object) -> None:
    if not isinstance(recipe, str) or recipe not in RECIPES:
        raise ValueError(f"recipe must be one of {', '.join(RECIPES)}; got {recipe!r}")
