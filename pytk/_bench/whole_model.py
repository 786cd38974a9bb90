"""Eight layers of a transformers model with random weights, quantised, against the same model in bf16."""

import copy
import functools
from collections.abc import Callable
from typing import Any

import torch

import pytk
from pytk._bench import peers
from pytk._bench.contest import OURS, TORCHAO, Contest, Shape, relative_error, rotated

# Llama's vocabulary is cut, since eight layers would be too few beside the whole one's head.
_CONFIGS: dict[str, dict[str, Any]] = {
    "qwen3_moe": {
        "hidden_size": 2048,
        "moe_intermediate_size": 768,
        "num_experts": 128,
        "num_experts_per_tok": 8,
        "norm_topk_prob": True,
        "num_key_value_heads": 4,
        "vocab_size": 151936,
    },
    "llama": {"hidden_size": 4096, "intermediate_size": 14336, "num_key_value_heads": 8, "vocab_size": 1024},
}
_SHARED = {"num_attention_heads": 32, "head_dim": 128, "num_hidden_layers": 8}
_CACHE, _PROMPT = 512, 256
# Random layers pass on each other's errors, and rounding sends some tokens to other experts.
_ALLOWED_ERRORS = {"fp8": 0.3, "fp8-block": 0.3, "nvfp4": 0.7, "int4": 0.7}


@functools.lru_cache(1)
def _bf16(architecture: str, device: str) -> Any:
    import transformers

    torch.manual_seed(0)
    with torch.device(device):
        config = transformers.AutoConfig.for_model(architecture, **_CONFIGS[architecture], **_SHARED)
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    model.eval().requires_grad_(False)
    # With the initialiser's small embeddings, attention makes all tokens alike, and they share their experts.
    model.get_input_embeddings().weight.normal_()
    return model


def _models(architecture: str, scheme: str, fused: bool, device: str) -> dict[str, Any]:
    model = _bf16(architecture, device)
    ours = pytk.quantize_model(copy.deepcopy(model), scheme, progress=False)
    models = {OURS: pytk.fuse(ours, report=False) if fused else ours, "bf16": model}
    if scheme == "fp8" and (torchao := peers.torchao()):
        models[TORCHAO] = copy.deepcopy(model)
        # It would otherwise change torch.compile's settings for every later contestant.
        recipe = torchao.Float8DynamicActivationFloat8WeightConfig(
            granularity=torchao.PerRow(), set_inductor_config=False
        )
        torchao.quantize_(models[TORCHAO], recipe)
    return models


def _prefill(model: Any) -> Callable[[torch.Tensor], torch.Tensor]:
    return torch.no_grad()(lambda tokens: model(tokens, use_cache=False, logits_to_keep=1).logits)


def _step(model: Any, prompt: torch.Tensor, compiled: bool) -> Callable[[torch.Tensor], torch.Tensor]:
    """The step after the prompt, again and again."""
    import transformers

    cache = transformers.StaticCache(model.config, max_cache_len=_CACHE)
    model(prompt, past_key_values=cache, logits_to_keep=1)

    def step(token: torch.Tensor) -> torch.Tensor:
        for layer in cache.layers:
            layer.cumulative_length.fill_(_PROMPT)
        return model(token, past_key_values=cache).logits

    return torch.no_grad()(torch.compile(step, fullgraph=True, dynamic=False) if compiled else step)


def whole_model(
    shape: Shape,
    architecture: str,
    scheme: str,
    fused: bool = True,
    compiled: bool = True,
    device: str = "cuda",
) -> Contest:
    """One token is a step with a static cache, and more are a prefill, which is never compiled."""
    (count,), models = shape, _models(architecture, scheme, fused, device)
    torch.compiler.reset()
    prompt, *tokens = (
        torch.randint(models["bf16"].config.vocab_size, (1, size), device=device)
        for size in (_PROMPT, *[count] * (8 if count == 1 else 1))
    )
    runs = {name: _step(m, prompt, compiled) if count == 1 else _prefill(m) for name, m in models.items()}
    exact = _prefill(models["bf16"])(torch.cat([prompt, tokens[0]], 1) if count == 1 else tokens[0]).double()
    return Contest(
        contestants={name: rotated(run, [(some,) for some in tokens]) for name, run in runs.items()},
        error=lambda logits: relative_error(logits, exact),
        allowed_error=_ALLOWED_ERRORS[scheme],
        flops=0,
        input_bytes=10**9,
    )
