"""pytk.load_kernel: a load-compute-finish template as a Python callable."""

import operator
import os
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from numbers import Integral, Real
from pathlib import Path
from typing import Any

import torch

from pytk._custom import dispatch
from pytk._custom.signature import Argument, Signature
from pytk._jit.source import Source

Grid = int | Sequence[int] | Callable[[dict[str, int]], int | Sequence[int]] | None
_GRID_LIMITS = (2**31 - 1, 65535, 65535)
# Each driver's header, and its name there.
_DRIVERS = {
    "thunderkittens": ("bind.cuh", "UnderKittensDriver"),
    "overlap": ("sm90/overlap_adapter.cuh", "UnderOverlapDriver"),
}


def _appendix(template: str, signature: Signature, driver: str) -> str:
    if not isinstance(driver, str) or driver not in _DRIVERS:
        raise ValueError(f"driver must be {' or '.join(map(repr, _DRIVERS))}; got {driver!r}")
    header, under = _DRIVERS[driver]
    members = ",\n".join(
        f'    pytk::describe_member<decltype(pytk_globals::{name})>("{name}", offsetof(pytk_globals, {name}))'
        for name in signature.names
    )
    return f"""#include <pytk/bind.cuh>
#include <pytk/{header}>
using pytk_template = {template};
using pytk_globals = pytk_template::layout::globals;
extern "C" __device__ const auto pytk_description = pytk::describe_bound<pytk_template, pytk::{under}>(
{members});"""


def _read_grid(grid: Any) -> tuple[int, ...]:
    try:
        blocks = [operator.index(count) for count in (grid if isinstance(grid, Sequence) else [grid])]
    except TypeError:
        raise TypeError(f"grid must give an int or up to three; got {grid!r}") from None
    if not 0 < len(blocks) <= 3 or not all(
        0 < n <= most for n, most in zip(blocks, _GRID_LIMITS, strict=False)
    ):
        raise ValueError(
            f"grid must give up to three counts of blocks, from 1 to {_GRID_LIMITS}; got {grid!r}"
        )
    return (*blocks, 1, 1)[:3]


class Kernel:
    """A compiled template. Call it with its signature's arguments; it returns the output, or a tuple of them.

    An output that is left out is allocated. `log` holds the compiler's report.
    """

    __module__ = "pytk"

    def __init__(self, source: Source, signature: Signature, grid: Grid) -> None:
        self._name, self._signature = source.name, signature
        self._grid = grid if grid is None or callable(grid) else _read_grid(grid)
        self._unit, self.log = dispatch.load_unit(source)
        self._types = self._unit.member_types()
        for argument, kind in zip(signature.arguments, self._types, strict=True):
            if not isinstance(kind, torch.dtype) and (
                argument.dims is not None or argument in signature.outputs
            ):
                raise ValueError(
                    f"{argument.name} is a scalar in globals, so it has no sizes and is no output"
                )
        self._key = dispatch.register(self._run)

    def __repr__(self) -> str:
        return f"Kernel({self._name}: {self._signature})"

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        values = self._signature.bind(args, kwargs)
        count = len(self._signature.inputs)
        for index, (argument, kind) in enumerate(zip(self._signature.arguments, self._types, strict=True)):
            if values[index] is None:
                values[index] = self._allocate(argument, kind, values)
            elif isinstance(kind, torch.dtype):
                if not isinstance(values[index], torch.Tensor):
                    raise TypeError(
                        f"{argument.name} must be a torch.Tensor; got {type(values[index]).__name__}"
                    )
            else:
                values[index] = _scalar(argument.name, values[index])
        dispatch.call(self._key, self._name, values[:count], values[count:])
        return values[-1] if len(values) == count + 1 else tuple(values[count:])

    def _allocate(self, output: Argument, dtype: Any, values: list[Any]) -> torch.Tensor:
        sizes = self._signature.sizes(values)
        given = [value for value in values if isinstance(value, torch.Tensor)]
        if (
            not given
            or output.dims is None
            or any(isinstance(d, str) and d not in sizes for d in output.dims)
        ):
            raise TypeError(f"{output.name} must be passed, since the other arguments do not give its shape")
        return given[0].new_empty([sizes[d] if isinstance(d, str) else d for d in output.dims], dtype=dtype)

    def _run(self, *values: Any) -> None:
        sizes, count, grid = self._signature.sizes(values), len(self._signature.inputs), self._grid
        if callable(grid):
            grid = _read_grid(grid(sizes)) if any(output.numel() for output in values[count:]) else None
        self._unit.run_bound(values, count, grid)


def _scalar(name: str, value: Any) -> Any:
    """NumPy's numbers become Python's. The binding checks the rest against the member's type."""
    if isinstance(value, (int, float, torch.SymInt, torch.SymFloat)):
        return value
    if isinstance(value, Real) or type(value).__name__ in ("bool", "bool_"):
        return (
            int(value)
            if isinstance(value, Integral)
            else float(value)
            if isinstance(value, Real)
            else bool(value)
        )
    raise TypeError(f"{name} is a scalar in globals, so it must be a number; got {type(value).__name__}")


def load_kernel(
    source: str | os.PathLike[str],
    template: str,
    signature: str,
    *,
    multiple_of: Mapping[str, int] | None = None,
    grid: Grid = None,
    include_dirs: Iterable[str | os.PathLike[str]] = (),
    driver: str = "thunderkittens",
) -> Kernel:
    """Compiles a ThunderKittens load-compute-finish template, or takes it from the cache. It needs no GPU.

    Args:
        source: a file's path, or CUDA text.
        template: the C++ type that holds the layout and the hooks, such as "matmul<128, 256>".
        signature: every member of the layout's `globals`, such as "A[M, K], B[N, K], alpha -> C[M, N]". Those
            after the arrow are written. Sizes of one name must agree in each call.
        multiple_of: what named sizes must be multiples of, such as `{"M": 128}`.
        grid: the blocks along x, or along x, y and z, or a function from the dict of named sizes to either.
            By default the grid is persistent: `NUM_BLOCKS` for each SM.
        include_dirs: where to look for headers, after the file's own folder.
        driver: "overlap" runs the hooks under pytk's driver, whose warpgroups do not wait for each other.
    """
    if not isinstance(template, str):
        raise TypeError(f"template must be a str; got {type(template).__name__}")
    if not re.fullmatch(r"[A-Za-z_:][\w:]*(<[\w:<>, +*-]*>)?", template, re.ASCII):
        raise ValueError(f"template must be the name of a C++ type, such as 'matmul<128>'; got {template!r}")
    arguments = Signature(signature, multiple_of)
    listed = [include_dirs] if isinstance(include_dirs, str | os.PathLike) else include_dirs
    folders = tuple(Path(folder).expanduser().absolute() for folder in listed)
    if missing := [folder for folder in folders if not folder.is_dir()]:
        raise FileNotFoundError(f"include_dirs has {str(missing[0])!r}, which is not a folder")
    if not isinstance(source, str | os.PathLike):
        raise TypeError(f"source must be a path or CUDA text; got {type(source).__name__}")
    appendix = _appendix(template, arguments, driver)
    is_text = isinstance(source, str) and re.search(r"[\n{]|^\s*#", source) and not os.path.isfile(source)
    if is_text:
        return Kernel(Source(template, str(source), "<string>", folders, appendix), arguments, grid)
    return Kernel(Source.read(template, Path(source).expanduser(), folders, appendix), arguments, grid)
