"""pytk.linear."""

from dataclasses import replace
from typing import Any

import torch

from pytk._linear.call import LinearCall, checked_call
from pytk._moe.activations import activate
from pytk._ops.call import CALL_MAKERS, Call, Scale
from pytk._ops.explain import EXPLAINERS, Explanation, explain_call
from pytk._ops.gemm import run_call
from pytk._tensor import QuantizedTensor
from pytk._tensor.frozen import RefuseTraining


def linear(
    x: torch.Tensor | tuple[torch.Tensor, Scale],
    w: torch.Tensor,
    bias: torch.Tensor | None = None,
    *,
    activation: str | None = None,
    residual: torch.Tensor | None = None,
    out: torch.Tensor | None = None,
    out_dtype: torch.dtype | None = None,
) -> torch.Tensor:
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
    """
    call = checked_call(x, w, bias, activation=activation, residual=residual, out=out, out_dtype=out_dtype)
    if out is not None and call.is_one_gemm and not _is_recorded(call, w, out):
        return run_call(call.product.keywords() | {"out": out})
    result = call.product.run(call.product_dtype)
    if activation is not None:
        result = activate(result, activation, False)
    if residual is not None:
        result = result + residual
    if isinstance(w, QuantizedTensor) and torch.is_grad_enabled() and w.requires_grad:
        result = RefuseTraining.apply(result, w, w._store.name)
    return result.to(call.dtype) if out is None else out.copy_(result)


def _is_recorded(call: LinearCall, *others: torch.Tensor) -> bool:
    """Autograd cannot follow a kernel that writes in place."""
    return torch.is_grad_enabled() and any(t.requires_grad for t in (*others, *(t for _, t in call.inputs())))


def _unfilled(like: torch.Tensor, device: torch.device | str) -> torch.Tensor:
    return torch.empty_strided(like.shape, like.stride(), dtype=like.dtype, device=device)


def _with_output(call: LinearCall, keywords: Call) -> Call:
    is_written = call.out is not None and call.is_one_gemm
    return keywords | ({"out": call.out} if is_written else {"out_dtype": call.product_dtype})


def _gemm_call(*args: Any, **kwargs: Any) -> Call:
    call = checked_call(*args, **kwargs)
    return _with_output(call, call.product.keywords())


def _explain(*args: Any, **kwargs: Any) -> Explanation:
    """What the format makes of x is found on the meta device, so nothing is launched."""
    call = checked_call(*args, **kwargs)
    x, x_scale, _, _, n, parts = product = call.product
    meta = _unfilled(x, "meta")
    order = None if parts.order is None else _unfilled(parts.order, "meta")
    keywords = product._replace(x=meta, parts=parts._replace(order=order)).keywords()
    made, reasons = keywords["x"], {}
    keywords["x"] = x if made is meta else _unfilled(made, x.device)
    if x_scale is None and "x_scale" in keywords:
        keywords["x_scale"] = _unfilled(keywords["x_scale"], x.device)
    if made is not meta:
        steps = {
            "gathered by g_idx": order is not None,
            f"padded to K = {made.shape[-1]}": made.shape != x.shape,
            f"{'quantised' if made.element_size() == 1 else 'rounded'} to {made.dtype}": made.dtype
            != x.dtype,
        }
        reasons["x"] = "it is " + " and ".join(step for step, is_taken in steps.items() if is_taken)
    gemm = explain_call(_with_output(call, keywords))
    if gemm.kernel is None:
        return gemm
    if not call.is_one_gemm:
        after = " and ".join(name for name in ("activation", "residual") if getattr(call, name) is not None)
        workspace = gemm.workspace + x.shape[:-1].numel() * n * call.product_dtype.itemsize
        gemm = replace(gemm, path=f"{gemm.path}, then the {after} in torch", workspace=workspace)
    return replace(gemm, copies=reasons | gemm.copies)


CALL_MAKERS[linear], EXPLAINERS[linear] = _gemm_call, _explain
