"""Time pytk against its peers; print tables and write JSON and a plot."""

import argparse
from pathlib import Path

from pytk._bench.run import run_suites
from pytk._bench.suites import select
from pytk._cli.common import positive, why_no_hopper
from pytk._timing import timer


def add_arguments(parser: argparse.ArgumentParser) -> None:
    names = ", ".join(suite.name for suite in select([]))
    parser.add_argument("suites", nargs="*", help=f"{names}; `large` means every large-*; all by default")
    parser.add_argument(
        "--out", type=Path, default=Path("bench-results"), help="folder (default: %(default)s)"
    )
    parser.add_argument(
        "--seed", type=int, default=0, help="of the unseen suites' shapes (default: %(default)s)"
    )
    parser.add_argument("--rounds", type=positive, default=timer.ROUNDS, help="default: %(default)s")


def run(arguments: argparse.Namespace) -> int:
    suites = select(arguments.suites, arguments.seed)
    if reason := why_no_hopper():
        raise ValueError(f"the benchmark needs an H100 or H200, and {reason}")
    run_suites(suites, arguments.out, arguments.rounds)
    return 0
