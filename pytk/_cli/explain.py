"""Show the kernel, tile and grid that an H100 would use for a shape. It needs no GPU."""

import argparse

import torch

import pytk
from pytk._cli.common import DTYPES, positive


def add_arguments(parser: argparse.ArgumentParser) -> None:
    for name in "MNK":
        parser.add_argument(name, type=positive)
    parser.add_argument(
        "--dtype", choices=list(DTYPES)[:5], default="e4m3", help="of x and w (default: e4m3)"
    )
    parser.add_argument("--out-dtype", choices=DTYPES)
    parser.add_argument("--fast-accum", action="store_true")
    parser.add_argument("--batch-invariant", action="store_true")
    parser.add_argument("--max-sms", type=positive)


def run(arguments: argparse.Namespace) -> int:
    dtype = DTYPES[arguments.dtype]
    x, w = (torch.empty(rows, arguments.K, dtype=dtype, device="meta") for rows in (arguments.M, arguments.N))
    options = {name: getattr(arguments, name) for name in ("fast_accum", "batch_invariant", "max_sms")}
    print(pytk.explain(pytk.gemm, x, w, out_dtype=DTYPES.get(arguments.out_dtype), **options))
    return 0
