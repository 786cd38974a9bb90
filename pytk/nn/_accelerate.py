"""accelerate's offloading, which fetches each parameter from a state dict by its name alone."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch

from pytk._tensor import QuantizedTensor
from pytk.nn import _state


class OffloadedWeights(Mapping[str, torch.Tensor]):
    """A layer's offloaded tensors, with its weight's codes and scales joined again."""

    def __init__(self, stored: Mapping[str, torch.Tensor], dtype: torch.dtype) -> None:
        self.stored, self.dtype = stored, dtype
        # Set where the weight is offloaded as another library's tensors.
        self.read_weight: Callable[[], Any] | None = None

    def __getitem__(self, name: str) -> torch.Tensor:
        if name == "weight" and self.read_weight is not None:
            return QuantizedTensor._over(self.read_weight(), self.dtype)
        if name == "weight" and self.stored.get(_state.HEADER) is not None:
            return QuantizedTensor._over(_state.read("", self.stored.get), self.dtype)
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
                hook.weights_map = OffloadedWeights(hook.weights_map, layer.weight.dtype)  # type: ignore[arg-type]
            return hook.weights_map
    return None
