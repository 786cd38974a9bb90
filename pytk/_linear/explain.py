"""pytk.linear for `explain` and `tune`."""

from dataclasses import replace
from typing import Any

import torch

import pytk._C as _C
from pytk._linear.call import LinearCall, checked_call
from pytk._linear.steps import binding_inputs
from pytk._ops.call import Call
from pytk._ops.explain import Explanation, card_of, explain_call, explain_config


def _unfilled(like: torch.Tensor, device: torch.device | str) -> torch.Tensor:
    return torch.empty_strided(like.shape, like.stride(), dtype=like.dtype, device=device)


def _with_output(call: LinearCall, keywords: Call) -> Call:
    is_written = call.out is not None and call.finish.is_idle
    return keywords | ({"out": call.out} if is_written else {"out_dtype": call.finish.product_dtype})


def gemm_call(*args: Any, **kwargs: Any) -> Call:
    call = checked_call(*args, **kwargs)
    return _with_output(call, call.product.keywords())


def _in_steps(call: LinearCall) -> Explanation:
    """What the format makes of x is found on the meta device, so nothing is launched."""
    x, x_scale, _, _, n, parts = product = call.product
    meta = _unfilled(x, "meta")
    order = None if parts.order is None else _unfilled(parts.order, "meta")
    keywords = product._replace(x=meta, parts=parts._replace(order=order)).keywords()
    made, reasons = keywords["x"], {}
    keywords["x"] = x if made is meta else _unfilled(made, x.device)
    if x_scale is None and "x_scale" in keywords:
        keywords["x_scale"] = _unfilled(keywords["x_scale"], x.device)
    if made is not meta:
        verb = "quantised" if made.element_size() == 1 else "rounded"
        steps = {
            "gathered by g_idx": order is not None,
            f"padded to K = {made.shape[-1]}": made.shape != x.shape,
            f"{verb} to {made.dtype}": made.dtype != x.dtype,
        }
        reasons["x"] = "it is " + " and ".join(step for step, is_taken in steps.items() if is_taken)
    gemm, finish = explain_call(_with_output(call, keywords)), call.finish
    if gemm.kernel is None:
        return gemm
    if not finish.is_idle:
        given = {"activation": finish.activation, "residual": finish.residual, "quantising": finish.narrow}
        after = " and ".join(name for name, value in given.items() if value is not None)
        workspace = gemm.workspace + x.shape[:-1].numel() * n * finish.product_dtype.itemsize
        gemm = replace(gemm, path=f"{gemm.path}, then the {after} in separate calls", workspace=workspace)
    return replace(gemm, copies=reasons | gemm.copies)


def explain_linear(*args: Any, **kwargs: Any) -> Explanation:
    call = checked_call(*args, **kwargs)
    x = call.product.x
    if x.is_meta or _C._is_on_hopper(x, "x"):
        found = _C._explain_linear(*binding_inputs([call.product]), *call.finish.options(call.out))
        if found is not None:
            kernels, gemm, workspace = found
            facts: dict[str, Any] = explain_config(gemm) | {
                "workspace": workspace,
                "launches": tuple(kernels),
            }
            return Explanation(f"Hopper kernels on {card_of(x)}", **facts)
    return _in_steps(call)
