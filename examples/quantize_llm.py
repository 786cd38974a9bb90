"""Quantises a Hugging Face model, and prints its perplexity, its memory and some text, before and after.

It needs the `models` extra. Without a Hopper GPU it takes the slow plain-torch path.
"""

import argparse
import copy
import math
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import pytk

SCHEMES = ["fp8", "fp8-block", "int8", "nvfp4", "int4", "mxfp4", "int4-fp8", "mxfp4-fp8"]
WINDOW = 512


@torch.no_grad()
def perplexity(model: Any, tokens: torch.Tensor) -> float:
    windows = [window[None] for window in tokens.split(WINDOW) if len(window) > 1]
    total = sum(float(model(window, labels=window).loss) * (window.numel() - 1) for window in windows)
    return math.exp(total / sum(window.numel() - 1 for window in windows))


def reply(model: Any, tokenizer: Any, prompt: str, length: int) -> str:
    if tokenizer.chat_template:
        chat = [{"role": "user", "content": prompt}]
        prompt = tokenizer.apply_chat_template(chat, tokenize=False, add_generation_prompt=True)
    inputs = tokenizer(prompt, return_tensors="pt", add_special_tokens=not tokenizer.chat_template).to(
        model.device
    )
    generated = model.generate(**inputs, max_new_tokens=length, do_sample=False)
    return tokenizer.decode(generated[0, inputs.input_ids.shape[1] :], skip_special_tokens=True)


def main(argv: list[str] | None = None) -> dict[str, float]:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "model", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a name or a folder"
    )
    parser.add_argument("--schemes", nargs="+", choices=SCHEMES, default=SCHEMES)
    parser.add_argument(
        "--text", type=Path, help="what to score; by default, pages of Python's own reference"
    )
    parser.add_argument("--tokens", type=int, default=4096, help="how many to score (default: %(default)s)")
    parser.add_argument("--prompt", default="Why is the sky blue?")
    parser.add_argument("--new-tokens", type=int, default=24)
    arguments = parser.parse_args(argv)

    device = "cuda" if torch.cuda.is_available() else "cpu"
    pages = ("objects", "execmodel", "debugger", "formatstrings")
    text = arguments.text.read_text("utf-8") if arguments.text else "\n".join(topics[page] for page in pages)
    tokenizer = AutoTokenizer.from_pretrained(arguments.model)
    tokens = tokenizer(text, return_tensors="pt", verbose=False).input_ids[0, : arguments.tokens].to(device)
    if len(tokens) < 2:
        parser.error("there must be at least two tokens to score")
    original = AutoModelForCausalLM.from_pretrained(arguments.model, dtype=torch.bfloat16)
    scores: dict[str, float] = {}
    for scheme in ["bf16", *arguments.schemes]:
        model: Any = copy.deepcopy(original)
        model.to(device)
        if scheme != "bf16":
            pytk.quantize_model(model, scheme, skip="lm_head" if hasattr(model, "lm_head") else ())
        scores[scheme] = perplexity(model, tokens)
        megabytes = sum(tensor.nbytes for tensor in (*model.parameters(), *model.buffers())) / 1e6
        change = scores[scheme] / scores["bf16"] - 1
        print(f"{scheme}: perplexity {scores[scheme]:.3f} ({change:+.1%}), {megabytes:.0f} MB")
        print(f"  {reply(model, tokenizer, arguments.prompt, arguments.new_tokens)!r}", flush=True)
        del model
    return scores


if __name__ == "__main__":
    main()
