"""pytk.train.convert."""

import warnings
from collections.abc import Iterable
from typing import Any, TypeVar

import torch

from pytk._models.selection import NO_LAYER, check_model, obstacle, spared_modules
from pytk.nn._experts import is_experts, structure_obstacle
from pytk.nn._holder import WeightHolder
from pytk.nn._linear import is_conv1d
from pytk.train import _experts, _linear  # noqa: F401
from pytk.train._module import convert_module
from pytk.train._recipes import check_recipe

Model = TypeVar("Model", bound=torch.nn.Module)


def _obstacle(module: Any) -> str | None:
    if isinstance(module, WeightHolder):
        return "quantised or split over ranks"
    if "forward" in vars(module) and "_old_forward" not in vars(module) and not obstacle(module):
        return "has its own forward"
    return structure_obstacle(module) if is_experts(module) else obstacle(module)


def convert(model: Model, recipe: str = "row", *, skip: str | Iterable[str] = ()) -> Model:
    """Makes the model's linear layers and experts train in FP8, in place, and returns the model.

    Args:
        recipe: "tensor", "row" or "block".
        skip: shell patterns, such as "lm_head" or "layers.0.*". Each is matched against the end of a module's
            dotted name, and spares everything inside that module.

    Parameters and the state dict stay as they are. Adapters are left alone. So is a layer that computes
    something else, such as a subclass with a `forward` of its own, with a warning.
    """
    check_model(model)
    check_recipe(recipe)
    spared, chosen, left = spared_modules(model, skip), [], []
    for name, module in model.named_modules():
        if module in spared or (reason := _obstacle(module)) == NO_LAYER:
            continue
        if reason:
            left.append(f"{name or 'the model'} ({reason})")
        else:
            chosen.append(module)
    for module in chosen:
        kind = "experts" if is_experts(module) else "transposed" if is_conv1d(module) else "linear"
        convert_module(module, kind, recipe)
    if left or not chosen:
        more = f" and {len(left) - 3} more" if len(left) > 3 else ""
        rest = f", and left {', '.join(left[:3])}{more}" if left else ""
        warnings.warn(f"pytk.train converted {len(chosen)} layers{rest}", stacklevel=2)
    return model
