"""Show or clear the cache of compiled templates and plans, and of tuned calls."""

import argparse
import time

from pytk._jit import cache


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("action", nargs="?", choices=("list", "path", "clear"), default="list")


def run(arguments: argparse.Namespace) -> int:
    folder = cache.cache_folder()
    if arguments.action == "path":
        print(folder)
    elif arguments.action == "clear":
        print(f"removed {cache.clear()} entries from {folder}")
    else:
        built = sorted(
            (path.stat().st_mtime, path.stat().st_size, name) for path, name in cache.entries().items()
        )
        for when, size, name in built:
            print(f"{time.strftime('%Y-%m-%d %H:%M', time.localtime(when))}  {size / 1e6:6.2f} MB  {name}")
        total = sum(size for _, size, _ in built) / 1e6
        print(f"{len(built)} entries, {total:.1f} MB, in {folder} ({cache.VARIABLE} moves it)")
    return 0
