"""What every layout provides, and the tensors that it is given."""

import re
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar

import torch

from pytk._formats import FORMATS, Format, Parts
from pytk._models.checkpoint.files import Tensors
from pytk._ops.checks import WIDE_TYPES

Entries = dict[str, torch.Tensor]
Shape = tuple[int, int]

# The last names of the tensors that mark a weight as quantised.
COMPANIONS = re.compile(
    r"weight_(scale|scale_inv|scale_2|global_scale|zero_point|packed|shape|g_idx|order)|global_scale|format"
    r"|qweight|qzeros|g_idx"
)
# What stands before the keys of a layer's state dict where that is stored beside the layer's values.
EXACT = "pytk_"
SCALE_TYPES = (*WIDE_TYPES, torch.float8_e8m0fnu)


def key_of(layer: str, leaf: str) -> str:
    return f"{layer}.{leaf}" if layer else leaf


def finite(name: str, scale: torch.Tensor) -> torch.Tensor:
    if not scale.float().isfinite().all():
        raise ValueError(f"{name} gives a scale that is NaN or infinite")
    return scale


def check_stored(
    name: str, tensor: torch.Tensor, types: tuple[torch.dtype, ...], shapes: Sequence[tuple[int, ...]]
) -> torch.Tensor:
    if tensor.dtype not in types or tensor.shape not in shapes:
        wanted = " or ".join(map(str, types)), " or ".join(str(list(shape)) for shape in shapes)
        raise ValueError(
            f"{name} is {tensor.dtype} {list(tensor.shape)}; it must be {wanted[0]}, of shape {wanted[1]}"
        )
    return tensor


@dataclass
class Matrix:
    """A layer's tensors in a checkpoint, by their last names."""

    tensors: Tensors
    name: str
    shape: Shape  # [N, K], as the model needs it
    device: torch.device | None = None  # where its tensors are unpacked
    codes: torch.Tensor | None = None  # if someone else has already loaded them
    # pytk's own checkpoints record it where the stored one has lost its last bit.
    exact_global_scale: float | None = None

    def key(self, leaf: str) -> str:
        return key_of(self.name, leaf)

    def has(self, leaf: str) -> bool:
        return self.key(leaf) in self.tensors

    def like(self, leaf: str) -> torch.Tensor:
        return self.tensors.like(self.key(leaf))

    def has_shape(self, leaf: str, *shapes: tuple[int, ...]) -> bool:
        return self.has(leaf) and self.like(leaf).shape in shapes

    @property
    def codes_leaf(self) -> str:
        return next(filter(self.has, ("weight_packed", "qweight", "blocks")), "weight")

    def stored(self, leaf: str) -> torch.Tensor:
        return self.tensors.take(self.key(leaf))

    def take(
        self, leaf: str, types: tuple[torch.dtype, ...], shapes: Sequence[tuple[int, ...]]
    ) -> torch.Tensor:
        tensor = self.codes if self.codes is not None and leaf == self.codes_leaf else self.stored(leaf)
        return check_stored(self.key(leaf), tensor, types, shapes).to(self.device)

    def scales(self, leaf: str, shapes: Sequence[tuple[int, ...]]) -> torch.Tensor:
        """In fp32, which holds those of every type exactly."""
        return finite(self.key(leaf), self.take(leaf, SCALE_TYPES, shapes).float())

    def check_symmetric(self) -> None:
        if self.has("weight_zero_point") and self.stored("weight_zero_point").float().any():
            raise ValueError(
                f"{self.key('weight_zero_point')} is not zero, and the configuration describes symmetric "
                "weights"
            )


@dataclass(frozen=True)
class Layout(ABC):
    scheme: str

    # The last names of all the tensors that it understands.
    leaves: ClassVar[frozenset[str]]
    # Its library stores a layer whose weight is [K, N] as it does any other.
    holds_conv1d: ClassVar[bool] = False

    @abstractmethod
    def takes(self, leaf: str, dtype: torch.dtype) -> bool:
        """Whether codes of this name and type could be its own."""

    @abstractmethod
    def fits(self, matrix: Matrix) -> bool:
        """Whether the shapes are its own too. That tells apart the layouts of a mixed checkpoint."""

    @abstractmethod
    def read(self, matrix: Matrix) -> Parts:
        """In the plain layout of `format(matrix)`."""

    @abstractmethod
    def write(self, plain: Parts, format: Format, shape: Shape, dtype: torch.dtype) -> Entries:
        """A matrix's tensors by their last names. `dtype` is the float type that it stands for."""

    def format(self, matrix: Matrix) -> Format:
        return FORMATS[self.scheme]

    def for_columns(self, k: int) -> "Layout":
        """Layouts that read a matrix of this width alike give equal results."""
        return self
