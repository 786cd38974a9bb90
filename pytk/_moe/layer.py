"""pytk.moe."""

from typing import Any

import torch
from torch.compiler import is_dynamo_compiling

import pytk._C as _C
from pytk._moe.activations import KINDS
from pytk._moe.backward import moe_backward
from pytk._moe.call import MoeCall, check_out_memory, checked_call
from pytk._moe.run import explain_moe, run_moe
from pytk._ops.checks import needs_dispatcher
from pytk._ops.explain import EXPLAINERS
from pytk._tensor import QuantizedTensor
from pytk._tensor.frozen import RefuseTraining
from pytk._tensor.tensor import launchable

_EXPERTS = "Tensor {0}, Tensor? {0}_scale, Tensor? {0}_global_scale, Tensor? {0}_bias, str? {0}_scheme, "
_EXPERTS += "SymInt {0}_n, SymInt {0}_k"
_SCHEMA = (
    "(ScalarType out_dtype, Tensor x, Tensor expert_ids, Tensor expert_weights, Tensor? expert_map, "
    f"{_EXPERTS.format('gate_up')}, {_EXPERTS.format('down')}, str activation, bool interleaved) -> Tensor"
)


@torch.library.custom_op("pytk::moe", mutates_args=(), schema=_SCHEMA)
def _moe_op(*inputs: Any) -> torch.Tensor:
    call = MoeCall.of_flat(inputs[1:])
    return run_moe(call, call.x.new_empty(call.x.shape, dtype=inputs[0]))


def _remember(ctx: Any, inputs: tuple[Any, ...], output: torch.Tensor) -> None:
    ctx.others = [None if isinstance(value, torch.Tensor) else value for value in inputs[1:]]
    ctx.save_for_backward(*(value if isinstance(value, torch.Tensor) else None for value in inputs[1:]))


@torch.autograd.function.once_differentiable
def _backward(ctx: Any, gradient: torch.Tensor) -> tuple[Any, ...]:
    flat = [
        other if saved is None else saved for saved, other in zip(ctx.saved_tensors, ctx.others, strict=True)
    ]
    return None, *moe_backward(MoeCall.of_flat(flat), gradient, ctx.needs_input_grad[1:])


_moe_op.register_fake(lambda dtype, x, *others: x.new_empty(x.shape, dtype=dtype))
_moe_op.register_autograd(_backward, setup_context=_remember)


def moe(
    x: torch.Tensor,
    gate_up: torch.Tensor,
    down: torch.Tensor,
    expert_ids: torch.Tensor,
    expert_weights: torch.Tensor,
    out: torch.Tensor | None = None,
    *,
    activation: str = "swiglu",
    gate_up_bias: torch.Tensor | None = None,
    down_bias: torch.Tensor | None = None,
    expert_map: torch.Tensor | None = None,
    interleaved: bool = False,
) -> torch.Tensor:
    """Computes `out[t] = sum(expert_weights[t, j] * down[e](activation(gate_up[e](x[t]))))` over the slots j,
    with `e = expert_ids[t, j]`.

    Args:
        x: `[T, H]`, or `[..., H]`. bf16 or fp16, or fp32 with quantised weights.
        gate_up: `[E, 2I, H]`, the gate's rows first, or `[E, I, H]` for an activation with no gate. A
            `QuantizedTensor`, or plain in x's type.
        down: `[E, H, I]`, likewise.
        expert_ids: `[T, top_k]`, int32 or int64. An id outside the range adds nothing.
        expert_weights: `[T, top_k]`.
        out: like `x`, or fp32. It is allocated if absent, and returned.
        activation: "swiglu", "geglu" or "swiglu_clamped" (gpt-oss's), or with no gate "relu", "relu2",
            "gelu", "gelu_tanh" or "silu".
        gate_up_bias, down_bias: `[E, 2I]` and `[E, H]`.
        expert_map: int32. It takes each id to an expert of these weights, or to -1.
        interleaved: the gate's rows and the up projection's take turns, as in gpt-oss.
    """
    if not is_dynamo_compiling() and type(activation) is str:
        result = _C._moe(
            x, launchable(gate_up), launchable(down), expert_ids, expert_weights, out, KINDS.get(activation),
            gate_up_bias, down_bias, expert_map, interleaved,
        )  # fmt: skip
        if result is not None:
            return result
    call = checked_call(
        x, gate_up, down, expert_ids, expert_weights, out, activation=activation, gate_up_bias=gate_up_bias,
        down_bias=down_bias, expert_map=expert_map, interleaved=interleaved,
    )  # fmt: skip
    flat = call.flat()
    tensors = [value for value in (*flat, out) if isinstance(value, torch.Tensor)]
    is_traced = needs_dispatcher("pytk.moe", *tensors)
    if out is not None and not torch.compiler.is_compiling() and _C._are_plain_tensors(tensors):
        check_out_memory(call, out)
    dtype = x.dtype if out is None else out.dtype
    if is_traced:
        result = torch.ops.pytk.moe(dtype, *flat)
    elif out is not None and out.dim() == 2:
        return run_moe(call, out)
    else:
        result = run_moe(call, call.x.new_empty(call.x.shape, dtype=dtype))
    if torch.is_grad_enabled():
        for weight in gate_up, down:
            if isinstance(weight, QuantizedTensor) and weight.requires_grad:
                result = RefuseTraining.apply(result, weight, weight._store.name)
    result = result if x.dim() == 2 else result.view(x.shape)
    return result if out is None else out.copy_(result)


EXPLAINERS[moe] = lambda *args, **kwargs: explain_moe(checked_call(*args, **kwargs))
