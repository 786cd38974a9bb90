"""pytk.nn.Linear, and turning other layers into one where they stand."""

import copy
import functools
from abc import ABCMeta
from types import MethodType
from typing import Any

import torch

from pytk._formats import format_named
from pytk._tensor.store import Store
from pytk.nn._accelerate import offloaded_weights
from pytk.nn._layer import QuantizedLayer


class Linear(QuantizedLayer, torch.nn.Linear, metaclass=ABCMeta):
    """`torch.nn.Linear` whose weight is a frozen `pytk.QuantizedTensor`. The output has the input's type.

    `scheme` and `group_size` are as in `quantize_weight`. Gradients flow to the input and the bias.
    """

    # Saved models name the class, so the name must outlive any move of this module.
    __module__ = "pytk.nn"

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
        *,
        scheme: str = "fp8",
        group_size: int | None = None,
    ) -> None:
        format = format_named(scheme, group_size, in_features)
        super().__init__(in_features, out_features, bias, device, dtype)
        convert(self, Store.of_values(format, self.weight, False, "the weight"), self.weight.dtype)

    @classmethod
    def from_linear(
        cls, linear: torch.nn.Linear, scheme: str = "fp8", *, group_size: int | None = None
    ) -> "Linear":
        """A quantised copy of `linear`, which is left as it is."""
        if not isinstance(linear, torch.nn.Linear) or isinstance(linear, Linear):
            raise TypeError(f"linear must be an unquantised torch.nn.Linear; got {linear!r}")
        layer = cls(
            linear.in_features, linear.out_features, False, "meta", scheme=scheme, group_size=group_size
        )
        layer.bias = copy.deepcopy(linear.bias)
        convert(
            layer,
            Store.of_values(layer._weight_format, linear.weight, False, "linear.weight"),
            linear.weight.dtype,
        )
        return layer.train(linear.training)

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, {self._scheme_repr()}"


def class_before_conversion(module: object) -> Any:
    """The class that a module had before pytk gave it one of its own."""
    return vars(type(module)).get("_converted_from", type(module))


def is_conv1d(layer: object) -> bool:
    """transformers' Conv1D is a linear layer whose weight is [in_features, out_features]."""
    kind = getattr(layer, "_converted_from", type(layer))
    return (kind.__name__, kind.__module__.partition(".")[0]) == ("Conv1D", "transformers")


@functools.cache
def _quantized_class(original: Any) -> Any:
    """Keeps a layer an instance of its own class, with that class's other methods."""

    def reduce(layer: Any, protocol: int) -> Any:
        return _new_layer, (original,), layer.__getstate__()

    members = {"__module__": "pytk.nn", "_converted_from": original, "__reduce_ex__": reduce}
    if issubclass(original, torch.nn.Linear):
        return type(Linear)(f"Quantized{original.__name__}", (Linear, original), members)  # type: ignore[misc]
    # It is no torch.nn.Linear, since libraries tell a weight's orientation by the layer's class.
    members |= {
        "_transposed": True,
        "__repr__": lambda self: f"{original.__repr__(self)[:-1]}, {self._scheme_repr()})",
    }
    return Linear.register(type(f"Quantized{original.__name__}", (QuantizedLayer, original), members))


def _new_layer(original: Any) -> Any:
    return object.__new__(_quantized_class(original))


_new_layer.__module__ = "pytk.nn"


def convert(layer: Any, store: Store, dtype: torch.dtype, name: str = "") -> None:
    """Makes a layer quantised where it stands, so its hooks and every reference to it stay good.

    `name` is the layer's in its model, for errors.
    """
    if not isinstance(layer, Linear):
        original = class_before_conversion(layer)
        layer.__class__ = Linear if original is torch.nn.Linear else _quantized_class(original)
    layer.out_features, layer.in_features = store.shape
    unnamed = f"the weight of a pytk.nn.Linear({layer.in_features}, {layer.out_features})"
    layer._install(store, dtype, f"{name}.weight" if name else vars(layer).get("_weight_name", unnamed))
    if "_old_forward" in vars(layer):  # what accelerate's device hook calls
        layer._old_forward = MethodType(QuantizedLayer.forward, layer)
        offloaded_weights(layer)
