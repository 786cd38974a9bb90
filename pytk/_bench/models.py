"""Shapes from real models, at token counts that no tile divides, and shapes drawn from a seed."""

import random

# (N, K). A name that ends in /8 is one shard of eight.
LAYERS = {
    "Llama-3-8B qkv": (6144, 4096),
    "Llama-3-8B gate and up": (28672, 4096),
    "Llama-3-8B down": (4096, 14336),
    "Llama-3-8B vocabulary": (128256, 4096),
    "Llama-3-70B qkv": (10240, 8192),
    "Llama-3-70B down": (8192, 28672),
    "Llama-3-70B qkv/8": (1280, 8192),
    "Llama-3-70B o/8": (8192, 1024),
    "Llama-3-70B gate and up/8": (7168, 8192),
    "Llama-3-70B down/8": (8192, 3584),
    "Qwen3-0.6B down": (1024, 3072),
    "Qwen3-0.6B vocabulary": (151936, 1024),
    "Qwen3-4B down": (2560, 9728),
    "Qwen3-32B down/8": (5120, 3200),
    "Qwen3-30B-A3B expert down": (2048, 768),
    "DeepSeek-V3 kv down": (576, 7168),
    "DeepSeek-V3 q up": (24576, 1536),
    "DeepSeek-V3 kv up": (32768, 512),
    "DeepSeek-V3 o": (7168, 16384),
    "DeepSeek-V3 dense down/8": (7168, 2304),
    "DeepSeek-V3 vocabulary/8": (16160, 7168),
}
TOKENS = (3, 48, 200, 600, 1500, 5000)
# Each layer takes every other count, so neighbours cover them all.
WIDE = [(m, n, k) for index, (n, k) in enumerate(LAYERS.values()) for m in TOKENS[(index + 1) % 2 :: 2]]


def unseen_shapes(seed: int) -> list[tuple[int, int, int]]:
    """M is log-uniform from 1 to 8192. N and K are multiples of 128 from 1024 to 32768."""
    rng = random.Random(seed)
    return sorted(
        (round(8192 ** rng.random()), 128 * rng.randint(8, 256), 128 * rng.randint(8, 256)) for _ in range(48)
    )
