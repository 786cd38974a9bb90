"""A checkpoint's quantised experts, which are stored one by one or as 3-D tensors, as the model's stacks."""

import itertools
import warnings
from dataclasses import dataclass, field
from typing import Any

import torch

from pytk._formats import FORMATS, Parts
from pytk._formats.base import as_integers, matrices
from pytk._models.checkpoint.layers import EXACT, SCALE_TYPES, LayerReader, finite
from pytk._ops.quantize_run import scale_shape
from pytk._tensor.store import Store, lasting
from pytk.nn import _state
from pytk.nn._experts import experts_obstacle

STACK_SCALES = "_scale_inv", "_scale"


@dataclass
class Stack:
    """Where the checkpoint has one of a module's two weights."""

    module_name: str
    module: Any
    leaf: str
    like: torch.Tensor  # the float parameter
    # Its key if it is one tensor. Otherwise each expert's layers: the gate's and the up projection's, or one.
    key: str | None = None
    layers: dict[int, dict[int, str]] = field(default_factory=dict)
    pieces: int = 1
    keys: list[str] = field(default_factory=list)  # of all its tensors

    @property
    def name(self) -> str:
        return f"{self.module_name}.{self.leaf}"

    @property
    def shape(self) -> tuple[int, int, int]:
        """As a format sees it."""
        experts, rows, cols = self.like.shape
        return (experts, cols, rows) if self.module.is_transposed else (experts, rows, cols)

    def check_layers(self) -> None:
        count = self.shape[0]
        found = {(expert, piece) for expert, pieces in self.layers.items() for piece in pieces}
        if found and (wrong := sorted(found ^ set(itertools.product(range(count), range(self.pieces))))):
            lacks = "has a matrix too many" if wrong[0] in found else "lacks a quantised matrix"
            raise ValueError(
                f"{self.name} has {count} experts, and the checkpoint {lacks} for expert {wrong[0][0]}"
            )


class StackReader:
    def __init__(self, stack: Stack, reader: LayerReader) -> None:
        self.stack, self.reader, self.tensors = stack, reader, reader.tensors
        if reason := experts_obstacle(stack.module):
            raise ValueError(
                f"{stack.name} is quantised, but pytk cannot convert its {type(stack.module).__name__}, "
                f"which {reason}"
            )
        self.has_codes = stack.name not in reader.float_layers
        if stack.key is None:
            self.layers = [own[piece] for _, own in sorted(stack.layers.items()) for piece in sorted(own)]
            self.scheme = reader.scheme_of_all(self.layers, (stack.shape[1] // stack.pieces, stack.shape[2]))
            self.first_key = reader.codes_name(self.layers[0])
        else:
            self.first_key = stack.key
            self.scheme = self._scheme_of_whole(stack.key)

    def _own_key(self, key: str) -> str:
        """Of pytk's own entries, which stand beside the values if those are floats."""
        owner, dot, leaf = key.rpartition(".")
        return key if self.has_codes else owner + dot + EXACT + leaf

    def _scheme_of_whole(self, key: str) -> str:
        if not self.has_codes:
            return self.reader.float_layers[self.stack.name]
        if (header := self.tensors.get(_state.stack_key(key, _state.HEADER))) is not None:
            return _state.described(f"{key}_", header)[1].scheme
        is_by_blocks = self._oriented(self.tensors.like(self._scale_key(key))).shape == scale_shape(
            self.stack.shape, "block"
        )
        scheme = self.reader.scheme_for(key, self.tensors.like(key).dtype, lambda: is_by_blocks)
        if FORMATS[scheme].activations is None:
            raise ValueError(f"{key} is one tensor of 4-bit codes; pytk reads such experts only one by one")
        return scheme

    def _scale_key(self, key: str) -> str:
        return next((key + end for end in STACK_SCALES if key + end in self.tensors), key + STACK_SCALES[1])

    def _oriented(self, tensor: torch.Tensor) -> torch.Tensor:
        """Some models store the transpose of their parameter, which only its shape tells."""
        stored = self.tensors.like(self.first_key).shape
        return (
            tensor.mT
            if tensor.dim() == 3 and self.stack.module.is_transposed == (stored == self.stack.like.shape)
            else tensor
        )

    def read(self, device: torch.device, first: torch.Tensor | None = None) -> Store:
        """`first` is the tensor `first_key`, if someone else has already loaded it."""
        stack, format = self.stack, FORMATS[self.scheme]
        transposed = stack.module.is_transposed
        with lasting():
            if stack.key is None:
                return Store(format, self._joined(device), stack.shape, transposed)
            own, whole = self._own_key(stack.key), self.tensors.take(stack.key)
            if _state.stack_key(own, _state.HEADER) in self.tensors:
                store = _state.read(
                    f"{own}'s ", lambda k: self.tensors.get(_state.stack_key(own, k)), stack.shape[:1]
                )
                store = store.map(lambda part: part.to(device, copy=True))
            elif self.has_codes:
                store = Store(format, self._packed_whole(stack.key, whole, device), stack.shape, transposed)
            else:
                values = whole.to(device) if first is None else first
                store = Store.of_values(format, values, transposed, stack.key)
        if store.dense_shape != stack.like.shape:
            raise ValueError(
                f"{stack.key} has shape {list(store.dense_shape)}; the model needs {list(stack.like.shape)}"
            )
        return store

    def _packed_whole(self, key: str, codes: torch.Tensor, device: torch.device) -> Parts:
        shape, name = self.stack.shape, self._scale_key(key)
        experts, n, _ = shape
        rows = [(experts, n, 1), (experts, n), (experts, 1, 1), (experts,)]
        shapes = [scale_shape(shape, "block")] if self.scheme == "fp8-block" else rows
        codes = self.reader.take(key, (codes.dtype,), [shape], self._oriented(codes))
        scale = finite(
            name, self.reader.take(name, SCALE_TYPES, shapes, self._oriented(self.tensors.take(name))).float()
        )
        scale = scale[:, None, None] if scale.dim() == 1 else scale
        return FORMATS[self.scheme].pack(Parts(codes.to(device), scale.to(device)), shape)

    def _joined(self, device: torch.device) -> Parts:
        """One expert at a time, so the stack takes no memory beside its own."""
        stack, format = self.stack, FORMATS[self.scheme]
        (experts, n, k), pieces = stack.shape, stack.pieces
        parts, rows = format.empty(stack.shape, device), n // pieces
        factors = torch.ones(experts, pieces, device="cpu")
        cuts_blocks = pieces > 1 and rows % format.scale_block[0]
        if cuts_blocks:
            warnings.warn(
                f"the gate in {stack.name} has {rows} rows, so it shares a block of scales with the up "
                "projection. Its experts are quantised again, which rounds them a second time",
                stacklevel=2,
            )
        for (expert,), matrix in matrices(parts, stack.shape):
            own = self.layers[expert * pieces : (expert + 1) * pieces]
            read = [
                self.reader.plain_parts(layer, self.scheme).map(lambda part: part.to(device)) for layer in own
            ]
            if cuts_blocks:
                values = [
                    format.dequantize(format.pack(one, (rows, k)), (rows, k), torch.float32) for one in read
                ]
                matrix.copy_(format.quantize(torch.cat(values)))
                continue
            for piece, one in enumerate(read):
                factors[expert, piece] = 1 if one.global_scale is None else one.global_scale
            scales = [
                one.scale.reshape(-1, 1).expand(rows, 1) if not format.scale_block[1] else one.scale
                for one in read
            ]
            matrix.copy_(
                format.pack(
                    Parts(_stacked([one.data for one in read]), _stacked(scales), read[0].global_scale),
                    (n, k),
                )
            )
        if (factors != factors[:, :1]).any():
            return parts._replace(global_scale=factors.repeat_interleave(rows, 1).to(device))
        return parts


def _stacked(matrices: list[torch.Tensor]) -> torch.Tensor:
    return torch.cat([as_integers(matrix) for matrix in matrices]).view(matrices[0].dtype)
