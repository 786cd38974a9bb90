"""Times the planner's candidates on a GPU, to check the cost model or to feed fit_cost_model.py.

    python tools/sweep_configs.py e4m3 16,4096,4096 600,6144,4096 --json sweep.json

For each shape it prints the planner's choice, the fastest candidate and the ratio between them.
"""

import argparse
import copy
import json
from collections import Counter
from collections.abc import Sequence
from functools import partial
from pathlib import Path

import torch

import pytk
import pytk._C as _C
from pytk._bench import timer
from pytk._bench.contest import rotated
from pytk._bench.dense import E4M3, random_matrices
from pytk._bench.grouped import uneven_sizes
from pytk._bench.nvfp4 import Operand, nvfp4_bytes
from pytk._ops.call import Call, call_of

KINDS = {
    "e4m3": E4M3,
    "fast": E4M3,
    "block": E4M3,
    "fp16": torch.float16,
    "bf16": torch.bfloat16,
    "int8": torch.int8,
}
NVFP4_KINDS = ("nvfp4", "nvfp4-both")


def _nvfp4_call(packs_x: bool, x: Operand, w: Operand) -> Call:
    """A bf16 x meets prepacked weights, and a packed x meets the standard layout."""
    out = w.codes.new_empty(len(x.codes), len(w.codes), dtype=torch.bfloat16)
    call = partial(call_of, pytk.nvfp4_gemm, out=out, global_scale=w.global_scale)
    if packs_x:
        return call(x.codes, w.codes, x_scale=x.scale, w_scale=w.scale)
    return call(x.values().bfloat16(), pytk.pack_nvfp4(w.codes, w.scale))


def _dense_call(kind: str, x: torch.Tensor, w: torch.Tensor, groups: int) -> Call:
    (m, k), n = x.shape, len(w) // max(groups, 1)
    call: Call = {
        "x": x,
        "w": w,
        "out": x.new_empty(m, n, dtype=torch.bfloat16),
        "fast_accum": kind == "fast",
    }
    if groups:
        offsets = torch.tensor(uneven_sizes(groups, m // groups)).cumsum(0).to(x.device, torch.int32)
        call |= {"w": w.view(groups, n, k), "offsets": offsets}
    scale = partial(torch.rand, device=x.device)
    if kind == "block":
        blocks = *call["w"].shape[:-2], -(-n // 128), -(-k // 128)
        return call | {"x_scale": scale(-(-k // 128), m).T, "w_scale": scale(blocks)}
    return call | {"x_scale": scale(()), "w_scale": scale(())} if x.element_size() == 1 else call


def calls_for(kind: str, m: int, n: int, k: int, groups: int = 0) -> list[Call]:
    """One for each input set. With groups, m is their mean number of rows."""
    if kind in NVFP4_KINDS:
        call = _nvfp4_call(kind == "nvfp4-both", Operand.random(m, k), Operand.random(n, k))
        count = min(200, timer.sets_to_rotate(call["x"].nbytes + nvfp4_bytes(n * k)))
        return [copy.deepcopy(call) for _ in range(count)]
    dtype, heights = KINDS[kind], (m * max(groups, 1), n * max(groups, 1))
    count = min(200, timer.sets_to_rotate(sum(heights) * k * dtype.itemsize))
    xs, ws = (random_matrices(count, rows, k, dtype) for rows in heights)
    return [_dense_call(kind, x, w, groups) for x, w in zip(xs, ws, strict=True)]


def modelled_call(kind: str, m: int, n: int, k: int, groups: int = 0) -> Call:
    """One of those calls on meta tensors, which is enough to plan it."""
    empty = partial(torch.empty, device="meta")
    if kind in NVFP4_KINDS:
        coded = (
            Operand(empty(rows, k // 2, dtype=torch.uint8), empty(rows, k // 16, dtype=E4M3), empty(()))
            for rows in (m, n)
        )
        return _nvfp4_call(kind == "nvfp4-both", *coded)
    x, w = (empty(rows * max(groups, 1), k, dtype=KINDS[kind]) for rows in (m, n))
    return _dense_call(kind, x, w, groups)


def config_name(config: "_C._Config") -> str:
    return "{} {}x{}x{}".format(config.kernel, *config.cluster)


def likeliest(configs: list["_C._Config"], most: int) -> list["_C._Config"]:
    """Of those that differ only in the size of their cluster, two stand for the rest."""
    seen: Counter[tuple[str, int, bool]] = Counter()
    # The small-M families' predictions are only lower bounds.
    picked, best_fitted = [], next(config for config in configs if config.family == "wgmma").microseconds
    for config in configs:
        m, n, k = config.cluster
        kind = config.kernel, min(m * n, 3), k > 1
        seen[kind] += 1
        if seen[kind] <= 2 and config.microseconds < 1.4 * best_fitted:
            picked.append(config)
    return picked[:most]


def time_candidates(calls: Sequence[Call], most: int) -> dict[str, float]:
    """Microseconds for the `most` best-predicted configs, in the planner's order."""
    checked = _C._CheckedGemm(calls[0])
    configs, chosen = likeliest(checked.configs(), most), checked.choice()
    ways: dict[str, _C._Config | _C._Launches] = (
        {f"tail launch at {chosen.tail_origin}": chosen} if chosen.tail else {}
    )
    ways |= {config_name(config): config for config in configs}
    contestants = {
        name: rotated(_C._launch_gemm, [(call, way) for call in calls]) for name, way in ways.items()
    }
    expected = configs[-1].microseconds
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
