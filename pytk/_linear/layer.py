"""pytk.linear."""

from typing import Any

import torch
from torch.compiler import is_dynamo_compiling

import pytk._C as _C
from pytk._linear.call import checked_call, own_type
from pytk._linear.explain import explain_linear, gemm_call
from pytk._linear.gradients import run_product
from pytk._linear.steps import Result, run_steps
from pytk._moe.activations import KINDS
from pytk._ops.call import CALL_MAKERS, Scale
from pytk._ops.checks import needs_gradient
from pytk._ops.explain import EXPLAINERS
from pytk._ops.gemm import run_call
from pytk._ops.quantize_run import QUANTIZING
from pytk._tensor import QuantizedTensor
from pytk._tensor.frozen import RefuseTraining
from pytk._tensor.tensor import launchable

_NAMES = str, type(None)


def linear(
    x: torch.Tensor | tuple[torch.Tensor, Scale],
    w: torch.Tensor,
    bias: torch.Tensor | None = None,
    *,
    activation: str | None = None,
    residual: torch.Tensor | None = None,
    out: torch.Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    out_granularity: str | None = None,
) -> Result:
    """Computes `activation(x @ w.T + bias) + residual`.

    Args:
        x: `[..., K]` in floats, which are quantised as w's scheme says. For a scheme that quantises them, it
            may be the `(data, scale)` of `pytk.quantize`.
        w: `[N, K]`. A `QuantizedTensor`, or plain bf16 or fp16 in x's type.
        bias: `[N]`.
        activation: "relu", "relu2", "gelu", "gelu_tanh" or "silu". With "swiglu", "geglu" or
            "swiglu_clamped", w has the gate's rows and then the up projection's, and the result is half as
            wide.
        residual: shaped like the result. It may be `out` itself.
        out: fp32, bf16 or fp16. It is allocated if absent, and returned.
        out_dtype: the type of an allocated `out`. By default it is x's, or for a quantised x, fp16 if w
            stands for that and otherwise bf16.
        out_granularity: "row" or "group". The result is then quantised for the next layer, and returned as
            `(data, scale)`. `out_dtype` is that of the data, e4m3 by default.
    """
    if not is_dynamo_compiling():
        result = _as_it_came(x, w, bias, activation, residual, out, out_dtype, out_granularity)
        if result is not None:
            return result
    call = checked_call(
        x, w, bias, activation=activation, residual=residual, out=out, out_dtype=out_dtype,
        out_granularity=out_granularity,
    )  # fmt: skip
    product, finish, _ = call
    # Autograd cannot follow a kernel that writes in place.
    is_recorded = needs_gradient(w, out, *[tensor for _, tensor in call.inputs()])
    if finish.is_idle and out is not None and not (is_recorded or product.gemm_may_quantize):
        return run_call(product.keywords() | {"out": out})
    if finish.is_idle or is_recorded:
        result = run_product(product, finish.product_dtype)
        if isinstance(w, QuantizedTensor) and needs_gradient(w):
            result = RefuseTraining.apply(result, w, w._store.name)
        result = finish.apply(result)
    else:
        result = run_steps([product], finish)
    return result if out is None else out.copy_(result)


def _as_it_came(
    x: Any, w: Any, bias: Any, activation: Any, residual: Any, out: Any, dtype: Any, granularity: Any
) -> Result:
    """The whole call in the binding, or None for arguments that are wrong or must be prepared."""
    scale = narrow = None
    if type(x) is tuple and len(x) == 2 and x[1] is not None:
        x, scale = x
    names_are_plain = type(activation) in _NAMES and type(granularity) in _NAMES
    if not (names_are_plain and isinstance(x, torch.Tensor) and (weight := launchable(w))):
        return None
    if granularity is not None:
        narrow, dtype = dtype or torch.float8_e4m3fn, None
    if dtype is None:
        dtype = out.dtype if isinstance(out, torch.Tensor) else own_type(x, scale, w)
    kind, quantizing = KINDS.get(activation), QUANTIZING.get(granularity)
    return _C._linear(x, (weight,), (bias,), scale, kind, residual, out, dtype, narrow, quantizing)


CALL_MAKERS[linear], EXPLAINERS[linear] = gemm_call, explain_linear
