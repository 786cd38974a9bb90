"""Three CUTLASS emitter scripts whose output type is not C's. Only the import differs from CUTLASS's own.

It writes its packages into the folder that it is given, or into a temporary one.
"""

import sys
import tempfile
from pathlib import Path

import torch

import pytk
from pytk.compat import cutlass


def floats(element: torch.dtype, name: str, folder: Path) -> pytk.GemmModule | None:
    plan = cutlass.op.Gemm(
        element=element,
        element_accumulator=torch.float32,
        element_D=torch.float32,
        layout_A=cutlass.LayoutType.RowMajor,
        layout_B=cutlass.LayoutType.ColumnMajor,
        layout_C=cutlass.LayoutType.ColumnMajor,
    )
    return cutlass.emit.pytorch(plan.construct(), name=name, cc=plan.cc, jit=True, sourcedir=folder / name)


def integers(folder: Path) -> pytk.GemmModule | None:
    plan = cutlass.op.Gemm(
        element=cutlass.DataType.s8,
        element_accumulator=cutlass.DataType.s32,
        element_D=cutlass.DataType.s32,
        layout=cutlass.LayoutType.RowMajor,
    )
    return cutlass.emit.pytorch(plan.construct(), name="s8", cc=plan.cc, jit=True, sourcedir=folder / "s8")


def main(folder: Path) -> None:
    device = "cuda" if torch.cuda.is_available() else "cpu"
    a, b = (torch.randint(-1, 2, shape, device=device).double() for shape in ((129, 144), (144, 272)))
    modules = [
        (torch.float8_e4m3fn, floats(torch.float8_e4m3fn, "fp8", folder)),
        (torch.bfloat16, floats(torch.bfloat16, "bf16", folder)),
        (torch.int8, integers(folder)),
        (torch.int8, integers(folder)),  # a name can be used again
    ]
    for dtype, module in modules:
        assert module is not None
        d = module.run(a.to(dtype), b.to(dtype))
        torch.testing.assert_close(d.double(), a @ b, rtol=0, atol=0)
        print(f"{dtype} -> {d.dtype} on {device}: exact")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        main(Path(sys.argv[1] if len(sys.argv) > 1 else temporary))
