"""A checkpoint's quantised experts, which are stored one by one or as 3-D tensors, as the model's stacks."""

import itertools
import re
import warnings
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Any

import torch

from pytk._formats import Format, Parts
from pytk._formats.base import as_integers, matrices
from pytk._formats.reordered import Reordered
from pytk._models.checkpoint.layers import LayerReader, listed, packed
from pytk._models.checkpoint.layouts.base import EXACT, Layout, Matrix
from pytk._tensor.store import Store, lasting
from pytk.nn import _state
from pytk.nn._experts import experts_obstacle

# After a parameter's name, these mark its 3-D tensor as quantised.
STACK_ENDINGS = "_scale_inv", "_scale", "_packed", "_blocks", "_scales"
_OF_ACTIVATIONS = re.compile(r"_(input|output|activation)_\w+$")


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


@dataclass
class _Slice(Matrix):
    """One expert of 3-D tensors."""

    expert: int = 0
    experts: int = 1
    # The tensors have a row for each input.
    is_transposed: bool = False
    # What has been read, which the slices of one stack share.
    whole: dict[str, torch.Tensor] = field(default_factory=dict)

    def key(self, leaf: str) -> str:
        return _state.stack_key(self.name, leaf)

    def _own(self, leaf: str, tensor: torch.Tensor) -> torch.Tensor:
        if tensor.shape[:1] != (self.experts,):
            raise ValueError(
                f"{self.key(leaf)} has shape {list(tensor.shape)}; the model has {self.experts} experts"
            )
        return (tensor.mT if self.is_transposed and tensor.dim() == 3 else tensor)[self.expert]

    def like(self, leaf: str) -> torch.Tensor:
        return self._own(leaf, self.whole[leaf] if leaf in self.whole else super().like(leaf))

    def stored(self, leaf: str) -> torch.Tensor:
        if leaf not in self.whole:
            self.whole[leaf] = super().stored(leaf)
        if leaf == "weight_shape" and self.whole[leaf].shape == (3,):
            return self.whole[leaf][1:]
        return self._own(leaf, self.whole[leaf])


class StackReader:
    def __init__(self, stack: Stack, reader: LayerReader) -> None:
        self.stack, self.reader, self.tensors = stack, reader, reader.tensors
        if reason := experts_obstacle(stack.module):
            raise ValueError(
                f"{stack.name} is quantised, but pytk cannot convert its {type(stack.module).__name__}, "
                f"which {reason}"
            )
        self.has_codes = stack.name not in reader.float_layers
        # Each expert's matrices in order, with their layouts. There are none for pytk's own 3-D tensors.
        self.matrices: list[tuple[Matrix, Layout]] = []
        if stack.key is None:
            self.matrices = self._layers()
        elif self.has_codes and _state.stack_key(stack.key, _state.HEADER) not in self.tensors:
            self.matrices = self._slices(stack.key)
        if self.matrices:
            first = self.matrices[0][0]
            self.first_key, self.format = first.key(first.codes_leaf), reader.as_asked(self._shared_format())
        else:
            self.first_key = str(stack.key)
            self.format = reader.as_asked(self._own_format(self.first_key))

    def _layers(self) -> list[tuple[Matrix, Layout]]:
        stack, (_, n, k) = self.stack, self.stack.shape
        names = [own[piece] for _, own in sorted(stack.layers.items()) for piece in sorted(own)]
        found = (Matrix(self.tensors, name, (n // stack.pieces, k)) for name in names)
        return [(matrix, self.reader.layout_of(matrix)) for matrix in found]

    def _slices(self, key: str) -> list[tuple[Matrix, Layout]]:
        stack, (experts, n, k) = self.stack, self.stack.shape
        first = _Slice(self.tensors, key, (n, k), experts=experts)
        if first.codes_leaf == "weight":
            if key not in self.tensors:
                raise ValueError(f"the checkpoint has neither {key} nor {key}_blocks nor {key}_packed")
            # Some models store the transpose of their parameter, which only its shape tells.
            first.is_transposed = stack.module.is_transposed == (
                self.tensors.like(key).shape == stack.like.shape
            )
        elif first.codes_leaf != "blocks" and stack.module.is_transposed:
            raise ValueError(f"{key} is packed along its outputs, and pytk's groups run along the inputs")
        layout = self.reader.layout_of(first, set())
        if layout.scheme == "nvfp4":
            raise ValueError(f"{key} is one tensor of 4-bit codes; pytk reads NVFP4 experts only one by one")
        known = {first.key(leaf) for leaf in layout.leaves}
        if unknown := [own for own in stack.keys if own not in known and not _OF_ACTIVATIONS.search(own)]:
            raise ValueError(f"the checkpoint has {listed(unknown)}, which the model's experts cannot use")
        return [(replace(first, expert=expert), layout) for expert in range(experts)]

    def _shared_format(self) -> Format:
        formats = [layout.format(matrix) for matrix, layout in self.matrices]
        for (matrix, _), format in zip(self.matrices, formats, strict=True):
            if isinstance(format, Reordered):
                raise ValueError(
                    f"{matrix.name} has its columns in an order of its own (desc_act), which pytk takes for "
                    "linear layers but not for experts"
                )
            if format is not formats[0]:
                raise ValueError(
                    f"{matrix.name} is {format.key}, and the experts beside it are {formats[0].key}"
                )
        return formats[0]

    def _own_format(self, key: str) -> Format:
        if not self.has_codes:
            return self.reader.float_layers[self.stack.name]
        return _state.described(f"{key}_", self.tensors.take(_state.stack_key(key, _state.HEADER)))[1]

    def read(self, device: torch.device, first: torch.Tensor | None = None) -> Store:
        """`first` is the tensor `first_key`, if someone else has already loaded it."""
        stack = self.stack
        with lasting():
            if self.matrices:
                return Store(self.format, self._joined(device), stack.shape, stack.module.is_transposed)
            store = self.reader.repacked(self.first_key, self._read_own(self.first_key, device, first))
        if store.dense_shape != stack.like.shape:
            raise ValueError(
                f"{stack.key} has shape {list(store.dense_shape)}; the model needs {list(stack.like.shape)}"
            )
        return store

    def _read_own(self, key: str, device: torch.device, first: torch.Tensor | None) -> Store:
        """pytk's own entries stand beside the values if those are floats."""
        owner, dot, leaf = key.rpartition(".")
        own, whole = key if self.has_codes else owner + dot + EXACT + leaf, self.tensors.take(key)
        if _state.stack_key(own, _state.HEADER) not in self.tensors:
            values = whole.to(device) if first is None else first
            return Store.of_values(self._own_format(key), values, self.stack.module.is_transposed, key)
        store = _state.read(
            f"{own}'s ", lambda k: self.tensors.get(_state.stack_key(own, k)), self.stack.shape[:1]
        )
        return store.map(lambda part: part.to(device, copy=True))

    def _plain_parts(self, device: torch.device) -> Iterator[Parts]:
        whole: dict[str, torch.Tensor] = {}
        for matrix, layout in self.matrices:
            own = replace(matrix, whole=whole) if isinstance(matrix, _Slice) else matrix
            yield layout.read(replace(own, device=device))

    def _joined(self, device: torch.device) -> Parts:
        """One expert at a time, so the stack takes no memory beside its own."""
        stack, format, plain = self.stack, self.format, self._plain_parts(device)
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
            read = list(itertools.islice(plain, pieces))
            if cuts_blocks:
                values = [
                    format.dequantize(format.pack(one, (rows, k)), (rows, k), torch.float32) for one in read
                ]
                matrix.copy_(format.quantize(torch.cat(values)))
                continue
            for piece, one in enumerate(read):
                factors[expert, piece] = 1 if one.global_scale is None else one.global_scale
            if not format.scale_block[1]:
                read = [one._replace(scale=one.scale.reshape(-1, 1).expand(rows, 1)) for one in read]
            matrix.copy_(packed(f"expert {expert} of {stack.name}", format, _stacked(read), (n, k)))
        if (factors != factors[:, :1]).any():
            return parts._replace(global_scale=factors.repeat_interleave(rows, 1).to(device))
        return parts


def _stacked(pieces: list[Parts]) -> Parts:
    """One above the other, with the first one's global scale."""
    joined = {
        name: torch.cat([as_integers(getattr(piece, name)) for piece in pieces]).view(part.dtype)
        for name, part in pieces[0].present().items()
        if name != "global_scale"
    }
    return pieces[0]._replace(**joined)
