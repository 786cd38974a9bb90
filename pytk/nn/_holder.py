"""What quantised layers and quantised experts have in common, as modules."""

from collections.abc import Callable, Iterator
from typing import Any

import torch

from pytk._tensor import QuantizedTensor
from pytk._tensor.callers import STATE_DICT_API, called_from
from pytk._tensor.store import lasting
from pytk.nn._accelerate import offloaded_weights
from pytk.nn._slot import Parameters, as_parameter, is_dtensor, local_of


class WeightHolder(torch.nn.Module):
    def _entries(self) -> dict[str, torch.Tensor]:
        """What its quantised weights put into a state dict."""
        raise NotImplementedError

    def _listed_entries(self) -> dict[str, torch.Tensor]:
        return self._entries()

    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__(name, value)
        if name == "_hf_hook":
            offloaded_weights(self)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        vars(self)["_parameters"] = Parameters(self._parameters)

    def _apply(self, fn: Callable[[torch.Tensor], torch.Tensor], recurse: bool = True) -> Any:
        """Behind `.to`, `.half` and the rest. The codes and scales follow every move, but no cast."""
        weights: dict[str, Any] = {
            name: p for name, p in self._parameters.items() if isinstance(local_of(p), QuantizedTensor)
        }
        with lasting():
            converted = {name: local_of(weight)._converted(fn) for name, weight in weights.items()}
            self._parameters.update(dict.fromkeys(weights))
            try:
                super()._apply(fn, recurse)
            finally:
                self._parameters.update(weights)
            for name, weight in weights.items():
                self._take_converted(name, weight, converted[name])
        return self

    def _take_converted(self, name: str, weight: Any, converted: QuantizedTensor) -> None:
        local = local_of(weight)
        if converted._store is local._store and converted.dtype == local.dtype:
            return
        if is_dtensor(weight):
            from pytk.nn._sharded import with_local

            self._parameters[name] = as_parameter(with_local(weight, converted), like=weight)
        elif converted.is_meta != weight.is_meta:
            self._parameters[name] = as_parameter(converted, like=weight)
        else:
            weight._become(converted)

    def named_buffers(
        self, prefix: str = "", recurse: bool = True, remove_duplicate: bool = True
    ) -> Iterator[Any]:
        yield from super().named_buffers(prefix, recurse, remove_duplicate)
        # set_model_state_dict carries only the entries that it finds among parameters and buffers.
        if not recurse and called_from(STATE_DICT_API, "_load_model_state_dict"):
            yield from (item for item in self._listed_entries().items() if item[0] not in self._parameters)
