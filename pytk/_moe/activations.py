"""The activations of `moe` and `linear` in plain torch, with their derivatives."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
from torch.nn import functional

aten = torch.ops.aten
_LIMIT, _SHARPNESS = 7.0, 1.702  # gpt-oss's


class _Curve(NamedTuple):
    value: Callable[[torch.Tensor], torch.Tensor]
    slope: Callable[[torch.Tensor], torch.Tensor]


def _gelu(approximate: str) -> _Curve:
    return _Curve(
        partial(functional.gelu, approximate=approximate),
        lambda t: aten.gelu_backward(torch.ones_like(t), t, approximate=approximate),
    )


def _silu_slope(t: torch.Tensor) -> torch.Tensor:
    return t.sigmoid() * (1 + t * (-t).sigmoid())


_SILU = _Curve(functional.silu, _silu_slope)
_SAME = _Curve(lambda t: t, torch.ones_like)
_CLAMPED_GATE = _Curve(
    lambda t: functional.silu(_SHARPNESS * t.clamp(max=_LIMIT)) / _SHARPNESS,
    lambda t: _silu_slope(_SHARPNESS * t) * (t <= _LIMIT),
)
_CLAMPED_UP = _Curve(lambda t: t.clamp(-_LIMIT, _LIMIT) + 1, lambda t: (t.abs() <= _LIMIT).to(t.dtype))

# Each one's curve, and that of its up value if it has a gate. The order is ActivationKind's, after `none`.
ACTIVATIONS: dict[str, tuple[_Curve, _Curve | None]] = {
    "relu": (_Curve(torch.relu, lambda t: (t > 0).to(t.dtype)), None),
    "relu2": (_Curve(lambda t: t.relu().square(), lambda t: 2 * t.relu()), None),
    "gelu": (_gelu("none"), None),
    "gelu_tanh": (_gelu("tanh"), None),
    "silu": (_SILU, None),
    "swiglu": (_SILU, _SAME),
    "geglu": (_gelu("tanh"), _SAME),
    "swiglu_clamped": (_CLAMPED_GATE, _CLAMPED_UP),
}
KINDS = {name: kind for kind, name in enumerate([None, *ACTIVATIONS])}


def check_activation(activation: object) -> None:
    if not isinstance(activation, str) or activation not in ACTIVATIONS:
        raise ValueError(f"activation must be one of {', '.join(ACTIVATIONS)}; got {activation!r}")


def is_gated(activation: str) -> bool:
    return ACTIVATIONS[activation][1] is not None


def _halves(product: torch.Tensor, interleaved: bool) -> tuple[torch.Tensor, ...]:
    return (product[..., ::2], product[..., 1::2]) if interleaved else product.chunk(2, -1)


def activate(product: torch.Tensor, activation: str, interleaved: bool) -> torch.Tensor:
    curve, of_up = ACTIVATIONS[activation]
    if of_up is None:
        return curve.value(product)
    gate, up = _halves(product, interleaved)
    return curve.value(gate) * of_up.value(up)


def gradient_of_product(
    gradient: torch.Tensor, product: torch.Tensor, activation: str, interleaved: bool
) -> torch.Tensor:
    curve, of_up = ACTIVATIONS[activation]
    if of_up is None:
        return gradient * curve.slope(product)
    gate, up = _halves(product, interleaved)
    both = gradient * curve.slope(gate) * of_up.value(up), gradient * curve.value(gate) * of_up.slope(up)
    return torch.stack(both, -1 if interleaved else -2).flatten(-2)
