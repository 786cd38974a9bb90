"""A checked plan in the kernels' terms, and its source.

The kernels compute out = x @ w.T with row-major out. That is D = A @ B, or for a column-major D,
D.T = B.T @ A.T. Emitted sources rely on these rules, so they are part of format 1.
"""

from dataclasses import dataclass, fields

import torch

from pytk._build.shapes import Shape
from pytk._plan.expression import Epilogue

TYPE_NAMES = {
    torch.float8_e4m3fn: "e4m3",
    torch.float8_e5m2: "e5m2",
    torch.int8: "int8",
    torch.float16: "fp16",
    torch.bfloat16: "bf16",
    torch.float32: "fp32",
    torch.int32: "int32",
}


@dataclass(frozen=True)
class Design:
    a: torch.dtype
    b: torch.dtype
    accumulator: torch.dtype
    c: torch.dtype
    d: torch.dtype
    column_major_d: bool
    transposed: bool  # x is B.T and w is A
    w_transposed: bool  # w's rows are not contiguous, and wgmma reads it that way
    promoted: bool
    epilogue: Epilogue
    shapes: tuple[Shape, ...]
    cluster: tuple[int, int, int] | None

    def source(self) -> str:
        x, w = (self.b, self.a) if self.transposed else (self.a, self.b)
        types = {"x": x, "w": w, "accumulator": self.accumulator, "c": self.c, "out": self.d}
        flags = {"w_transposed": self.w_transposed, "promoted": self.promoted, "gated": self.epilogue.gated}
        constants = [f"DType {name} = DType::{TYPE_NAMES[dtype]}" for name, dtype in types.items()]
        constants += [f"bool {name} = {str(flag).lower()}" for name, flag in flags.items()]
        if self.d == torch.int32:
            head = "template <class T>\n  __device__ static T epilogue(T x)"
        else:
            parameters = "float gate, float up" if self.epilogue.gated else "float x"
            head = f"__device__ static float epilogue({parameters})"
        roles = "x is B.T, w is A and out is D.T" if self.transposed else "x is A, w is B.T and out is D"
        return "\n".join(
            [
                f"// out = epilogue(alpha * x @ w.T + beta * c), where {roles}.",
                "#include <pytk/plan_v1.cuh>\n",
                "using namespace pytk::v1;\n",
                "struct plan {",
                *(f"  static constexpr {constant};" for constant in constants),
                f"\n  {head} {{ return {self.epilogue.cuda}; }}",
                "};\n",
                "// The planner picks one of these tilings for each call.",
                "PYTK_PLAN_V1(\n    plan,",
                ",\n".join(map(_tiling, self.shapes)) + ");\n",
            ]
        )


def _tiling(shape: Shape) -> str:
    settings = ", ".join(
        f".{field.name.removeprefix('tile_')} = {str(getattr(shape, field.name)).lower()}"
        for field in fields(shape)
        if getattr(shape, field.name) != field.default
    )
    return f"    Tiling{{{settings}}}"
