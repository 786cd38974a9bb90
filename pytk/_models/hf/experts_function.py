"""`experts_implementation="pytk"`, which runs a float model's experts on pytk.moe."""

import importlib.abc
import importlib.util
import sys
import warnings
from typing import Any

import torch

from pytk.nn import _experts

_REGISTRY = "transformers.integrations.moe"


@torch.compiler.assume_constant_result
def _pytk_find_activation(module: Any) -> tuple[str, bool] | None:
    if "_pytk_activation" not in vars(module):
        reason = _experts.experts_obstacle(module)
        found = None if reason else _experts.activation_of(module)
        vars(module)["_pytk_activation"] = None if found is None else tuple(found)
        if reason:
            warnings.warn(f"{type(module).__name__} {reason}, so it runs its own code", stacklevel=2)
    return vars(module)["_pytk_activation"]


@torch.compiler.assume_constant_result
def _add_method(kind: Any) -> None:
    """While it traces, torch 2.11 can hand a module to such a function only as a method's `self`."""
    if not hasattr(kind, "_pytk_find_activation"):
        kind._pytk_find_activation = _pytk_find_activation


def _forward(module: Any, x: torch.Tensor, ids: torch.Tensor, weights: torch.Tensor) -> torch.Tensor:
    _add_method(type(module))
    if (activation := module._pytk_find_activation()) is not None:
        if _experts.takes(module, x):
            return _experts.multiply(module, _experts.Activation(*activation), x, ids, weights)
        if not torch.compiler.is_compiling():
            warnings.warn(
                f"pytk.moe needs tokens and experts both in bf16 or both in fp16, so {type(module).__name__} "
                f"runs its own code on {x.dtype}",
                stacklevel=2,
            )
    return sys.modules[_REGISTRY].grouped_mm_experts_forward(module, x, ids, weights)


class _AfterImport(importlib.abc.MetaPathFinder):
    """Importing transformers takes seconds, so pytk waits until someone else does."""

    def find_spec(self, name: str, path: Any, target: Any = None) -> Any:
        if name != _REGISTRY:
            return None
        sys.meta_path.remove(self)
        spec: Any = importlib.util.find_spec(name)
        if spec is not None:
            run = spec.loader.exec_module

            def run_and_register(module: Any) -> None:
                run(module)
                register()

            spec.loader.exec_module = run_and_register
        return spec


def register() -> None:
    if _REGISTRY not in sys.modules:
        sys.meta_path.insert(0, _AfterImport())
    elif functions := getattr(sys.modules[_REGISTRY], "ALL_EXPERTS_FUNCTIONS", None):
        functions.register("pytk", _forward)
