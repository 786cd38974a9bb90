"""A call of pytk.moe as plain tensors, and its checks."""

from typing import Any, NamedTuple

import torch

import pytk._C as _C
from pytk._formats import Parts
from pytk._moe.activations import check_activation, is_gated
from pytk._ops.checks import WIDE_TYPES, check_beside, check_device, check_tensor
from pytk._tensor import QuantizedTensor
from pytk._tensor.store import values_of_parts

HALF_TYPES = (torch.bfloat16, torch.float16)
MOST_PAIRS = _C._max_pairs


class Experts(NamedTuple):
    """One of the layer's two weights. Plain values have no scheme, and are `data` alone."""

    data: torch.Tensor
    scale: torch.Tensor | None
    global_scale: torch.Tensor | None
    bias: torch.Tensor | None
    scheme: str | None  # a format's key
    n: int
    k: int

    @property
    def parts(self) -> Parts:
        assert self.scale is not None
        return Parts(self.data, self.scale, self.global_scale)


class MoeCall(NamedTuple):
    x: torch.Tensor
    ids: torch.Tensor
    weights: torch.Tensor
    map: torch.Tensor | None
    first: Experts
    second: Experts
    activation: str
    interleaved: bool

    def flat(self) -> tuple[Any, ...]:
        """As the torch op's arguments."""
        return (*self[:4], *self.first, *self.second, *self[6:])

    @staticmethod
    def of_flat(flat: Any) -> "MoeCall":
        size = len(Experts._fields)
        first, second = Experts(*flat[4 : 4 + size]), Experts(*flat[4 + size : 4 + 2 * size])
        return MoeCall(flat[0], flat[1], flat[2], flat[3], first, second, flat[-2], flat[-1])

    def local_ids(self) -> torch.Tensor:
        """int64, with the number of experts for a pair that has none here."""
        ids, count = self.ids.long(), self.first.data.shape[0]
        if self.map is not None:
            table = torch.nn.functional.pad(self.map.long(), (0, 1), value=-1)
            ids = table[torch.where((ids >= 0) & (ids < len(self.map)), ids, -1)]
        return torch.where((ids >= 0) & (ids < count), ids, count)


def check_plain_weight(name: str, weight: Any, x: torch.Tensor) -> None:
    check_tensor(name, weight, HALF_TYPES)
    if weight.dtype != x.dtype:
        raise TypeError(f"x is {x.dtype} and {name} is {weight.dtype}; plain weights must have x's type")


def _experts(name: str, weight: Any, bias: Any, x: torch.Tensor) -> Experts:
    is_quantized = isinstance(weight, QuantizedTensor)
    if not is_quantized:
        check_plain_weight(name, weight, x)
    if weight.dim() != 3:
        raise ValueError(f"{name} must have three dimensions, experts first; got shape {list(weight.shape)}")
    check_device(name, weight, "x", x)
    _, n, k = weight.shape
    if is_quantized:
        data, scale, global_scale = weight._matrix_parts(name)[:3]
        return Experts(data, scale, global_scale, bias, weight._format_key, n, k)
    return Experts(weight, None, None, bias, None, n, k)


def _check_sizes(call: MoeCall) -> None:
    first, second, hidden = call.first, call.second, call.x.shape[-1]
    count, halves = first.data.shape[0], 1 + is_gated(call.activation)
    if first.k != hidden:
        raise ValueError(
            f"x has H = {hidden}, so gate_up must be [E, N, {hidden}]; got {[count, first.n, first.k]}"
        )
    if (second.data.shape[0], second.n, halves * second.k) != (count, hidden, first.n):
        raise ValueError(
            f"gate_up is {[count, first.n, first.k]} and down is {[len(second.data), second.n, second.k]}; "
            f"with activation {call.activation!r} they must be [E, {'2' * (halves - 1)}I, H] and [E, H, I]"
        )
    if second.k == 0 and hidden:
        raise ValueError("gate_up has no rows; an expert needs at least one")
    if count > _C._max_experts:
        raise ValueError(f"gate_up has {count} experts; at most {_C._max_experts} are supported")


def _check_choices(x: torch.Tensor, ids: Any, weights: Any, expert_map: Any) -> None:
    check_tensor("expert_ids", ids, (torch.int32, torch.int64))
    check_tensor("expert_weights", weights, WIDE_TYPES)
    check_device("expert_ids", ids, "x", x)
    check_device("expert_weights", weights, "x", x)
    if ids.dim() != x.dim() or ids.shape[:-1] != x.shape[:-1]:
        raise ValueError(
            f"x has shape {list(x.shape)}, so expert_ids must be {list(x.shape[:-1])} by top_k; "
            f"got shape {list(ids.shape)}"
        )
    if weights.shape != ids.shape:
        raise ValueError(
            f"expert_weights must have the shape of expert_ids, {list(ids.shape)}; got {list(weights.shape)}"
        )
    if not torch.compiler.is_compiling() and ids.numel() > MOST_PAIRS:
        raise ValueError(f"expert_ids has {ids.numel()} elements; at most {MOST_PAIRS} are supported")
    if expert_map is not None:
        check_tensor("expert_map", expert_map, (torch.int32,))
        check_device("expert_map", expert_map, "x", x)
        if expert_map.dim() != 1:
            raise ValueError(f"expert_map must have one dimension; got shape {list(expert_map.shape)}")


def checked_call(
    x: Any, gate_up: Any, down: Any, expert_ids: Any, expert_weights: Any, out: Any = None, *,
    activation: Any = "swiglu", gate_up_bias: Any = None, down_bias: Any = None, expert_map: Any = None,
    interleaved: Any = False,
) -> MoeCall:  # fmt: skip
    """It takes pytk.moe's arguments. Leading dimensions become one of tokens."""
    check_tensor("x", x, WIDE_TYPES)
    if x.dim() == 0:
        raise ValueError("x must be [T, H]; got a tensor with no dimensions")
    check_activation(activation)
    if not isinstance(interleaved, bool):
        raise TypeError(f"interleaved must be True or False; got {interleaved!r}")
    if interleaved and not is_gated(activation):
        raise ValueError(f"interleaved is for gate and up rows, and activation {activation!r} has no gate")
    _check_choices(x, expert_ids, expert_weights, expert_map)
    first, second = _experts("gate_up", gate_up, gate_up_bias, x), _experts("down", down, down_bias, x)
    shape = x.shape
    if x.dim() != 2:
        tokens = x.shape[:-1].numel()
        x, expert_ids, expert_weights = (
            t.reshape(tokens, t.shape[-1]) for t in (x, expert_ids, expert_weights)
        )
    call = MoeCall(x, expert_ids, expert_weights, expert_map, first, second, activation, interleaved)
    _check_sizes(call)
    for name, experts in (("gate_up_bias", first), ("down_bias", second)):
        check_beside(name, experts.bias, WIDE_TYPES, (experts.data.shape[0], experts.n), x)
    check_beside("out", out, WIDE_TYPES if x.dtype == torch.float32 else (x.dtype, torch.float32), shape, x)
    return call


def check_out_memory(call: MoeCall, out: torch.Tensor) -> None:
    named = [
        ("x", call.x),
        ("expert_ids", call.ids),
        ("expert_weights", call.weights),
        ("expert_map", call.map),
    ]
    for name, experts in (("gate_up", call.first), ("down", call.second)):
        named += [(name, part) for part in experts[:3]] + [(f"{name}_bias", experts.bias)]
    _C._check_out(out, [(name, tensor) for name, tensor in named if tensor is not None])


def values_of(experts: Experts, dtype: torch.dtype) -> torch.Tensor:
    if experts.scheme is None:
        return experts.data.to(dtype)
    shape = experts.data.shape[0], experts.n, experts.k
    return values_of_parts(experts.parts, experts.scheme, shape, dtype)
