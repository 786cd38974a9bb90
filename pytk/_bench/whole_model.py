"""Eight layers of a transformers model with random weights, quantised, against the same model in bf16."""

import copy
import functools
from collections.abc import Callable
from typing import Any

import torch

import pytk
from pytk._bench.contest import OURS, Contest, Shape, relative_error, rotated

_QWEN3_30B = {
    "hidden_size": 2048,
    "moe_intermediate_size": 768,
    "num_experts": 128,
    "num_experts_per_tok": 8,
    "norm_topk_prob": True,
    "num_attention_heads": 32,
    "num_key_value_heads": 4,
    "head_dim": 128,
    "vocab_size": 151936,
    "num_hidden_layers": 8,
}
_CACHE, _PROMPT = 512, 256
# Rounding sends some tokens to other experts, so whole models differ by more than their layers do.
_ALLOWED_ERROR = 0.3


@functools.cache
def _models(scheme: str, device: str) -> dict[str, Any]:
    import transformers

    torch.manual_seed(0)
    with torch.device(device):
        config = transformers.Qwen3MoeConfig(**_QWEN3_30B)
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    model.eval().requires_grad_(False)
    # With the initialiser's small embeddings, attention makes all tokens alike, and they share their experts.
    model.get_input_embeddings().weight.normal_()
    return {OURS: pytk.quantize_model(copy.deepcopy(model), scheme, progress=False), "bf16": model}


def _prefill(model: Any) -> Callable[[torch.Tensor], torch.Tensor]:
    return lambda tokens: model(tokens, use_cache=False, logits_to_keep=1).logits


def _step(model: Any, prompt: torch.Tensor) -> Callable[[torch.Tensor], torch.Tensor]:
    """The step after the prompt, again and again."""
    import transformers

    cache = transformers.StaticCache(model.config, max_cache_len=_CACHE)
    model(prompt, past_key_values=cache, logits_to_keep=1)

    def step(token: torch.Tensor) -> torch.Tensor:
        for layer in cache.layers:
            layer.cumulative_length.fill_(_PROMPT)
        return model(token, past_key_values=cache).logits

    return torch.compile(step, fullgraph=True, dynamic=False)


def moe_model(shape: Shape, scheme: str, device: str = "cuda") -> Contest:
    """One token is a compiled step with a static cache, and more are an eager prefill."""
    (count,), models = shape, _models(scheme, device)
    prompt, *tokens = (
        torch.randint(models["bf16"].config.vocab_size, (1, size), device=device)
        for size in (_PROMPT, *[count] * (8 if count == 1 else 1))
    )
    runs = {name: _step(model, prompt) if count == 1 else _prefill(model) for name, model in models.items()}
    exact = _prefill(models["bf16"])(torch.cat([prompt, tokens[0]], 1) if count == 1 else tokens[0]).double()
    return Contest(
        contestants={name: rotated(run, [(some,) for some in tokens]) for name, run in runs.items()},
        error=lambda logits: relative_error(logits, exact),
        allowed_error=_ALLOWED_ERROR,
        flops=0,
        input_bytes=models["bf16"].lm_head.weight.numel(),
    )
