"""A checkpoint's quantised layers: which they are, and their tensors, as each library names them."""

import math
import re
from collections import defaultdict
from collections.abc import Callable, Collection, Sequence
from typing import Any

import torch

from pytk._formats import FORMATS, Parts
from pytk._models.checkpoint.config import Description
from pytk._models.checkpoint.files import Tensors
from pytk._models.selection import obstacle
from pytk._ops.checks import WIDE_TYPES
from pytk._ops.nvfp4.layouts import BLOCK, SCALE_TYPE
from pytk._ops.quantize_run import scale_shape
from pytk._tensor.store import Store, lasting
from pytk.nn import _state
from pytk.nn._linear import is_conv1d

# The last names of the tensors that go with a quantised weight.
COMPANIONS = re.compile(
    r"weight_(scale|scale_inv|scale_2|global_scale|zero_point|packed|shape)|global_scale|format"
)
# Activations get fresh scales on each call, and the cache of keys and values is not quantised.
NOT_NEEDED = re.compile(
    r"(.*\.)?((input|output|activation)_(global_)?(scale|zero_point)|[qkv]_(scale|zero_point)|[kv]_bias|inv_freq)"
)
# What stands before the keys of a layer's state dict where that is stored beside the layer's values.
EXACT = "pytk_"
_SCALE_NAMES = ("weight_scale", "weight_scale_inv")  # despite its name, the second multiplies too
SCALE_TYPES = (*WIDE_TYPES, torch.float8_e8m0fnu)
_SCHEMES_BY_TYPE = {
    torch.uint8: {"nvfp4"},
    torch.int8: {"int8"},
    torch.int32: {"int8"},
    torch.float8_e4m3fn: {"fp8", "fp8-block"},
}


def listed(names: list[str]) -> str:
    return ", ".join(names[:4]) + (f" and {len(names) - 4} more" if len(names) > 4 else "")


def _key(layer: str, leaf: str) -> str:
    return f"{layer}.{leaf}" if layer else leaf


def _is_known(leaf: str) -> bool:
    return bool(COMPANIONS.fullmatch(leaf) or NOT_NEEDED.fullmatch(leaf) or leaf.startswith(EXACT))


def finite(name: str, scale: torch.Tensor) -> torch.Tensor:
    if not scale.float().isfinite().all():
        raise ValueError(f"{name} gives a scale that is NaN or infinite")
    return scale


class LayerReader:
    """`layers` holds the modules that the checkpoint has quantised, by name. Making one reads no weight.

    `renamed` gives the model's name for a layer that the checkpoint's configuration names.
    """

    def __init__(
        self, model: torch.nn.Module, tensors: Tensors, description: Description | None,
        renamed: Callable[[str], str] = str,
    ) -> None:  # fmt: skip
        self.model, self.tensors, self.description = model, tensors, description or Description(set())
        self.float_layers = {renamed(name): scheme for name, scheme in self.description.float_layers.items()}
        self.global_scales = {renamed(name): value for name, value in self.description.global_scales.items()}
        self.layers: dict[str, Any] = {}
        self._shapes: dict[str, tuple[int, int]] = {}
        self._leaves: dict[str, set[str]] = defaultdict(set)
        for owner, _, leaf in (name.rpartition(".") for name in tensors):
            self._leaves[owner].add(leaf)
        for name, module in model.named_modules(remove_duplicate=False):
            self._examine(name, module, self._leaves.get(name, set()), description is not None)

    def _examine(self, name: str, module: Any, leaves: set[str], is_described: bool) -> None:
        """`leaves` are the last names of the checkpoint's tensors for this module."""
        extra = {leaf for leaf in leaves if leaf not in module._parameters | module._buffers}
        if name in self.float_layers or any(map(COMPANIONS.fullmatch, extra)):
            if reason := obstacle(module):
                raise ValueError(
                    f"{_key(name, 'weight')} is quantised, but pytk cannot convert its "
                    f"{type(module).__name__}: {reason}"
                )
            self.layers[name], shape = module, module.weight.shape
            self._shapes[name] = tuple(shape[::-1] if is_conv1d(module) else shape)
        elif not (is_described and isinstance(module, torch.nn.Linear)):
            return
        self._check_known(name, extra | (leaves & {"bias"} if getattr(module, "bias", 0) is None else set()))

    def _check_known(self, name: str, leaves: set[str]) -> None:
        """An unknown tensor beside a weight, such as a scale on the inputs, would change its meaning."""
        if unknown := [leaf for leaf in sorted(leaves) if not _is_known(leaf)]:
            keys = listed([_key(name, leaf) for leaf in unknown])
            raise ValueError(f"the checkpoint has {keys}, which the model's layers cannot use")

    def check_floats(self, stacks: Collection[str]) -> None:
        """Codes that no scale goes with must not load as values."""
        codes = {_key(name, "weight") for name in self.layers} | set(stacks)
        for name, own in self.model.state_dict(keep_vars=True).items():
            is_float = torch.is_tensor(own) and own.is_floating_point()
            if not (is_float and name in self.tensors and name not in codes and self._holds_codes(name, own)):
                continue
            if any(f"{name}{end}" in self.tensors for end in ("_scale", "_scale_inv")):
                raise ValueError(
                    f"{name} is quantised, but it is no weight of a linear layer or of experts "
                    "that pytk knows"
                )
            dtype = self.tensors.like(name).dtype
            raise ValueError(f"{name} is {dtype}, but the checkpoint has no {name}_scale or {name}_scale_inv")

    def _holds_codes(self, name: str, own: torch.Tensor) -> bool:
        dtype = self.tensors.like(name).dtype
        if dtype == own.dtype or (dtype.is_floating_point and dtype.itemsize > 1):
            return False
        is_like_a_weight = own.dim() > 1 and dtype in _SCHEMES_BY_TYPE and name.endswith("weight")
        return is_like_a_weight or bool(self.description.schemes)

    def has_codes(self, layer: str) -> bool:
        return layer not in self.float_layers

    def codes_name(self, layer: str) -> str:
        return packed if (packed := _key(layer, "weight_packed")) in self.tensors else _key(layer, "weight")

    def like_codes(self, layer: str) -> torch.Tensor:
        return self.tensors.like(self.codes_name(layer))

    def scheme_of(self, layer: str) -> str:
        if layer in self.float_layers:
            return self.float_layers[layer]
        if (header := _key(layer, _state.HEADER)) in self.tensors:
            return _state.described(_key(layer, ""), self.tensors.take(header))[1].scheme
        return self.scheme_for(
            _key(layer, "weight"),
            self.like_codes(layer).dtype,
            lambda: (
                self.tensors.like(self._scale_name(layer)).shape == scale_shape(self._shapes[layer], "block")
            ),
        )

    def scheme_for(self, name: str, dtype: torch.dtype, has_block_scales: Callable[[], bool]) -> str:
        if not (allowed := self.description.schemes):
            raise ValueError(f"{name} is quantised, but config.json has no quantization_config that says how")
        if not (possible := allowed & _SCHEMES_BY_TYPE.get(dtype, set())):
            raise ValueError(
                f"{name} is {dtype}, but the configuration describes {', '.join(sorted(allowed))}"
            )
        if len(possible) == 1:
            return possible.pop()
        return "fp8-block" if has_block_scales() else "fp8"

    def scheme_of_all(self, layers: list[str], shape: tuple[int, int]) -> str:
        """Of experts' layers, which are no modules of the model. `plain_parts` then checks each."""
        for layer in layers:
            self._shapes[layer] = shape
            self._check_known(layer, self._leaves[layer] - {"weight"})
        return self.scheme_of(layers[0])

    def plain_parts(self, layer: str, scheme: str, codes: torch.Tensor | None = None) -> Parts:
        if (own := self.scheme_of(layer)) != scheme:
            raise ValueError(f"{layer} is {own}, and the experts beside it are {scheme}")
        codes = self.tensors.take(self.codes_name(layer)) if codes is None else codes
        return (self._nvfp4 if scheme == "nvfp4" else self._eight_bit)(layer, codes)

    def read(self, layer: str, device: torch.device, weight: torch.Tensor | None = None) -> Store:
        """`weight` is the layer's largest tensor, codes or floats, if someone else has already loaded it."""
        format, shape = FORMATS[self.scheme_of(layer)], self._shapes[layer]
        name, transposed = self.codes_name(layer), is_conv1d(self.layers[layer])
        is_borrowed = weight is None
        weight = self.tensors.take(name) if weight is None else weight
        own = _key(layer, "" if self.has_codes(layer) else EXACT)
        if own + _state.HEADER in self.tensors:
            store = _state.read(own, lambda key: weight if own + key == name else self.tensors.get(own + key))
            store = store.map(lambda part: part.to(device, copy=is_borrowed or part.device.type == "cpu"))
        elif not self.has_codes(layer):
            store = Store.of_values(format, weight.to(device), transposed, name)
        else:
            plain = self.plain_parts(layer, format.scheme, weight)
            with lasting():
                store = Store(format, format.pack(plain.map(lambda part: part.to(device)), shape), shape)
        if (store.shape, store.transposed) != (shape, transposed):
            raise ValueError(
                f"{name} has {store.shape[0]} outputs and {store.shape[1]} inputs; "
                f"the model's {type(self.layers[layer]).__name__} has {shape[0]} and {shape[1]}"
            )
        return store

    def take(
        self,
        name: str,
        types: tuple[torch.dtype, ...],
        shapes: Sequence[tuple[int, ...]],
        given: torch.Tensor | None = None,
    ) -> torch.Tensor:
        tensor = self.tensors.take(name) if given is None else given
        if tensor.dtype not in types or tensor.shape not in shapes:
            wanted = " or ".join(map(str, types)), " or ".join(str(list(shape)) for shape in shapes)
            raise ValueError(
                f"{name} is {tensor.dtype} {list(tensor.shape)}; it must be {wanted[0]}, of shape {wanted[1]}"
            )
        return tensor

    def _check_symmetric(self, layer: str) -> None:
        zero_point = self.tensors.get(name := _key(layer, "weight_zero_point"))
        if zero_point is not None and zero_point.float().any():
            raise ValueError(f"{name} is not zero, and pytk supports only symmetric weights")

    def _scale_name(self, layer: str) -> str:
        return _key(layer, _SCALE_NAMES[_key(layer, _SCALE_NAMES[1]) in self.tensors])

    def _eight_bit(self, layer: str, codes: torch.Tensor) -> Parts:
        self._check_symmetric(layer)
        n, _ = shape = self._shapes[layer]
        if codes.dtype == torch.int32:  # four to a word, each with 128 added
            codes = (codes.view(torch.uint8) ^ 0x80).view(torch.int8)
        codes = self.take(_key(layer, "weight"), (codes.dtype,), [shape], codes)
        is_by_blocks = self.scheme_of(layer) == "fp8-block"
        shapes = [scale_shape(shape, "block")] if is_by_blocks else [(), (1,), (1, 1), (n,), (n, 1)]
        name = self._scale_name(layer)
        return Parts(codes, finite(name, self.take(name, SCALE_TYPES, shapes).float()))

    def _nvfp4(self, layer: str, codes: torch.Tensor) -> Parts:
        self._check_symmetric(layer)
        (n, k), name = self._shapes[layer], self.codes_name(layer)
        if k % BLOCK:
            raise ValueError(f"{name} is NVFP4, but the layer's {k} inputs are no multiple of {BLOCK}")
        codes = self.take(name, (torch.uint8,), [(n, k // 2)], codes)
        key, shapes = _key(layer, "weight_scale"), [(n, k // BLOCK)]
        if (name_of_folded := _key(layer, f"{EXACT}global_scale")) in self.tensors:
            factor = self.take(name_of_folded, (torch.float32,), [()])
            scales = (self.take(key, (torch.float32,), shapes) / factor).to(SCALE_TYPE)
            return Parts(codes, finite(key, scales), factor)
        scales = finite(key, self.take(key, (SCALE_TYPE,), shapes))
        # compressed-tensors stores the reciprocal of ModelOpt's global scale.
        divides = name.endswith("packed")
        name = _key(layer, "weight_global_scale" if divides else "weight_scale_2")
        stored = self.take(name, WIDE_TYPES, [(), (1,)]).float().reshape(())
        factor = finite(name, 1 / stored if divides else stored)
        # Two reciprocals can lose the last bit, which pytk's own checkpoints record.
        if math.isclose(exact := self.global_scales.get(layer, math.nan), factor, rel_tol=2**-22):
            factor = factor.new_tensor(exact)
        return Parts(codes, scales, factor)
