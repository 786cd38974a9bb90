"""Times the planner's candidates on a GPU, to check the cost model or to feed fit_cost_model.py.

    python tools/sweep_configs.py e4m3 16,4096,4096 600,6144,4096
    python tools/sweep_configs.py bf16 --draw 100 --seed 1 --append tools/timings/fit.jsonl

For each shape it prints the planner's choice, the fastest candidate and the ratio between them.
"""

import argparse
import random
from datetime import date
from pathlib import Path

import torch
from timed_calls import KINDS, Timed, make_call, short_name

import pytk._C as _C
from pytk._ops.run import repacked
from pytk._timing.candidates import input_sets, likeliest, time_configs

# Larger problems take long to time, and the same few tiles suit them all.
MOST_MULTIPLY_ADDS = 1e12


def drawn_shapes(count: int, seed: str) -> list[str]:
    """M is log-uniform. N and K are uniform in every third shape, and otherwise log-uniform from 512."""
    rng = random.Random(seed)
    shapes: list[str] = []
    while len(shapes) < count:
        m = round(8192 ** rng.random())
        n, k = (
            128 * (round(4 * 64 ** rng.random()) if len(shapes) % 3 else rng.randint(8, 256)) for _ in "nk"
        )
        if m * n * k <= MOST_MULTIPLY_ADDS:
            shapes.append(f"{m},{n},{k}")
    return shapes


def time_shape(kind: str, shape: str, most: int) -> Timed:
    """The `most` best-predicted configs, in the planner's order."""
    call = repacked(make_call(kind, shape, "cuda"))
    configs = likeliest(_C._CheckedGemm(call).configs(), most)
    times = time_configs(input_sets(call), configs)
    microseconds = {short_name(config): float(f"{t:.4g}") for config, t in zip(configs, times, strict=True)}
    return Timed(torch.cuda.get_device_name(), kind, shape, microseconds, str(date.today()))


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("kind", choices=KINDS)
    parser.add_argument(
        "shapes", nargs="*", help="M,N,K, or M,N,K,G for G uneven groups of M rows on average"
    )
    parser.add_argument("--draw", type=int, default=0, help="adds so many random shapes")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--most", type=int, default=32, help="candidates to time for each shape")
    parser.add_argument("--append", type=Path, help="a file that takes a line of JSON for each shape")
    arguments = parser.parse_args()
    for shape in arguments.shapes + drawn_shapes(arguments.draw, f"{arguments.kind} {arguments.seed}"):
        timed = time_shape(arguments.kind, shape, arguments.most)
        times = timed.microseconds
        chosen, best = next(iter(times)), min(times, key=times.__getitem__)
        print(
            f"{shape}: {chosen} {times[chosen]:.1f} us; best {best} {times[best]:.1f} us;",
            f"{times[best] / times[chosen]:.2f}",
        )
        if arguments.append:
            with arguments.append.open("a") as file:
                print(timed.as_line(), file=file)


if __name__ == "__main__":
    main()
