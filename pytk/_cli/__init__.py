"""`python -m pytk`. Each command's module has `add_arguments` and `run`."""

import argparse
from collections.abc import Sequence

from pytk._build.files import BuildError
from pytk._cli import bench, cache, doctor, emit, explain


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m pytk")
    commands = parser.add_subparsers(dest="command", required=True)
    modules = {"doctor": doctor, "explain": explain, "bench": bench, "emit": emit, "cache": cache}
    for name, module in modules.items():
        module.add_arguments(commands.add_parser(name, help=module.__doc__, description=module.__doc__))
    arguments = parser.parse_args(argv)
    try:
        return int(modules[arguments.command].run(arguments))
    except (TypeError, ValueError, OSError, BuildError) as error:
        parser.exit(2, f"{parser.prog} {arguments.command}: error: {error}\n")
