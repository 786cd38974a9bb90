"""The gradients of pytk.moe. They pass straight through the rounding of activations.

The first product is worked out again, so the forward pass keeps nothing but its inputs.
"""

from collections.abc import Sequence
from typing import Any

import torch

from pytk._moe.activations import activate, gradient_of_product
from pytk._moe.call import Experts, MoeCall, values_of
from pytk._ops.gemm import grouped_gemm


# An op, since it reads the groups' ends on the host.
@torch.library.custom_op("pytk::outer_products", mutates_args=())
def _outer_products(left: torch.Tensor, right: torch.Tensor, ends: torch.Tensor) -> torch.Tensor:
    """`left.T @ right` over each group of rows."""
    stops = ends.tolist()
    with torch.autocast(left.device.type, enabled=False):
        return torch.stack([left[a:b].T @ right[a:b] for a, b in zip([0, *stops], stops, strict=False)])


_outer_products.register_fake(
    lambda left, right, ends: left.new_empty(len(ends), left.shape[1], right.shape[1])
)


def _of_experts(
    experts: Experts, needed: Experts, of_product: torch.Tensor, rows: torch.Tensor, ends: torch.Tensor
) -> Experts:
    """Only plain weights can need one."""
    of_data = _outer_products(of_product.to(rows.dtype), rows, ends) if needed.data else None
    of_bias = None
    if needed.bias:
        of_bias = _outer_products(of_product, torch.ones_like(of_product[:, :1]), ends)[..., 0]
    nothing: Any = None
    return Experts(of_data, None, None, of_bias, None, nothing, nothing)  # type: ignore[arg-type]


def moe_backward(call: MoeCall, gradient: torch.Tensor, needs_gradient: Sequence[bool]) -> tuple[Any, ...]:
    """One gradient, or None, for each of `call.flat()`."""
    needed = MoeCall.of_flat(needs_gradient)
    (tokens, top_k), count, hidden_size = call.ids.shape, call.first.data.shape[0], call.x.shape[1]
    half = torch.float16 if call.x.dtype == torch.float16 else torch.bfloat16
    ids, pair_of_row = call.local_ids().flatten().sort(stable=True)
    ends = torch.searchsorted(ids, torch.arange(count, device=ids.device), right=True, out_int32=True)
    token_of_row, has_expert = pair_of_row // max(top_k, 1), (ids < count)[:, None]
    weights = torch.where(has_expert, call.weights.flatten()[pair_of_row, None].float(), 0)

    def multiply(
        rows: torch.Tensor, matrices: torch.Tensor, bias: torch.Tensor | None = None
    ) -> torch.Tensor:
        return grouped_gemm(rows.to(half), matrices, ends, bias=bias, out_dtype=torch.float32)

    def by_pair(rows: torch.Tensor) -> torch.Tensor:
        return rows[pair_of_row.argsort()].view(tokens, top_k, rows.shape[1])

    x, of_result = call.x.to(half)[token_of_row], gradient[token_of_row]
    first = values_of(call.first, half)
    product = multiply(x, first, call.first.bias)
    hidden = activate(product, call.activation, call.interleaved)
    of_hidden = multiply(of_result, values_of(call.second, half).mT)
    of_product = gradient_of_product(of_hidden * weights, product, call.activation, call.interleaved)

    of_x = of_weights = None
    if needed.x:
        of_x = by_pair(multiply(of_product, first.mT)).sum(1).view(tokens, hidden_size)
    if needed.weights:
        of_weights = (of_hidden * hidden).sum(1, keepdim=True)
        if call.second.bias is not None and count:
            bias = call.second.bias[ids.clamp(max=count - 1)]
            of_weights = of_weights + (of_result.float() * bias).sum(1, keepdim=True)
        of_weights = by_pair(torch.where(has_expert, of_weights, 0))[..., 0]
    of_first = _of_experts(call.first, needed.first, of_product, x, ends)
    of_second = _of_experts(call.second, needed.second, of_result * weights, hidden.to(half), ends)
    return of_x, None, of_weights, None, *of_first, *of_second, None, None
