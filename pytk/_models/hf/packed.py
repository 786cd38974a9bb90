"""Where transformers cannot use a packed layer, whose checkpoint has `weight_packed` and no `weight`."""

import copy
import warnings
from typing import Any

import torch
from transformers import PreTrainedModel

from pytk._models.checkpoint.layers import listed


def _initialize(module: Any, owner: Any, removed: dict[Any, Any]) -> None:
    """As transformers does after loading. A layer gets its weight back where an initialiser fails without."""
    owner = module if isinstance(module, PreTrainedModel) else owner
    for child in module.children():
        _initialize(child, owner, removed)
    while True:
        try:
            return owner._init_weights(module)
        except AttributeError as error:
            if not isinstance(error.obj, torch.nn.Module) or error.obj not in removed:
                return
            error.obj.weight = removed.pop(error.obj)


def _read_by_initializers(model: Any, names: list[str]) -> list[str]:
    try:
        with torch.device("meta"):
            empty = type(model)(copy.deepcopy(model.config))
    except TypeError:  # it takes more than a configuration, so transformers cannot build it either
        return []
    modules = dict(empty.named_modules())
    layers = {name: modules[name] for name in names if name in modules}
    removed = {layer: layer._parameters.pop("weight", None) for layer in layers.values()}
    with torch.no_grad(), torch.device("meta"):
        _initialize(empty, empty, removed)
    return [name for name, layer in layers.items() if layer not in removed]


def must_stay_float(model: Any, schemes: dict[str, str]) -> set[str]:
    """Those of these layers that transformers could not load if they were packed. It warns of any."""
    unpacked = _read_by_initializers(model, list(schemes)) if schemes else []
    if unpacked:
        warnings.warn(
            f"transformers reads the weight of {listed(unpacked)} as it loads {type(model).__name__}, and a "
            "packed layer has none. They are saved as floats, which pytk quantises again",
            stacklevel=4,
        )
    has_e2m1 = any("fp4" in schemes[name] for name in schemes.keys() - unpacked)
    if has_e2m1 and model.dtype != torch.bfloat16:
        warnings.warn(
            f"the model is {model.dtype}, and compressed-tensors unpacks 4-bit weights to bfloat16. To load "
            "this checkpoint without pytk, give transformers dtype=torch.bfloat16",
            stacklevel=4,
        )
    return set(unpacked)
