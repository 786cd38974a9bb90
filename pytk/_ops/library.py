"""The GEMM as torch.library ops, for tracing, autograd and subclasses. Plain eager calls skip them."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

import pytk._C as _C
from pytk._ops.call import Call, name_of, tensors_of, traced_out_shape
from pytk._ops.coded import CodedTensor, as_codes
from pytk._ops.no_gradient import refuse_backward, refuse_tangents
from pytk._ops.run import launch_gemm, run_gemm

# The op's inputs: each one's keyword and schema type. A schema has no union types, so a scale has two.
_INPUTS = [
    (keyword, form)
    for keyword, kind in _C._op_types.items()
    for form in (("Tensor?", "float?") if kind == "Scale" else (kind,))
]
_OP_KEYWORDS = (*_C._op_types, "out")
_DEFAULTS = {"Tensor": "", "bool": "=False"}
_SCHEMA = ", ".join(
    f"{form} {keyword}{'_number' * (form == 'float?')}{_DEFAULTS.get(form, '=None')}"
    for keyword, form in _INPUTS
)
_SCALES = [keyword for keyword, form in _INPUTS if form == "float?"]


def _to_op_inputs(call: Call) -> list[Any]:
    inputs = []
    for keyword, form in _INPUTS:
        value = call.get(keyword, False if form == "bool" else None)
        is_other_form = keyword in _SCALES and isinstance(value, torch.Tensor) == (form == "float?")
        inputs.append(None if is_other_form else value)
    return inputs


def _from_op_inputs(inputs: Sequence[Any]) -> Call:
    return {keyword: value for (keyword, _), value in zip(_INPUTS, inputs, strict=False) if value is not None}


def _check_one_device(call: Call) -> None:
    """One meta tensor sends a call to the fake op, which would leave a real `out` unwritten."""
    x = call["x"]
    for keyword, argument in call.items():
        if isinstance(argument, torch.Tensor) and argument.is_meta != x.is_meta:
            raise ValueError(
                f"{name_of(call, keyword)} is on {argument.device}; "
                f"it must be on {name_of(call, 'x')}'s device, {x.device}"
            )


def _fake_product(call: Call) -> torch.Tensor:
    """Sizes may be symbolic here, so the full checks wait until the op runs."""
    _check_one_device(call)
    adjusted = any(call.get(keyword) is not None for keyword in (*_SCALES, "bias"))
    dtype = call.get("out_dtype") or _C._default_out_dtype(call["x"].dtype, adjusted)
    return call["x"].new_empty(traced_out_shape(call), dtype=dtype)


def define_ops(name: str, schema: str, as_call: Callable[[Sequence[Any]], Call]) -> None:
    """Defines `pytk::<name>`, which returns the product, and `pytk::<name>_out`, which writes it."""

    @torch.library.custom_op(f"pytk::{name}", mutates_args=(), schema=f"({schema}) -> Tensor")
    def returning(*inputs: Any) -> torch.Tensor:
        return launch_gemm(as_call(inputs))

    @torch.library.custom_op(
        f"pytk::{name}_out", mutates_args=("out",), schema=f"(Tensor(a!) out, {schema}) -> ()"
    )
    def writing(out: torch.Tensor, *inputs: Any) -> None:
        launch_gemm(as_call(inputs) | {"out": out})

    returning.register_fake(lambda *inputs: _fake_product(as_call(inputs)))
    writing.register_fake(lambda out, *inputs: _check_one_device(as_call(inputs) | {"out": out}))
    refuse_backward(returning, "pytk's GEMM")


define_ops("matmul", _SCHEMA, _from_op_inputs)


def with_codes(call: Call) -> Call:
    """A quantised weight among the operands gives way to its codes."""
    codes = {
        operand: as_codes(name_of(call, operand), call[operand], call.get(f"{operand}_scale"))
        for operand in ("x", "w")
        if isinstance(call[operand], CodedTensor)
    }
    return {**call, **codes}


def dispatch_gemm(**keywords: Any) -> torch.Tensor:
    """`_C._gemm`, through the ops."""
    if left_out := [keyword for keyword in keywords if keyword not in _OP_KEYWORDS]:
        raise RuntimeError(f"a GEMM with {left_out[0]} cannot be traced or differentiated")
    call = with_codes(keywords)
    out = call.get("out")
    if out is None:
        return torch.ops.pytk.matmul(*_to_op_inputs(call))
    if not (torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors_of(call))):
        torch.ops.pytk.matmul_out(out, *_to_op_inputs(call))
        return out
    # Autograd cannot follow an op that writes in place, but it can follow copy_.
    if out.shape != traced_out_shape(call):
        raise ValueError(f"out must have shape {list(traced_out_shape(call))}; got {list(out.shape)}")
    if call.get("out_dtype") not in (None, out.dtype):
        raise TypeError(f"out is {out.dtype} but out_dtype is {call['out_dtype']}; they must agree")
    return out.copy_(torch.ops.pytk.matmul(*_to_op_inputs({**call, "out_dtype": out.dtype})))


def general_path(keywords: Call, needs_dispatcher: bool) -> torch.Tensor:
    """Where the binding sends every eager call that is not one plain launch."""
    call = with_codes(keywords)
    if not needs_dispatcher:
        return run_gemm(call)
    tensors, out = tensors_of(call), call.get("out")
    refuse_tangents(tensors, "pytk's GEMM")
    # The dispatcher would report a wrong type in its own words, and copy_ would hide an overlap.
    if _C._are_plain_tensors(tensors):
        _C._CheckedGemm(call)
    if torch.is_grad_enabled() and out is not None and out.is_leaf and out.requires_grad:
        raise ValueError("out is a leaf that requires a gradient, so it cannot be overwritten; detach it")
    return dispatch_gemm(**call)
