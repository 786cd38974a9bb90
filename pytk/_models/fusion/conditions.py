"""When a fused forward may skip a module's own. Each call asks, since hooks and adapters come and go."""

from collections.abc import Sequence
from typing import Any

import torch
from torch.nn.modules import module as modules

from pytk._ops.checks import needs_gradient
from pytk._tensor import QuantizedTensor
from pytk.nn._layer import QuantizedLayer


def is_watched(module: Any) -> bool:
    """Whether calling it does more than its class's forward."""
    return bool(module._forward_hooks or module._forward_pre_hooks) or "forward" in module.__dict__


def is_plain_call(x: Any) -> bool:
    """Whether nothing outside the modules changes what they do with this input."""
    return (
        isinstance(x, torch.Tensor)
        and not (modules._global_forward_hooks or modules._global_forward_pre_hooks)
        and not torch.is_autocast_enabled("cuda" if x.is_cuda else "cpu")
    )


def obstacle(layers: Sequence[Any]) -> str | None:
    """Why these layers cannot run as one GEMM that skips their forwards, or None if they can."""
    for layer in layers:
        if type(layer).forward is not QuantizedLayer.forward:
            return "a layer is not quantised, or has an adapter"
        weight = layer._parameters.get("weight")
        if type(weight) is not QuantizedTensor or layer._shard or not layer._adds_bias:
            return "a weight is sharded, or computed"
        if is_watched(layer):
            return "a layer has hooks"
        if weight._store.format is not layers[0]._parameters["weight"]._store.format:
            return "its layers have different schemes"
        if weight._order is not None:
            return "a weight has a g_idx"
    if len(layers) > 1 and len({layer.bias is None for layer in layers}) > 1:
        return "only some of its layers have a bias"
    return None


def can_skip(layers: Sequence[Any], x: torch.Tensor) -> bool:
    if obstacle(layers) is not None:
        return False
    return not torch.is_grad_enabled() or not needs_gradient(
        x, *[tensor for layer in layers for tensor in (layer.weight, layer.bias)]
    )
