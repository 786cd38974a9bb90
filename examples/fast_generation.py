"""From a hub name to fast generation: quantised, fused, with a static cache, compiled and in a CUDA graph.

    python examples/fast_generation.py Qwen/Qwen3-8B --scheme fp8

It prints tokens a second for the model as it comes, for that model compiled, and for pytk's.
"""

import argparse
import time
from typing import Any

import torch
import transformers

import pytk


def tokens_a_second(
    model: Any, prompt: torch.Tensor, count: int, **options: Any
) -> tuple[float, torch.Tensor]:
    # The first run compiles, and the second records the graph.
    for _ in range(3):
        start = time.perf_counter()
        tokens = model.generate(
            prompt, min_new_tokens=count, max_new_tokens=count, do_sample=False, **options
        )
        tokens = tokens[0].cpu()  # which waits for the GPU
    return count / (time.perf_counter() - start), tokens


def main(words: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("model", help="a hub name or a folder")
    parser.add_argument("--scheme", default="fp8")
    parser.add_argument("--prompt", default="The fastest way to multiply two matrices is")
    parser.add_argument("--tokens", type=int, default=128)
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    arguments = parser.parse_args(words)

    tokenizer = transformers.AutoTokenizer.from_pretrained(arguments.model)
    model = transformers.AutoModelForCausalLM.from_pretrained(
        arguments.model, dtype=torch.bfloat16, device_map=arguments.device
    )
    prompt = tokenizer(arguments.prompt, return_tensors="pt").input_ids.to(arguments.device)

    def show(name: str, **options: Any) -> None:
        rate, tokens = tokens_a_second(model, prompt, arguments.tokens, **options)
        print(f"{name}: {rate:.1f} tokens a second\n    {tokenizer.decode(tokens)!r}")

    show("bf16")
    # On a GPU, a static cache makes `generate` compile each step and replay it as a CUDA graph.
    show("bf16, static cache", cache_implementation="static")
    torch.compiler.reset()
    pytk.fuse(pytk.quantize_model(model, arguments.scheme))
    show(f"{arguments.scheme}, fused, static cache", cache_implementation="static")


if __name__ == "__main__":
    main()
