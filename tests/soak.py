"""Seeded random calls of every kind, against the float64 oracle and inside guard bands.

    python tests/soak.py --calls 10000

They cover types, shapes, views, scales, streams and graphs. `--first SEED --calls 1` repeats one.
"""

import argparse
import collections
import multiprocessing
import os
import random
import sys
import traceback
from functools import partial

import torch
from random_calls import check_gemm, check_grouped_gemm, check_quantize
from random_four_bit_calls import check_four_bit_grouped_gemm, check_four_bit_linear
from random_layer_calls import check_linear_steps, check_rms_norm
from random_moe_calls import check_moe, check_route
from random_nvfp4_calls import check_nvfp4_gemm, check_nvfp4_gemv
from tqdm import tqdm
from train_oracle import check_training

KINDS = [
    *[check_gemm] * 5,
    check_nvfp4_gemm,
    check_nvfp4_gemm,
    check_nvfp4_gemv,
    check_grouped_gemm,
    check_quantize,
    check_moe,
    check_moe,
    check_route,
    check_four_bit_linear,
    check_four_bit_linear,
    check_four_bit_grouped_gemm,
    check_linear_steps,
    check_linear_steps,
    check_rms_norm,
    check_training,
    check_training,
]


def check_seed(seed, device):
    torch.manual_seed(seed)
    KINDS[seed % len(KINDS)](random.Random(seed), device, limit=1100 if device == "cuda" else 300)


def failure_of(seed, device):
    torch.set_num_threads(1)
    try:
        check_seed(seed, device)
    except Exception:
        return seed, traceback.format_exc()
    return seed, None


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--calls", type=int, default=10_000)
    parser.add_argument("--first", type=int, default=0, help="the first seed")
    parser.add_argument("--jobs", type=int, default=min(len(os.sched_getaffinity(0)), 16))
    parser.add_argument("--device", choices=("cuda", "cpu"), default="cuda")
    arguments = parser.parse_args()
    if arguments.device == "cuda" and not torch.cuda.is_available():
        parser.error("there is no GPU; --device cpu soaks the plain-torch path")
    os.environ["OMP_NUM_THREADS"] = "1"
    seeds, passed = range(arguments.first, arguments.first + arguments.calls), collections.Counter()
    with multiprocessing.get_context("spawn").Pool(arguments.jobs) as pool:
        results = pool.imap_unordered(partial(failure_of, device=arguments.device), seeds, 10)
        for seed, failure in tqdm(results, total=len(seeds), mininterval=5):
            if failure:
                sys.exit(f"seed {seed} failed:\n{failure}")
            passed[KINDS[seed % len(KINDS)].__name__.removeprefix("check_")] += 1
    card = torch.cuda.get_device_name() if arguments.device == "cuda" else "the CPU"
    print(f"{passed.total()} calls on {card}, no mismatch: {dict(passed)}")


if __name__ == "__main__":
    main()
