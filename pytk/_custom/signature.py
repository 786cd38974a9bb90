"""The line that names a template's arguments, such as "A[M, K], B[N, K], alpha -> C[M, N]"."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

_NAME = r"[A-Za-z_]\w*"
_ARGUMENT = re.compile(rf"\s*({_NAME})\s*(?:\[([^\]]*)\])?\s*", re.ASCII)


@dataclass(frozen=True)
class Argument:
    name: str
    dims: tuple[str | int, ...] | None  # None where any shape will do

    def __str__(self) -> str:
        return self.name if self.dims is None else f"{self.name}[{', '.join([str(d) for d in self.dims])}]"


def _argument(text: str) -> Argument:
    if not (found := _ARGUMENT.fullmatch(text)):
        raise ValueError(f"signature has {text.strip()!r} where it needs a name, or a name and [its sizes]")
    if found[2] is None:
        return Argument(found[1], None)
    dims = [dim.strip() for dim in found[2].split(",")] if found[2].strip() else []
    if len(dims) > 4 or not all(re.fullmatch(rf"{_NAME}|\d{{1,10}}", dim, re.ASCII) for dim in dims):
        raise ValueError(f"signature has {text.strip()!r}; sizes are up to four names or whole numbers")
    return Argument(found[1], tuple(int(dim) if dim.isdigit() else dim for dim in dims))


def _arguments(text: str) -> list[Argument]:
    return [_argument(part) for part in re.split(r",(?![^\[]*\])", text)] if text.strip() else []


class Signature:
    def __init__(self, text: str, multiple_of: Mapping[str, int] | None) -> None:
        if not isinstance(text, str):
            raise TypeError(f"signature must be a str; got {type(text).__name__}")
        inputs, _, outputs = text.partition("->")
        self.inputs, self.outputs = _arguments(inputs), _arguments(outputs)
        self.arguments = self.inputs + self.outputs
        self.names = [argument.name for argument in self.arguments]
        if not self.outputs:
            raise ValueError(f"signature must name the tensors that are written after '->'; got {text!r}")
        if repeated := [name for name in self.names if self.names.count(name) > 1]:
            raise ValueError(
                f"signature names {repeated[0]} twice; a tensor that is read and written is an output"
            )
        if not isinstance(multiple_of, Mapping | None):
            raise TypeError(f"multiple_of must be a dict such as {{'M': 128}}; got {multiple_of!r}")
        self.multiple_of = dict(multiple_of or {})
        known = {dim for argument in self.arguments for dim in argument.dims or () if isinstance(dim, str)}
        for dim, multiple in self.multiple_of.items():
            if dim not in known:
                raise ValueError(f"multiple_of names {dim!r}, but the signature's sizes are {sorted(known)}")
            if type(multiple) is not int or multiple < 1:
                raise ValueError(f"multiple_of[{dim!r}] must be a positive int; got {multiple!r}")

    def __str__(self) -> str:
        return " -> ".join([", ".join([str(one) for one in side]) for side in (self.inputs, self.outputs)])

    def bind(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[Any]:
        """A value for each argument, with None for an output that was left out."""
        if len(args) > len(self.names):
            raise TypeError(f"the kernel takes {self}; got {len(args)} arguments")
        for name in kwargs:
            if name not in self.names[len(args) :]:
                raise TypeError(f"the kernel takes {self}; {name} is unknown or given twice")
        values = [*args, *[kwargs.get(name) for name in self.names[len(args) :]]]
        for index, argument in enumerate(self.inputs):
            if values[index] is None:
                raise TypeError(f"the kernel takes {self}; {argument.name} is missing")
        return values

    def sizes(self, values: Sequence[Any]) -> dict[str, int]:
        """What each named size is in this call."""
        sizes: dict[str, int] = {}
        givers: dict[str, str] = {}
        for argument, value in zip(self.arguments, values, strict=True):
            if argument.dims is None or not isinstance(value, torch.Tensor):
                continue
            if value.dim() != len(argument.dims):
                raise ValueError(f"{argument.name} has shape {list(value.shape)}; it must be {argument}")
            for dim, size in zip(argument.dims, value.shape, strict=True):
                if isinstance(dim, str) and dim not in sizes:
                    sizes[dim], givers[dim] = size, argument.name
                elif size != (sizes[dim] if isinstance(dim, str) else dim):
                    reason = f", and {givers[dim]} has {dim} = {sizes[dim]}" if isinstance(dim, str) else ""
                    raise ValueError(
                        f"{argument.name} has shape {list(value.shape)}; it must be {argument}{reason}"
                    )
        for dim, multiple in self.multiple_of.items():
            if dim in sizes and sizes[dim] % multiple:
                raise ValueError(
                    f"{givers[dim]} has {dim} = {sizes[dim]}; it must be a multiple of {multiple}"
                )
        return sizes
