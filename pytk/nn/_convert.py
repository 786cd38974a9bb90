"""pytk.quantize_model."""

from collections import Counter
from collections.abc import Iterable
from fnmatch import fnmatchcase
from typing import TypeVar

import torch
from tqdm.auto import tqdm

from pytk.nn._linear import Linear, check_weight, convert, leave_fused_paths
from pytk.nn._schemes import quantized, scheme_named

Model = TypeVar("Model", bound=torch.nn.Module)


def check_model(model: object) -> None:
    if not isinstance(model, torch.nn.Module):
        raise TypeError(f"model must be a torch.nn.Module; got {type(model).__name__}")


def _skipped(model: torch.nn.Module, skip: str | Iterable[str]) -> set[torch.nn.Module]:
    skipped: set[torch.nn.Module] = set()
    modules = list(model.named_modules(remove_duplicate=False))
    for pattern in [skip] if isinstance(skip, str) else skip:
        if not isinstance(pattern, str):
            raise TypeError(f"skip must hold names or patterns of names; got {pattern!r}")
        matches = [
            m for name, m in modules if fnmatchcase(name, pattern) or fnmatchcase(name, f"*.{pattern}")
        ]
        if not matches:
            raise ValueError(f"skip has {pattern!r}, which matches no module's name")
        skipped.update(inner for module in matches for inner in module.modules())
    return skipped


def _memory_of(tensor: torch.Tensor) -> int:
    return id(tensor) if tensor.is_meta or type(tensor.data) is not torch.Tensor else tensor.data_ptr()


def _layers_to_convert(
    model: torch.nn.Module, scheme: str, skip: str | Iterable[str]
) -> list[torch.nn.Linear]:
    skipped, layers = _skipped(model, skip), []
    owners = Counter(_memory_of(p) for module in model.modules() for p in module.parameters(recurse=False))
    for name, module in model.named_modules():
        if module in skipped:
            continue
        if isinstance(module, Linear) and module.scheme != scheme:
            raise ValueError(f"{name or 'model'} is already quantised, as {module.scheme}; skip it")
        # A subclass has behaviour of its own, and a computed weight is no parameter.
        if type(module) is not torch.nn.Linear or not isinstance(module.weight, torch.nn.Parameter):
            continue
        if type(module.weight.data) is not torch.Tensor:
            raise TypeError(
                f"{name}.weight is a {type(module.weight.data).__name__}; quantise before sharding"
            )
        if owners[_memory_of(module.weight)] == 1:
            check_weight(f"{name}.weight", module.weight)
            layers.append(module)
    return layers


def quantize_model(
    model: Model, scheme: str, *, skip: str | Iterable[str] = (), progress: bool = True
) -> Model:
    """Turns the model's `torch.nn.Linear` layers into `pytk.nn.Linear`, in place, and returns the model.

    Args:
        scheme: "fp8", "fp8-block", "int8" or "nvfp4".
        skip: shell patterns, such as "lm_head" or "layers.0.*". Each is matched against the end of a module's
            dotted name, and spares everything inside that module.
        progress: show a bar on standard error.

    Layers with tied weights, and subclasses of `torch.nn.Linear`, are left alone.
    """
    check_model(model)
    chosen = scheme_named(scheme)
    layers = _layers_to_convert(model, scheme, skip)
    try:
        for layer in tqdm(layers, f"quantising to {scheme}", unit="layer", disable=not progress):
            convert(layer, scheme, quantized(layer.weight, chosen))
    finally:
        leave_fused_paths(model)
    return model
