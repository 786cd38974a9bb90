"""transformers' modules of experts: which of them pytk.moe computes, and calling it in their place.

Such a module holds each of its two weights as one 3-D parameter. This file imports none of transformers.
"""

from typing import Any, NamedTuple

import torch

from pytk._moe.activations import ACTIVATIONS, activate, is_gated
from pytk._moe.call import HALF_TYPES
from pytk._moe.layer import moe
from pytk._tensor import QuantizedTensor
from pytk.nn._slot import own_share

_FLAGS = {"has_gate", "has_bias", "is_transposed", "is_concatenated"}


class Activation(NamedTuple):
    name: str
    interleaved: bool


def is_experts(module: object) -> bool:
    return isinstance(module, torch.nn.Module) and vars(module).keys() >= _FLAGS


def weight_names(module: Any) -> tuple[str, str]:
    return "gate_up_proj" if module.has_gate else "up_proj", "down_proj"


def parameter_names(module: Any) -> list[str]:
    weights = weight_names(module)
    return [*weights, *(f"{name}_bias" for name in weights if module.has_bias)]


@torch.no_grad()
def activation_of(module: Any) -> Activation | None:
    """It is found by what the module computes, since models change that through settings and subclasses."""
    sizes = torch.logspace(-2, 5, 43, dtype=torch.float64, device="cpu")
    values = torch.cat([-sizes, sizes])
    gates, ups = (t.flatten()[None] for t in torch.meshgrid(values, values[::4], indexing="ij"))
    # The first row suits a gate whose rows come first, and the second one whose rows alternate.
    probe = torch.cat([torch.cat([gates, ups], 1), torch.stack([gates, ups], 2).flatten(1)])
    try:
        found = module._apply_gate(probe.clone()) if module.has_gate else module.act_fn(probe.clone())
    except Exception:  # whatever it needs beyond the values, pytk.moe does not have
        return None
    for name in ACTIVATIONS:
        for interleaved in (False, True)[: 1 + is_gated(name)]:
            own = activate(probe, name, interleaved)
            if own.shape == found.shape and torch.allclose(found.double(), own, rtol=1e-6, atol=1e-6):
                return Activation(name, interleaved)
    return None


def structure_obstacle(module: Any) -> str | None:
    """Why this module of experts is more than two products around an activation, or None if it is not."""
    kind = getattr(module, "_converted_from", type(module))
    code = getattr(kind.forward, "__code__", None)
    if not getattr(code, "co_filename", "").endswith("transformers/integrations/moe.py"):
        return "has its own forward"
    # Later versions of transformers add a flag for each new step, such as a norm after the experts.
    if steps := [
        name for name, on in vars(module).items() if name.startswith("has_") and name not in _FLAGS and on
    ]:
        return steps[0].replace("_", " ")
    own = {name for name, _ in module.named_parameters()}
    if others := sorted(own ^ set(parameter_names(module))):
        return f"has {'a' if others[0] in own else 'no'} parameter {others[0]}"
    return None


def experts_obstacle(module: Any) -> str | None:
    """Why pytk.moe cannot stand in for this module of experts, or None if it can."""
    if reason := structure_obstacle(module):
        return reason
    return None if activation_of(module) else "has an activation that pytk.moe lacks"


def takes(module: Any, x: torch.Tensor) -> bool:
    """Whether pytk.moe takes these tokens with the weights that the module has now."""
    weights = [own_share(getattr(module, name)) for name in weight_names(module)]
    return all(
        isinstance(w, QuantizedTensor) or (w.dtype == x.dtype and x.dtype in HALF_TYPES) for w in weights
    )


def multiply(
    module: Any, activation: Activation, x: torch.Tensor, ids: torch.Tensor, weights: torch.Tensor
) -> torch.Tensor:
    tensors = [own_share(getattr(module, name)) for name in parameter_names(module)]
    gate_up, down = (w.mT if module.is_transposed else w for w in tensors[:2])
    gate_up_bias, down_bias = tensors[2:] or (None, None)
    return moe(
        x, gate_up, down, ids, weights, activation=activation.name, interleaved=activation.interleaved,
        gate_up_bias=gate_up_bias, down_bias=down_bias,
    )  # fmt: skip
