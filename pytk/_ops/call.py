"""A GEMM call as the binding's keywords. kernels/binding/python/arguments.h lists them."""

from collections.abc import Callable
from typing import Any, TypeVar

import torch

import pytk._C as _C

Scale = torch.Tensor | float | None
# A keyword that has its default may be absent.
Call = dict[str, Any]

_Function = TypeVar("_Function", bound=Callable[..., torch.Tensor])
GEMM_FUNCTIONS: list[Callable[..., torch.Tensor]] = []
# For the functions that do more after their one GEMM. Each takes its function's arguments.
CALL_MAKERS: dict[Callable[..., Any], Callable[..., Call]] = {}


def gemm_function(function: _Function) -> _Function:
    """Marks a public function that ends in one call of `_C._gemm`, so that `call_of` can take it."""
    GEMM_FUNCTIONS.append(function)
    return function


def call_of(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Call:
    """The call that `function(*args, **kwargs)` would make. Nothing runs."""
    if callable(function) and function in CALL_MAKERS:
        return CALL_MAKERS[function](*args, **kwargs)
    if function not in (*GEMM_FUNCTIONS, _C.fp8_gemm):
        *others, last = (known.__name__ for known in (*GEMM_FUNCTIONS, *CALL_MAKERS))
        raise TypeError(f"fn must be pytk's {', '.join(others)} or {last}; got {function!r}")
    return _C._keywords_of(lambda: function(*args, **kwargs))


def name_of(call: Call, keyword: str) -> str:
    """What the public function calls it."""
    operand = keyword.removesuffix("_scale")
    return keyword.replace(operand, call.get(f"{operand}_name") or operand)


def tensors_of(call: Call) -> list[torch.Tensor]:
    return [argument for argument in call.values() if isinstance(argument, torch.Tensor)]


def traced_out_shape(call: Call) -> tuple[int, ...]:
    """Sizes may be symbolic while torch traces, so the binding cannot be asked."""
    w_shape = call.get("w_shape")
    return (*call["x"].shape[:-1], *(call["w"].shape if w_shape is None else w_shape)[-2:-1])
