"""A checkpoint's quantised layers: which they are, and their tensors, as each library names them."""

import re
from collections import defaultdict
from collections.abc import Callable, Collection
from dataclasses import replace
from typing import Any

import torch

from pytk._formats import VARIANTS, Format, Parts
from pytk._formats.base import matrices
from pytk._models.checkpoint.config import Description
from pytk._models.checkpoint.files import Tensors
from pytk._models.checkpoint.layouts.base import COMPANIONS, EXACT, Layout, Matrix, Shape, key_of
from pytk._models.checkpoint.methods.base import WITH_FP8
from pytk._models.selection import obstacle
from pytk._tensor.store import Store, lasting
from pytk.nn import _state
from pytk.nn._linear import is_conv1d

# Activations get fresh scales on each call, and the cache of keys and values is not quantised.
NOT_NEEDED = re.compile(
    r"(.*\.)?((input|output|activation)_(global_)?(scale|zero_point)|[qkv]_(scale|zero_point)|[kv]_bias|inv_freq)"
)
_CODE_TYPES = torch.uint8, torch.int8, torch.int32, torch.float8_e4m3fn


def listed(names: list[str]) -> str:
    return ", ".join(names[:4]) + (f" and {len(names) - 4} more" if len(names) > 4 else "")


def packed(name: str, format: Format, plain: Parts, shape: Shape) -> Parts:
    try:
        with lasting():
            return format.pack(plain, shape)
    except ValueError as error:
        raise ValueError(f"{name}: {error}") from None


class LayerReader:
    """`layers` holds the modules that the checkpoint has quantised, by name. Making one reads no weight.

    `renamed` gives the model's name for a layer that the checkpoint's configuration names. Weights that
    `scheme` shares with another scheme are read as its own.
    """

    def __init__(
        self, model: torch.nn.Module, tensors: Tensors, description: Description | None,
        renamed: Callable[[str], str] = str, scheme: str | None = None,
    ) -> None:  # fmt: skip
        self.model, self.tensors, self.description = model, tensors, description or Description([])
        self.float_layers = {renamed(name): format for name, format in self.description.float_layers.items()}
        self.global_scales = {renamed(name): value for name, value in self.description.global_scales.items()}
        self.scheme = scheme
        self.layers: dict[str, Any] = {}
        # The keys of the biases that the model has no place for, and that are all zero.
        self.zero_biases: list[str] = []
        self._leaves: dict[str, set[str]] = defaultdict(set)
        self._layouts: dict[str, Layout] = {}
        self._shapes: dict[str, Shape] = {}
        for owner, _, leaf in (name.rpartition(".") for name in tensors):
            self._leaves[owner].add(leaf)
        self._check_input_scales()
        for name, module in model.named_modules(remove_duplicate=False):
            self._examine(name, module, self._leaves.get(name, set()), description is not None)

    def _check_input_scales(self) -> None:
        """Where AWQ cannot fold a layer's scaling into the one before, it divides the activation's result."""
        if not any("qweight" in layout.leaves for layout in self.description.layouts):
            return
        own = self.model.state_dict(keep_vars=True)
        for owner, leaves in self._leaves.items():
            if leaves == {"scales"} and (key := key_of(owner, "scales")) not in own:
                raise ValueError(
                    f"the checkpoint has {key}, which scales an activation or has lost its qweight; pytk "
                    "cannot apply it"
                )

    def _examine(self, name: str, module: Any, leaves: set[str], is_described: bool) -> None:
        """`leaves` are the last names of the checkpoint's tensors for this module."""
        extra = {leaf for leaf in leaves if leaf not in module._parameters | module._buffers}
        if name in self.float_layers or any(map(COMPANIONS.fullmatch, extra)):
            if reason := obstacle(module):
                raise ValueError(
                    f"{key_of(name, 'weight')} is quantised, but pytk cannot convert its "
                    f"{type(module).__name__}: {reason}"
                )
            self.layers[name], shape = module, module.weight.shape
            self._shapes[name] = tuple(shape[::-1] if is_conv1d(module) else shape)
        elif not (is_described and isinstance(module, torch.nn.Linear)):
            return
        if getattr(module, "bias", 0) is None and "bias" in leaves:
            extra.add("bias")
        if name in self.layers and self._has_layout(name):
            self._layouts[name] = self.layout_of(self.matrix(name), extra | leaves & {"weight"})
        else:
            self._check_known(name, extra, set(filter(COMPANIONS.fullmatch, extra)))

    def _check_known(self, name: str, leaves: set[str], known: Collection[str]) -> None:
        """An unknown tensor beside a weight, such as a scale on the inputs, would change its meaning."""
        unknown = [
            key_of(name, leaf)
            for leaf in sorted(leaves)
            if not (leaf in known or NOT_NEEDED.fullmatch(leaf) or leaf.startswith(EXACT))
        ]
        # AutoGPTQ gives every layer a bias.
        if (bias := key_of(name, "bias")) in unknown and not self.tensors.take(bias).any():
            unknown.remove(bias)
            self.zero_biases.append(bias)
        if unknown:
            raise ValueError(f"the checkpoint has {listed(unknown)}, which the model's layers cannot use")

    def layout_of(self, matrix: Matrix, leaves: set[str] | None = None) -> Layout:
        """It checks that the layout has a use for `leaves`, which by default are all the matrix's."""
        if not matrix.has(matrix.codes_leaf) and matrix.has("qzeros"):
            raise ValueError(f"the checkpoint has no tensor {matrix.key('qweight')}")
        stored = self.tensors.stored_name(matrix.key(matrix.codes_leaf)).rpartition(".")[0]
        layout = self.description.layout_of(matrix, (stored, matrix.name))
        self._check_known(matrix.name, self._leaves[matrix.name] if leaves is None else leaves, layout.leaves)
        return layout

    def check_scheme(self, source: object, formats: Collection[Format]) -> None:
        """`formats` are those of all the weights."""
        if self.scheme not in (None, *(schemes := sorted({format.scheme for format in formats}))):
            raise ValueError(
                f"{source} is already quantised, as {' and '.join(schemes)}, and runs as it is stored; leave "
                "out scheme, which can change only the activations of INT4 and MXFP4 weights"
            )

    def check_floats(self, stacks: Collection[str]) -> None:
        """Codes that no scale goes with must not load as values."""
        codes = {key_of(name, "weight") for name in self.layers} | set(stacks)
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
        is_like_a_weight = own.dim() > 1 and dtype in _CODE_TYPES and name.endswith("weight")
        return is_like_a_weight or bool(self.description.rules)

    def has_codes(self, layer: str) -> bool:
        return layer not in self.float_layers

    def _has_layout(self, layer: str) -> bool:
        """The others are pytk's own: floats, or the entries of a state dict."""
        return self.has_codes(layer) and key_of(layer, _state.HEADER) not in self.tensors

    def matrix(self, layer: str) -> Matrix:
        return Matrix(
            self.tensors, layer, self._shapes[layer], exact_global_scale=self.global_scales.get(layer)
        )

    def like_codes(self, layer: str) -> torch.Tensor:
        matrix = self.matrix(layer)
        return matrix.like(matrix.codes_leaf)

    def as_asked(self, format: Format) -> Format:
        if self.scheme is None or self.scheme.removesuffix(WITH_FP8) != format.scheme.removesuffix(WITH_FP8):
            return format
        return VARIANTS[self.scheme + format.key.removeprefix(format.scheme)]

    def repacked(self, name: str, store: Store) -> Store:
        """One of pytk's own weights, for the activations that were asked for."""
        if (format := self.as_asked(store.format)) is store.format:
            return store
        parts, shape = format.empty(store.shape, store.parts.data.device), (store.shape[-2], store.shape[-1])
        for (_, old), (_, new) in zip(*(matrices(p, store.shape) for p in (store.parts, parts)), strict=True):
            new.copy_(packed(name, format, store.format.unpack(old, shape), shape))
        return replace(store, format=format, parts=parts)

    def format_of(self, layer: str) -> Format:
        if self._has_layout(layer):
            return self.as_asked(self._layouts[layer].format(self.matrix(layer)))
        if layer in self.float_layers:
            return self.as_asked(self.float_layers[layer])
        header = self.tensors.take(key_of(layer, _state.HEADER))
        return self.as_asked(_state.described(key_of(layer, ""), header)[1])

    def read(self, layer: str, device: torch.device, weight: torch.Tensor | None = None) -> Store:
        """`weight` is the layer's largest tensor, codes or floats, if someone else has already loaded it."""
        matrix, transposed = replace(self.matrix(layer), device=device), is_conv1d(self.layers[layer])
        name, shape = matrix.key(matrix.codes_leaf), matrix.shape
        if self._has_layout(layer):
            layout, format = self._layouts[layer], self.format_of(layer)
            parts = packed(name, format, layout.read(replace(matrix, codes=weight)), shape)
            store = Store(format, parts, shape, transposed and layout.holds_conv1d)
        else:
            with lasting():
                store = self.repacked(name, self._read_own(layer, device, weight))
        if (store.shape, store.transposed) != (shape, transposed):
            raise ValueError(
                f"{name} has {store.shape[0]} outputs and {store.shape[1]} inputs; "
                f"the model's {type(self.layers[layer]).__name__} has {shape[0]} and {shape[1]}"
            )
        return store

    def _read_own(self, layer: str, device: torch.device, given: torch.Tensor | None) -> Store:
        name, own = key_of(layer, "weight"), key_of(layer, "" if self.has_codes(layer) else EXACT)
        weight = self.tensors.take(name) if given is None else given
        if own + _state.HEADER not in self.tensors:
            return Store.of_values(
                self.float_layers[layer], weight.to(device), is_conv1d(self.layers[layer]), name
            )
        store = _state.read(own, lambda key: weight if own + key == name else self.tensors.get(own + key))
        return store.map(lambda part: part.to(device, copy=given is None or part.device.type == "cpu"))
