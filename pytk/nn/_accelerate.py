"""accelerate's offloading, which fetches each parameter from a state dict by its name alone."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch

from pytk._tensor import QuantizedTensor
from pytk.nn import _state


class OffloadedWeights(Mapping[str, torch.Tensor]):
    """A module's offloaded tensors, with each weight's codes and scales joined again."""

    def __init__(self, stored: Mapping[str, torch.Tensor], module: torch.nn.Module) -> None:
        self.stored = stored
        # Each weight's type, and its number of experts if it has any.
        self.weights = {
            name: (p.dtype, p.shape[:-2]) for name, p in module._parameters.items() if p is not None
        }
        # For the weights that are offloaded as another library's tensors.
        self.readers: dict[str, Callable[[], Any]] = {}

    def __getitem__(self, name: str) -> torch.Tensor:
        dtype, experts = self.weights.get(name, (torch.float32, ()))
        if name in self.readers:
            return QuantizedTensor._over(self.readers[name](), dtype)

        def entry(key: str) -> torch.Tensor | None:
            return self.stored.get(_state.stack_key(name, key) if experts else key)

        if (experts or name == "weight") and entry(_state.HEADER) is not None:
            return QuantizedTensor._over(_state.read("", entry, tuple(experts)), dtype)
        return self.stored[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self.stored)

    def __len__(self) -> int:
        return len(self.stored)


def offloaded_weights(layer: torch.nn.Module) -> OffloadedWeights | None:
    """Makes the layer's hook, if it has one that offloads, hand over whole weights. Returns their source."""
    outer = vars(layer).get("_hf_hook")
    for hook in getattr(outer, "hooks", [outer]):
        if getattr(hook, "offload", False) and hook.weights_map is not None:
            if not isinstance(hook.weights_map, OffloadedWeights):
                hook.weights_map = OffloadedWeights(hook.weights_map, layer)
            return hook.weights_map
    return None
