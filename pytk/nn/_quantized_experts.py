"""A module of experts whose weights are quantised, or sharded. docs/formats.md describes its state dict."""

import functools
import inspect
from dataclasses import replace
from types import MethodType
from typing import Any

import torch

from pytk._tensor import QuantizedTensor
from pytk._tensor.store import Store
from pytk.nn import _experts, _state
from pytk.nn._accelerate import offloaded_weights
from pytk.nn._holder import WeightHolder
from pytk.nn._layer import store_of
from pytk.nn._linear import class_before_conversion
from pytk.nn._slot import Parameters, as_parameter


class QuantizedExperts(WeightHolder):
    _activation: _experts.Activation
    # pytk.nn.parallel sets it to this rank's range of the experts.
    _share: Any = None

    def forward(self, *arguments: Any, **named: Any) -> torch.Tensor:
        # Models differ in what they call the tokens, the ids and the weights.
        if named:
            arguments = tuple(self._signature.bind(self, *arguments, **named).arguments.values())[1:]
        if self._share is not None:
            return self._share.run(functools.partial(_experts.multiply, self, self._activation), *arguments)
        if _experts.takes(self, arguments[0]):
            return _experts.multiply(self, self._activation, *arguments)
        # Floats stand in for the weights, as under an adapter.
        return super().forward(*arguments)

    def _quantized(self) -> dict[str, Any]:
        return {name: p for name, p in self._parameters.items() if isinstance(p, QuantizedTensor)}

    def __getattr__(self, name: str) -> Any:
        """torch's distributed checkpoints want each key of the state dict to be an attribute."""
        if name.endswith(("_scale", f"_{_state.HEADER}")) and name in (entries := self._entries()):
            return entries[name]
        return super().__getattr__(name)

    def _entries(self) -> dict[str, torch.Tensor]:
        entries: dict[str, torch.Tensor] = {}
        for name, weight in self._quantized().items():
            own = _state.entries(weight._store)
            own = own if self._share is None else self._share.spread(own)
            entries |= {_state.stack_key(name, key): entry for key, entry in own.items()}
        return entries

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        if not keep_vars:
            destination.update({prefix + key: entry for key, entry in self._entries().items()})

    def _load_from_state_dict(self, state: Any, prefix: str, metadata: Any, *rest: Any) -> None:
        try:
            stores = {
                name: self._store_in(state, prefix + name, w._store) for name, w in self._quantized().items()
            }
        except (TypeError, ValueError) as error:
            return rest[-1].append(str(error))
        for name, store in stores.items():
            if store is None:
                continue
            weight: Any = self._parameters[name]
            state[prefix + name] = new = QuantizedTensor._over(store, weight.dtype)
            if not (store.has_layout_of(weight._store) or weight.is_meta):
                weight._become(new.to(weight.device).clone())
        for name in self._parameters.keys() - stores.keys():
            if self._share is not None and prefix + name in state:
                state[prefix + name] = self._share.as_own(state[prefix + name], self._parameters[name])
        super()._load_from_state_dict(state, prefix, metadata, *rest)

    def _store_in(self, state: Any, key: str, own: Store) -> Store | None:
        """It takes the weight's other entries out of `state`."""
        given = {
            name: state.pop(_state.stack_key(key, name), None)
            for name in (*_state.KEYS.values(), _state.HEADER)
        }
        if (weight := given["weight"]) is None:
            return None
        holds_codes = weight.element_size() == 1 and not isinstance(weight, QuantizedTensor)
        if self._share is not None:
            given = self._share.own_entries(given if holds_codes else {"weight": weight})
        if not holds_codes:
            return replace(store_of(key, given["weight"], own, own.shape), name=own.name)
        store = _state.read(f"{key}'s ", given.get, own.shape[:1])
        if (store.format, store.shape, store.transposed) != (own.format, own.shape, own.transposed):
            raise ValueError(
                f"{key} was saved as {store.format.key} {list(store.dense_shape)}; "
                f"the model has {own.format.key} {list(own.dense_shape)}"
            )
        return replace(store, name=own.name)


@functools.cache
def _quantized_class(original: Any) -> Any:
    def reduce(module: Any, protocol: int) -> Any:
        return _new_experts, (original,), module.__getstate__()

    members = {"__module__": "pytk.nn", "_converted_from": original, "__reduce_ex__": reduce}
    members["_signature"] = inspect.signature(original.forward)
    return type(f"Quantized{original.__name__}", (QuantizedExperts, original), members)


def _new_experts(original: Any) -> Any:
    return object.__new__(_quantized_class(original))


# Pickled models name this function, so the name must outlive any move of this module.
_new_experts.__module__ = "pytk.nn"


def put_weight(module: Any, leaf: str, store: Store, dtype: torch.dtype, name: str) -> None:
    """`name` is the module's in its model, for errors. Once its weights are in, call `convert_experts`."""
    weight = QuantizedTensor._over(replace(store, name=f"{name}.{leaf}".lstrip(".")), dtype)
    dict.__setitem__(module._parameters, leaf, as_parameter(weight))


def convert_experts(module: Any) -> None:
    """Makes the module call pytk.moe where it stands, so its hooks and every reference to it stay good."""
    if not isinstance(module, QuantizedExperts):
        module._activation = _experts.activation_of(module)
        module.__class__ = _quantized_class(class_before_conversion(module))
    vars(module)["_parameters"] = Parameters(module._parameters)
    if "_old_forward" in vars(module):  # what accelerate's device hook calls
        module._old_forward = MethodType(QuantizedExperts.forward, module)
        offloaded_weights(module)
