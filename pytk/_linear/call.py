"""A call of pytk.linear as plain tensors, and its checks."""

from numbers import Real
from typing import Any, NamedTuple

import torch

import pytk._C as _C
from pytk._formats import VARIANTS, Parts
from pytk._linear.product import Product
from pytk._linear.steps import Finish
from pytk._moe.activations import check_activation, is_gated
from pytk._moe.call import HALF_TYPES, check_plain_weight
from pytk._ops.checks import WIDE_TYPES, check_beside, check_device, check_tensor, check_type
from pytk._ops.quantize_run import LARGEST
from pytk._tensor import QuantizedTensor


class LinearCall(NamedTuple):
    product: Product
    finish: Finish
    out: torch.Tensor | None

    def inputs(self) -> list[tuple[str, torch.Tensor]]:
        product = self.product
        named = [("x", product.x), ("x's scale", product.x_scale), ("bias", product.bias)]
        named += [("residual", self.finish.residual), *(("w", part) for part in product.parts)]
        return [(name, tensor) for name, tensor in named if isinstance(tensor, torch.Tensor)]


def _data_and_scale(x: Any, w: Any) -> tuple[torch.Tensor, Any]:
    if not isinstance(x, tuple | list):
        if isinstance(x, torch.Tensor) and x.dtype in LARGEST:
            raise TypeError(f"x is {x.dtype} codes without their scale; pass (data, scale)")
        check_tensor("x", x, WIDE_TYPES)
        return x, None
    if len(x) != 2:
        raise TypeError(f"x must be a float tensor or pytk.quantize's (data, scale); got {len(x)} items")
    if not isinstance(w, QuantizedTensor) or (wanted := VARIANTS[w._format_key].activation_types) == ():
        kind = w.scheme if isinstance(w, QuantizedTensor) else "plain"
        raise TypeError(f"x is (data, scale), but a {kind} w takes its x in floats")
    data, scale = x
    check_tensor("x's data", data, wanted)
    if isinstance(scale, bool) or not isinstance(scale, Real):
        check_tensor("x's scale", scale, WIDE_TYPES)
    return data, scale


def _product(x: Any, w: Any, bias: Any) -> Product:
    if not isinstance(w, torch.Tensor):
        check_tensor("w", w, HALF_TYPES)
    data, scale = _data_and_scale(x, w)
    if not isinstance(w, QuantizedTensor):
        check_plain_weight("w", w, data)
    if w.dim() != 2:
        raise ValueError(f"w must be [N, K]; got shape {list(w.shape)}. A stack goes to pytk.grouped_gemm")
    check_device("w", w, "x", data)
    n, k = w.shape
    if data.dim() == 0 or data.shape[-1] != k:
        raise ValueError(f"w has K = {k}, so x must be [..., {k}]; got shape {list(data.shape)}")
    check_beside("bias", bias, WIDE_TYPES, (n,), data)
    if isinstance(w, QuantizedTensor):
        return Product(data, scale, bias, w._format_key, n, w._matrix_parts("w"))
    nothing: Any = None
    return Product(data, scale, bias, None, n, Parts(w, nothing))


def own_type(x: torch.Tensor, x_scale: Any, w: Any) -> torch.dtype:
    """Of the result, where the call names none."""
    return x.dtype if x_scale is None else torch.float16 if w.dtype == torch.float16 else torch.bfloat16


def _narrow_type(out: Any, out_dtype: Any, granularity: Any) -> torch.dtype:
    if granularity not in ("row", "group"):
        raise ValueError(f'out_granularity must be None, "row" or "group"; got {granularity!r}')
    if out is not None:
        raise TypeError("out must be None with an out_granularity, since the result is (data, scale)")
    check_type("out_dtype", narrow := out_dtype or torch.float8_e4m3fn, tuple(LARGEST))
    return narrow


def checked_call(
    x: Any, w: Any, bias: Any = None, *, activation: Any = None, residual: Any = None, out: Any = None,
    out_dtype: Any = None, out_granularity: Any = None,
) -> LinearCall:  # fmt: skip
    """It takes pytk.linear's arguments."""
    product = _product(x, w, bias)
    x, width = product.x, product.n
    if activation is not None:
        check_activation(activation)
        if is_gated(activation) and width % 2:
            raise ValueError(f"activation {activation!r} takes a gate's rows and as many more; w has {width}")
        width //= 1 + is_gated(activation)
    for name, tensor in ("residual", residual), ("out", out):
        check_beside(name, tensor, WIDE_TYPES, (*x.shape[:-1], width), x)
    own = own_type(x, product.x_scale, w)
    if out_granularity is not None:
        narrow = _narrow_type(out, out_dtype, out_granularity)
        return LinearCall(product, Finish(own, activation, residual, narrow, out_granularity), None)
    if out_dtype is not None:
        check_type("out_dtype", out_dtype, WIDE_TYPES)
        if out is not None and out.dtype != out_dtype:
            raise TypeError(f"out is {out.dtype} but out_dtype is {out_dtype}; they must agree")
    call = LinearCall(
        product, Finish((out_dtype or own) if out is None else out.dtype, activation, residual), out
    )
    if out is not None and not torch.compiler.is_compiling():
        _check_out(call, out)
    return call


def _check_out(call: LinearCall, out: torch.Tensor) -> None:
    if torch.is_grad_enabled() and out.is_leaf and out.requires_grad:
        raise ValueError("out is a leaf that requires a gradient, so it cannot be overwritten; detach it")
    inputs = call.inputs()
    if _C._are_plain_tensors([out, *(tensor for _, tensor in inputs)]):
        # Each element of a residual that is `out` itself is read before it is written.
        in_place = (residual := call.finish.residual) is not None and _are_one_view(residual, out)
        _C._check_out(out, [(name, t) for name, t in inputs if not (in_place and name == "residual")])


def _are_one_view(first: torch.Tensor, second: torch.Tensor) -> bool:
    return (first.data_ptr(), first.stride(), first.dtype) == (
        second.data_ptr(),
        second.stride(),
        second.dtype,
    )
