"""pytk.GemmPlan, and the checks that refuse an impossible one."""

import keyword
import os
import sys
from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass, fields, replace
from numbers import Integral
from pathlib import Path
from typing import Any

import torch

import pytk._C as _C
from pytk._build.shapes import Shape
from pytk._jit.source import Source
from pytk._ops.checks import check_type
from pytk._plan import tiling
from pytk._plan.design import TYPE_NAMES, Design
from pytk._plan.expression import Epilogue
from pytk._plan.module import GemmModule
from pytk._plan.package import write_package

_FP8 = (torch.float8_e4m3fn, torch.float8_e5m2)
_INPUT_TYPES = (*_FP8, torch.float16, torch.bfloat16, torch.int8)
_TAKEN_NAMES = {"pytk", "torch", "numpy", "setup", "build", *sys.stdlib_module_names}


def _check_name(name: object) -> None:
    if not (isinstance(name, str) and name.isascii() and name.isidentifier()) or keyword.iskeyword(name):
        raise ValueError(f"name must be an ASCII Python identifier, since it names a module; got {name!r}")
    if name in _TAKEN_NAMES or name.startswith("__") or not name.strip("_") or len(name) > 100:
        raise ValueError(f"name {name!r} is reserved, or is over 100 characters; choose another")


def _sizes(name: str, given: Any) -> tuple[int, ...] | None:
    if given is None:
        return None
    if not (isinstance(given, Sequence) and len(given) in (2, 3)) or not all(
        isinstance(size, Integral) and not isinstance(size, bool) and int(size) > 0 for size in given
    ):
        raise ValueError(f"{name} must be (M, N) or (M, N, K) in positive ints, or None; got {given!r}")
    return tuple(map(int, given))


@dataclass(frozen=True, repr=False)
class GemmPlan:
    """`D = epilogue(alpha * A @ B + beta * C)`, with A `[M, K]` and B `[K, N]`.

    Args:
        a_dtype, b_dtype: e4m3 or e5m2 in any pairing, or both fp16, bf16 or int8. B's defaults to A's.
        accumulator_dtype: fp32, or int32 for int8. fp16 rounds the finished fp32 sum.
        c_dtype, d_dtype: any input type, fp32 or int32. Each defaults to the other, or as in `pytk.gemm`.
        a_layout, b_layout, c_layout, d_layout: "row" or "column": what runs with no copy, and how D is
            allocated. The default for B is that of `weight.T`. C's and D's default to each other, or "row".
        epilogue: "relu", "gelu", "gelu_tanh", "silu", "swiglu", or a Python expression in `x`. With "swiglu",
            or an expression in `gate` and `up`, those are the first and second halves of the N columns.
        fast_accum: skip FP8's promotion to fp32.
        tile, cluster: `(M, N)` or `(M, N, K)`. Like `stages`, they are left to the planner if None.
        name: of the module.
    """

    __module__ = "pytk"

    a_dtype: torch.dtype
    b_dtype: torch.dtype | None = None
    _: KW_ONLY
    accumulator_dtype: torch.dtype | None = None
    c_dtype: torch.dtype | None = None
    d_dtype: torch.dtype | None = None
    a_layout: str = "row"
    b_layout: str = "column"
    c_layout: str | None = None
    d_layout: str | None = None
    epilogue: str | None = None
    fast_accum: bool = False
    tile: Sequence[int] | None = None
    cluster: Sequence[int] | None = None
    stages: int | None = None
    name: str = "pytk_gemm"

    def __post_init__(self) -> None:
        _check_name(self.name)
        check_type("a_dtype", self.a_dtype, _INPUT_TYPES)
        for name in ("c_dtype", "d_dtype"):
            check_type(name, _first(getattr(self, name), torch.float32), tuple(TYPE_NAMES))
        d_dtype = _first(self.d_dtype, self.c_dtype, _C._default_out_dtype(self.a_dtype, False))
        d_layout = _first(self.d_layout, self.c_layout, "row")
        completed = {
            "b_dtype": _first(self.b_dtype, self.a_dtype),
            "accumulator_dtype": _first(self.accumulator_dtype, self._accumulators()[0]),
            "c_dtype": _first(self.c_dtype, d_dtype),
            "d_dtype": d_dtype,
            "c_layout": _first(self.c_layout, d_layout),
            "d_layout": d_layout,
            "tile": _sizes("tile", self.tile),
            "cluster": _sizes("cluster", self.cluster),
        }
        for name, value in completed.items():
            object.__setattr__(self, name, value)
        self._check_types_and_layouts()
        self._design()

    def __repr__(self) -> str:
        return f"GemmPlan({', '.join(self._arguments())})"

    @property
    def source(self) -> str:
        """The CUDA text that `build` compiles and `emit` writes."""
        return self._design().source()

    def build(self, source: str | os.PathLike[str] | None = None) -> GemmModule:
        """Compiles the plan, or takes it from the cache, and loads it. It needs no GPU.

        `source` is an emitted copy of the plan's CUDA file, to compile in its place.
        """
        design = self._design()
        own = Source(self.name, design.source(), f"<plan {self.name}>")
        chosen = own if source is None else Source.read(self.name, Path(source))
        return GemmModule(design, replace(chosen, most_parts=len(design.shapes)))

    def emit(self, folder: str | os.PathLike[str], *, overwrite: bool = False) -> Path:
        """Writes a package that pip can install, and returns its folder. It needs no GPU and no compiler.

        Files from an earlier `emit` are replaced. One that was edited, or came from elsewhere, is an error
        unless `overwrite` is set.
        """
        return write_package(Path(folder).expanduser(), self.name, self._arguments(), self.source, overwrite)

    def _arguments(self) -> list[str]:
        values = {field.name: getattr(self, field.name) for field in fields(self)}
        return [f"{name}={value!r}" for name, value in values.items() if value is not None]

    def _accumulators(self) -> tuple[torch.dtype, ...]:
        if self.a_dtype == torch.int8:
            return (torch.int32,)
        return (torch.float32,) if self.a_dtype == torch.bfloat16 else (torch.float32, torch.float16)

    def _check_types_and_layouts(self) -> None:
        partners = _FP8 if self.a_dtype in _FP8 else (self.a_dtype,)
        check_type(f"with an A of {self.a_dtype}, b_dtype", self.b_dtype, partners)
        check_type(
            f"with an A of {self.a_dtype}, accumulator_dtype", self.accumulator_dtype, self._accumulators()
        )
        if self.d_dtype == torch.int32 and self.a_dtype != torch.int8:
            raise TypeError(f"d_dtype is torch.int32, which holds exact sums of int8; A is {self.a_dtype}")
        for name in ("a_layout", "b_layout", "c_layout", "d_layout"):
            if getattr(self, name) not in ("row", "column"):
                raise ValueError(f"{name} must be 'row' or 'column'; got {getattr(self, name)!r}")
        if not isinstance(self.fast_accum, bool):
            raise TypeError(f"fast_accum must be True or False; got {self.fast_accum!r}")

    def _design(self) -> Design:
        assert self.b_dtype and self.accumulator_dtype and self.c_dtype and self.d_dtype
        epilogue = Epilogue(self.epilogue)
        if self.d_dtype == torch.int32 and epilogue.cuda not in ("x", "relu(x)"):
            raise ValueError(
                "an int32 D is exact, so its epilogue must be None or 'relu'; use a float d_dtype"
            )
        # Only w's rows can be interleaved for a gate.
        transposed = self.d_layout == "column" and not epilogue.gated
        order = slice(None, None, -1 if transposed else 1)
        tile = self.tile and (*self.tile[:2][order], *self.tile[2:])
        w_is_k_major = self.a_layout == "row" if transposed else self.b_layout == "column"
        needs = tiling.Needs(
            TYPE_NAMES[self.a_dtype],
            self.a_dtype.itemsize,
            promoted=self.a_dtype in _FP8 and not self.fast_accum,
            w_transposed=self.a_dtype.itemsize == 2
            and not (w_is_k_major or epilogue.gated or (tile and tile[1] % 64)),
            gated=epilogue.gated,
        )
        cluster = self._checked_cluster()
        return Design(
            *(self.a_dtype, self.b_dtype, self.accumulator_dtype, self.c_dtype, self.d_dtype),
            column_major_d=self.d_layout == "column",
            transposed=transposed,
            w_transposed=needs.w_transposed,
            promoted=needs.promoted,
            epilogue=epilogue,
            shapes=tuple(self._shapes(needs, tile)),
            cluster=cluster and (cluster[1], cluster[0], cluster[2]) if transposed else cluster,
        )

    def _shapes(self, needs: tiling.Needs, tile: Sequence[int] | None) -> list[Shape]:
        tiling.check_stages(self.stages)
        if tile is None:
            return tiling.for_planner(needs, self.stages)
        try:
            return [tiling.for_tile(needs, tile[0], tile[1], tile[2] if len(tile) > 2 else None, self.stages)]
        except ValueError as fault:
            raise ValueError(f"tile {self.tile} is impossible: {fault}") from None

    def _checked_cluster(self) -> tuple[int, int, int] | None:
        if self.cluster is None:
            return None
        m, n, k = (*self.cluster, 1)[:3]
        if max(m, n, k) != m * n * k or max(m, n) > 2 or k > 8:
            raise ValueError(
                f"cluster {self.cluster} is impossible: it is two blocks along M, or two along N, "
                "or up to eight along K"
            )
        return m, n, k


def _first(*choices: Any) -> Any:
    return next(choice for choice in choices if choice is not None)
