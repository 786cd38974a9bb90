"""Times the planner's candidates on a GPU, to check the cost model or to feed fit_cost_model.py.

    python tools/sweep_configs.py e4m3 16,4096,4096 600,6144,4096 --json sweep.json

For each shape it prints the planner's choice, the fastest candidate and the ratio between them.
"""

import argparse
import copy
import json
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

import pytk
import pytk._C as _C
from pytk._bench import timer
from pytk._bench.contest import rotated
from pytk._bench.dense import E4M3, random_matrices
from pytk._bench.grouped import uneven_sizes
from pytk._bench.nvfp4 import Operand, nvfp4_bytes
from pytk._ops.call import GemmCall
from pytk._ops.nvfp4.gemm import gemm_call

KINDS = {
    "e4m3": E4M3,
    "fast": E4M3,
    "block": E4M3,
    "fp16": torch.float16,
    "bf16": torch.bfloat16,
    "int8": torch.int8,
}
NVFP4_KINDS = ("nvfp4", "nvfp4-both")


def _nvfp4_calls(packs_x: bool, m: int, n: int, k: int) -> list[GemmCall]:
    """A bf16 x meets prepacked weights, and a packed x meets the standard layout."""
    x, w = Operand.random(m, k), Operand.random(n, k)
    out = w.codes.new_empty(m, n, dtype=torch.bfloat16)
    operands: tuple[Any, Any, Any, Any, Any] = (x.codes, w.codes, out, w.scale, x.scale)
    if not packs_x:
        operands = (x.values().bfloat16(), pytk.pack_nvfp4(w.codes, w.scale), out, None, None)
    call = GemmCall(*gemm_call(*operands, w.global_scale, None, None, False, None))
    count = min(200, timer.sets_to_rotate(call.x.nbytes + nvfp4_bytes(n * k)))
    return [copy.deepcopy(call) for _ in range(count)]


def calls_for(kind: str, m: int, n: int, k: int, groups: int = 0) -> list[GemmCall]:
    """One for each input set. With groups, m is their mean number of rows."""
    if kind in NVFP4_KINDS:
        return _nvfp4_calls(kind == "nvfp4-both", m, n, k)
    dtype, matrices = KINDS[kind], max(groups, 1)
    leading, offsets = (
        ((groups,), torch.tensor(uneven_sizes(groups, m)).cumsum(0).int().cuda()) if groups else ((), None)
    )
    m *= matrices
    x_scale, w_scale = torch.rand((), device="cuda"), torch.rand((), device="cuda")
    if kind == "block":
        x_scale = torch.rand(-(-k // 128), m, device="cuda").T
        w_scale = torch.rand(*leading, -(-n // 128), -(-k // 128), device="cuda")
    scales = (x_scale, w_scale) if dtype.itemsize == 1 else (None, None)
    count = min(200, timer.sets_to_rotate((m + matrices * n) * k * dtype.itemsize))
    return [
        GemmCall(
            x,
            w.view(*leading, n, k),
            x.new_empty(m, n, dtype=torch.bfloat16),
            x_scale=scales[0],
            w_scale=scales[1],
            fast_accum=kind == "fast",
            offsets=offsets,
        )
        for x, w in zip(
            random_matrices(count, m, k, dtype), random_matrices(count, matrices * n, k, dtype), strict=True
        )
    ]


def likeliest(configs: list["_C._Config"], most: int) -> list["_C._Config"]:
    """Of those that differ only in the size of their cluster, two stand for the rest."""
    seen: Counter[tuple[str, int, bool]] = Counter()
    picked = []
    for config in configs:
        m, n, k = config.cluster
        kind = config.kernel, min(m * n, 3), k > 1
        seen[kind] += 1
        if seen[kind] <= 2 and config.microseconds < 1.4 * configs[0].microseconds:
            picked.append(config)
    return picked[:most]


def time_candidates(calls: Sequence[GemmCall], most: int) -> dict[str, float]:
    """Microseconds for the `most` best-predicted configs, in the planner's order."""
    checked = _C._CheckedGemm(calls[0])
    configs, chosen = likeliest(checked.configs(), most), checked.ways()[0]
    ways: dict[str, _C._Config | _C._Launches] = {f"cut at {chosen.cut}": chosen} if chosen.rest else {}
    ways |= {"{} {}x{}x{}".format(config.kernel, *config.cluster): config for config in configs}
    contestants = {
        name: rotated(_C._launch_gemm, [(call, way) for call in calls]) for name, way in ways.items()
    }
    expected = configs[0].microseconds
    return timer.race(contestants, 2 * expected, rounds=1, rest=0.002 if expected < 30 else 0.008)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("kind", choices=[*KINDS, *NVFP4_KINDS])
    parser.add_argument(
        "shapes", nargs="+", help="M,N,K, or M,N,K,G for G uneven groups of M rows on average"
    )
    parser.add_argument("--most", type=int, default=44, help="candidates to time for each shape")
    parser.add_argument("--json", type=Path)
    arguments = parser.parse_args()
    results = {}
    for shape in arguments.shapes:
        times = results[shape] = time_candidates(
            calls_for(arguments.kind, *map(int, shape.split(","))), arguments.most
        )
        chosen, best = next(iter(times)), min(times, key=times.__getitem__)
        print(
            f"{shape}: {chosen} {times[chosen]:.1f} us; best {best} {times[best]:.1f} us;",
            f"{times[best] / times[chosen]:.2f}",
        )
    if arguments.json:
        sweep = {"card": torch.cuda.get_device_name(), "kind": arguments.kind, "microseconds": results}
        arguments.json.write_text(json.dumps(sweep, indent=1))


if __name__ == "__main__":
    main()
