"""cutlass.op.Gemm."""

import contextlib
import dataclasses
from collections.abc import Mapping, Sequence
from numbers import Real
from typing import Any

import numpy as np
import torch

from pytk import GemmModule, GemmPlan
from pytk.compat.cutlass import epilogue
from pytk.compat.cutlass._types import LayoutType, OpcodeClass, check_cc, torch_dtype

__all__ = ["Gemm"]


@dataclasses.dataclass(frozen=True)
class TileDescription:
    threadblock_shape: Sequence[int] | None = None
    cluster_shape: Sequence[int] | None = None
    stages: int | None = None
    # Taken and not used: on Hopper the tile decides the warps.
    warp_count: Sequence[int] | None = None


@dataclasses.dataclass(frozen=True)
class GemmArguments:
    D: Any
    _stream: torch.cuda.Stream | None

    def sync(self) -> None:
        if self._stream is not None:
            self._stream.synchronize()


def _layout_of(tensor: Any) -> LayoutType:
    by_columns = (
        isinstance(tensor, np.ndarray) and tensor.flags.f_contiguous and not tensor.flags.c_contiguous
    )
    return LayoutType.ColumnMajor if by_columns else LayoutType.RowMajor


def _describe(
    name: str, tensor: Any, element: Any, layout: Any, defaults: tuple[Any, Any]
) -> tuple[Any, Any]:
    """An operand's torch dtype and layout, from its tensor, its own arguments or the shared ones."""
    if tensor is not None:
        if element is not None or layout is not None:
            raise ValueError(f"{name} is given, so element_{name} and layout_{name} must be None")
        if not isinstance(tensor, torch.Tensor | np.ndarray):
            raise TypeError(f"{name} must be a torch.Tensor or a NumPy array; got {type(tensor).__name__}")
        return torch_dtype(name, tensor.dtype), _layout_of(tensor).value
    element, layout = (
        own if own is not None else shared for own, shared in zip((element, layout), defaults, strict=True)
    )
    if element is None:
        raise ValueError(f"{name} has no type: pass {name}, element_{name} or element")
    if not isinstance(layout, LayoutType):
        raise ValueError(f"{name} needs a LayoutType: pass {name}, layout_{name} or layout; got {layout!r}")
    return torch_dtype(f"element_{name}", element), layout.value


class Gemm:
    """`D = activation(alpha * A @ B + beta * C)`, with the arguments of CUTLASS's `op.Gemm`."""

    # Setting anything else would otherwise be ignored in silence.
    __slots__ = ("A", "B", "C", "D", "_modules", "_plan", "alpha", "beta")
    cc = current_cc = 90

    def __init__(
        self, A: Any = None, B: Any = None, C: Any = None, D: Any = None,
        alpha: float = 1.0, beta: float = 0.0,
        element_accumulator: Any = None, element: Any = None, layout: Any = None,
        element_A: Any = None, element_B: Any = None, element_C: Any = None, element_D: Any = None,
        layout_A: Any = None, layout_B: Any = None, layout_C: Any = None,
        cc: int | None = None, kernel_cc: int | None = None,
    ) -> None:  # fmt: skip
        check_cc("cc", cc)
        check_cc("kernel_cc", kernel_cc)
        a_dtype, a_layout = _describe("A", A, element_A, layout_A, (element, layout))
        b_dtype, b_layout = _describe("B", B, element_B, layout_B, (element, layout))
        c_dtype, c_layout = _describe("C", C, element_C, layout_C, (element, layout))
        d_dtype, d_layout = _describe("D", D, element_D, None, (element, LayoutType(c_layout)))
        accumulator = (
            None if element_accumulator is None else torch_dtype("element_accumulator", element_accumulator)
        )
        self._plan = GemmPlan(
            a_dtype, b_dtype, accumulator_dtype=accumulator, c_dtype=c_dtype, d_dtype=d_dtype,
            a_layout=a_layout, b_layout=b_layout, c_layout=c_layout, d_layout=d_layout,
        )  # fmt: skip
        self.A, self.B, self.C, self.D, self.alpha, self.beta = A, B, C, D, alpha, beta
        self._modules: dict[GemmPlan, GemmModule] = {}

    @property
    def activation(self) -> str:
        return self._plan.epilogue or epilogue.identity

    @activation.setter
    def activation(self, activation: str | tuple[Any, ...]) -> None:
        function, *arguments = activation if isinstance(activation, tuple) and activation else (activation,)
        if function in ("identity", "hardswish", "sigmoid", "tanh", "leaky_relu"):
            function = getattr(epilogue, function)
        if function == epilogue.leaky_relu:
            if len(arguments) != 1 or not isinstance(arguments[0], Real):
                raise ValueError("leaky_relu needs its slope: set activation to (leaky_relu, slope)")
            function = epilogue.leaky_relu.format(float(arguments[0]))
        elif arguments:
            raise ValueError(f"activation {function!r} takes no argument; got {arguments}")
        self._plan = dataclasses.replace(self._plan, epilogue=function)

    def activations(self) -> list[str]:
        return epilogue.get_activations()

    @property
    def opclass(self) -> OpcodeClass:
        return OpcodeClass.TensorOp

    @opclass.setter
    def opclass(self, opclass: OpcodeClass) -> None:
        if opclass != OpcodeClass.TensorOp:
            raise ValueError(f"opclass is {opclass}, but pytk's kernels all use the tensor cores")

    @property
    def tile_description(self) -> TileDescription:
        return TileDescription(self._plan.tile, self._plan.cluster, self._plan.stages)

    @tile_description.setter
    def tile_description(self, description: TileDescription | Mapping[str, Any] | None) -> None:
        self._plan = self._with_tile(description or TileDescription())

    def _with_tile(self, given: TileDescription | Mapping[str, Any]) -> GemmPlan:
        known = [field.name for field in dataclasses.fields(TileDescription)]
        if isinstance(given, Mapping) and (absent := [key for key in given if key not in known]):
            raise ValueError(
                f"tile_description has {absent[0]!r}, which is absent in pytk; it takes {', '.join(known)}"
            )
        tile = dataclasses.replace(self.tile_description, **given) if isinstance(given, Mapping) else given
        # To CUTLASS, 0 stages means as many as fit.
        settings = {
            "tile": tile.threadblock_shape,
            "cluster": tile.cluster_shape,
            "stages": tile.stages or None,
        }
        return dataclasses.replace(self._plan, **settings)  # type: ignore[arg-type]

    def tile_descriptions(self) -> list[TileDescription]:
        tile_k, possible = 128 // self._plan.a_dtype.itemsize, []
        for m in (128, 64):
            for n in (256, 128, 64):
                with contextlib.suppress(ValueError):
                    self._with_tile(description := TileDescription((m, n, tile_k)))
                    possible.append(description)
        return possible

    def construct(
        self, tile_description: Any = None,
        alignment_A: int | None = None, alignment_B: int | None = None, alignment_C: int | None = None,
    ) -> GemmPlan:  # fmt: skip
        """The uncompiled operation. Any alignment holds, since each call copies operands that need it."""
        if tile_description is not None:
            self.tile_description = tile_description
        return self._plan

    def compile(
        self, tile_description: Any = None,
        alignment_A: int | None = None, alignment_B: int | None = None, alignment_C: int | None = None,
        print_module: bool = False,
    ) -> GemmPlan:  # fmt: skip
        plan = self.construct(tile_description, alignment_A, alignment_B, alignment_C)
        if print_module:
            print(plan.source)
        if plan not in self._modules:
            self._modules[plan] = plan.build()
        return plan

    def run(
        self, A: Any = None, B: Any = None, C: Any = None, D: Any = None,
        alpha: float | None = None, beta: float | None = None, sync: bool = True, print_module: bool = False,
        visitor_args: Any = None, stream: Any = None,
    ) -> GemmArguments:  # fmt: skip
        """Writes into D. Anything left out is the constructor's. NumPy arrays go to the GPU and back."""
        if visitor_args is not None:
            raise ValueError(
                "visitor_args must be None: pytk has no epilogue visitors, but takes an expression"
            )
        given = {"A": A, "B": B, "C": C, "D": D, "alpha": alpha, "beta": beta}
        given = {name: getattr(self, name) if value is None else value for name, value in given.items()}
        if missing := [name for name in "ABD" if given[name] is None]:
            raise ValueError(f"{missing[0]} was passed neither to run nor to the constructor")
        module = self._modules[self.compile(print_module=print_module)]
        with _on_stream(stream, given["D"]):
            *operands, d = (_as_tensor(given[name]) for name in "ABCD")
            module.run(*operands, given["alpha"], given["beta"], out=d)  # type: ignore[misc]
            if isinstance(given["D"], np.ndarray):
                given["D"][...] = d.cpu().numpy()
            arguments = GemmArguments(given["D"], torch.cuda.current_stream(d.device) if d.is_cuda else None)
        if sync:
            arguments.sync()
        return arguments


def _as_tensor(operand: Any) -> Any:
    if not isinstance(operand, np.ndarray):
        return operand
    return torch.from_numpy(operand.copy("K")).to("cuda" if torch.cuda.is_available() else "cpu")


def _on_stream(stream: Any, d: Any) -> contextlib.AbstractContextManager[Any]:
    """Takes torch's streams and raw handles."""
    device = d.device if isinstance(d, torch.Tensor) else None
    if stream is None or not (device.type == "cuda" if device else torch.cuda.is_available()):
        return contextlib.nullcontext()
    if isinstance(stream, torch.cuda.Stream):
        return torch.cuda.stream(stream)
    # 0 is CUDA's default stream, but ExternalStream would take it as a request for a new one.
    handle = int(stream)
    return torch.cuda.stream(
        torch.cuda.ExternalStream(handle, device) if handle else torch.cuda.default_stream(device)
    )
