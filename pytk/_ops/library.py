"""The GEMM as torch.library ops, for tracing, autograd and subclasses. Plain eager calls skip them."""

from typing import Any

import torch

import pytk._C as _C
from pytk._ops.call import GemmCall, Scale
from pytk._ops.coded import CodedTensor, as_codes
from pytk._ops.no_gradient import refuse_backward, refuse_tangents
from pytk._ops.run import run_gemm

# A schema has no union types, so each scale is passed as a tensor or as a number.
_INPUTS = (
    "Tensor x, Tensor w, Tensor? bias, Tensor? x_scale, Tensor? w_scale, Tensor? out_scale, "
    "float? x_number, float? w_number, float? out_number, "
    "ScalarType? out_dtype, bool fast_accum, bool batch_invariant, int? max_sms, int function, "
    "Tensor? offsets, Tensor? x_blocks, Tensor? w_blocks, SymInt[]? packed_shape"
)


def _to_op_inputs(call: GemmCall) -> tuple[Any, ...]:
    scales = (call.x_scale, call.w_scale, call.out_scale)
    tensors = [scale if isinstance(scale, torch.Tensor) else None for scale in scales]
    numbers = [None if isinstance(scale, torch.Tensor) else scale for scale in scales]
    options = tuple(call)[7:]
    return (call.x, call.w, call.bias, *tensors, *numbers, *options)


def _from_op_inputs(out: torch.Tensor | None, inputs: tuple[Any, ...]) -> GemmCall:
    x, w, bias = inputs[:3]
    scales: list[Scale] = [n if t is None else t for t, n in zip(inputs[3:6], inputs[6:9], strict=True)]
    return GemmCall(x, w, out, scales[0], scales[1], bias, scales[2], *inputs[9:])


def _run(call: GemmCall) -> torch.Tensor:
    out = _C._launch_gemm(call)
    return run_gemm(call) if out is None else out


@torch.library.custom_op("pytk::gemm", mutates_args=(), schema=f"({_INPUTS}) -> Tensor")
def _gemm(*inputs: Any) -> torch.Tensor:
    return _run(_from_op_inputs(None, inputs))


@torch.library.custom_op("pytk::gemm_out", mutates_args=("out",), schema=f"(Tensor(a!) out, {_INPUTS}) -> ()")
def _gemm_out(out: torch.Tensor, *inputs: Any) -> None:
    _run(_from_op_inputs(out, inputs))


def _check_one_device(call: GemmCall) -> None:
    """One meta tensor sends a call to the fake op, which would leave a real `out` unwritten."""
    for name, argument in call._asdict().items():
        if isinstance(argument, torch.Tensor) and argument.is_meta != call.x.is_meta:
            raise ValueError(
                f"{call.name_of(name)} is on {argument.device}; "
                f"it must be on {call.name_of('x')}'s device, {call.x.device}"
            )


# Sizes may be symbolic here, so the full checks wait until the op runs.
@_gemm.register_fake
def _(*inputs: Any) -> torch.Tensor:
    call = _from_op_inputs(None, inputs)
    _check_one_device(call)
    adjusted = any(given is not None for given in (call.x_scale, call.w_scale, call.out_scale, call.bias))
    dtype = _C._default_out_dtype(call.x.dtype, adjusted) if call.out_dtype is None else call.out_dtype
    return call.x.new_empty(call.out_shape(), dtype=dtype)


@_gemm_out.register_fake
def _(out: torch.Tensor, *inputs: Any) -> None:
    _check_one_device(_from_op_inputs(out, inputs))


refuse_backward(_gemm, "pytk's GEMM")


def with_codes(call: GemmCall) -> GemmCall:
    if not (isinstance(call.x, CodedTensor) or isinstance(call.w, CodedTensor)):
        return call
    x, w = (
        as_codes(call.name_of("x"), call.x, call.x_scale),
        as_codes(call.name_of("w"), call.w, call.w_scale),
    )
    rest: tuple[Any, ...] = tuple(call)[2:]
    return GemmCall(x, w, *rest)


def dispatch_gemm(call: GemmCall) -> torch.Tensor:
    call = with_codes(call)
    out = call.out
    if out is None:
        return torch.ops.pytk.gemm(*_to_op_inputs(call))
    if not (torch.is_grad_enabled() and any(tensor.requires_grad for tensor in call.tensors())):
        torch.ops.pytk.gemm_out(out, *_to_op_inputs(call))
        return out
    # Autograd cannot follow an op that writes in place, but it can follow copy_.
    if out.shape != call.out_shape():
        raise ValueError(f"out must have shape {list(call.out_shape())}; got {list(out.shape)}")
    if call.out_dtype is not None and call.out_dtype != out.dtype:
        raise TypeError(f"out is {out.dtype} but out_dtype is {call.out_dtype}; they must agree")
    inputs = _to_op_inputs(call)
    return out.copy_(torch.ops.pytk.gemm(*inputs[:9], out.dtype, *inputs[10:]))


def general_path(arguments: tuple[Any, ...], needs_dispatcher: bool) -> torch.Tensor:
    """Where the binding sends every eager call that is not one plain launch."""
    call = with_codes(GemmCall(*arguments))
    if not needs_dispatcher:
        return run_gemm(call)
    refuse_tangents(call.tensors(), "pytk's GEMM")
    # The dispatcher would report a wrong type in its own words, and copy_ would hide an overlap.
    if _C._are_plain_tensors(call.tensors()):
        _C._CheckedGemm(call)
    if torch.is_grad_enabled() and call.out is not None and call.out.is_leaf and call.out.requires_grad:
        raise ValueError("out is a leaf that requires a gradient, so it cannot be overwritten; detach it")
    return dispatch_gemm(call)
