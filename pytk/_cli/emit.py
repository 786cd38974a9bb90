"""Write a pip-installable package for a GEMM plan. It needs no GPU and no compiler."""

import argparse
from pathlib import Path

import pytk
from pytk._cli.common import DTYPES, positive


def _sizes(text: str) -> list[int]:
    return [positive(part) for part in text.replace("x", ",").split(",")]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("folder", type=Path)
    parser.add_argument("--name", default="pytk_gemm", help="of the module (default: %(default)s)")
    parser.add_argument("--a-dtype", "--dtype", choices=DTYPES, default="e4m3", help="default: %(default)s")
    for operand in ("b", "accumulator", "c", "d"):
        parser.add_argument(f"--{operand}-dtype", choices=DTYPES)
    for operand, default in {"a": "row", "b": "column", "c": None, "d": None}.items():
        parser.add_argument(f"--{operand}-layout", choices=("row", "column"), default=default)
    parser.add_argument("--epilogue", help="relu, gelu, gelu_tanh, silu, swiglu, or an expression in x")
    parser.add_argument("--fast-accum", action="store_true")
    parser.add_argument("--tile", type=_sizes, help="such as 128x256")
    parser.add_argument("--cluster", type=_sizes, help="such as 2x1")
    parser.add_argument("--stages", type=positive)
    parser.add_argument("--overwrite", action="store_true", help="replace edited or foreign files too")


def run(arguments: argparse.Namespace) -> int:
    settings = {
        name: DTYPES.get(value) if name.endswith("dtype") else value
        for name, value in vars(arguments).items()
        if name not in ("command", "folder", "overwrite")
    }
    folder = pytk.GemmPlan(**settings).emit(arguments.folder, overwrite=arguments.overwrite)  # type: ignore[arg-type]
    print(f"wrote the package {arguments.name} to {folder.absolute()}; pip can install that folder")
    return 0
