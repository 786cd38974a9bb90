"""One Llama-3-8B block with random weights, quantised, against the same block in bf16."""

import copy
import functools
from functools import partial

import torch
from torch.nn import functional

import pytk
from pytk._bench.contest import OURS, Contest, Shape, relative_error

_HIDDEN, _KEYS, _INNER, _HEAD = 4096, 1024, 14336, 128
# Inputs and outputs.
_LAYERS = {
    "q": (_HIDDEN, _HIDDEN),
    "k": (_HIDDEN, _KEYS),
    "v": (_HIDDEN, _KEYS),
    "o": (_HIDDEN, _HIDDEN),
    "gate": (_HIDDEN, _INNER),
    "up": (_HIDDEN, _INNER),
    "down": (_INNER, _HIDDEN),
}
_WEIGHTS = sum(k * n for k, n in _LAYERS.values())
# Rounding normal data costs one layer 3.8% in FP8, 1.3% in int8 and 9.5% in NVFP4.
_ALLOWED_ERROR = {"fp8": 0.045, "fp8-block": 0.045, "int8": 0.02, "nvfp4": 0.11}


@functools.cache
def _bf16_layers() -> torch.nn.ModuleDict:
    layers = {name: torch.nn.Linear(*sizes, False, "cuda", torch.bfloat16) for name, sizes in _LAYERS.items()}
    for layer in layers.values():
        layer.requires_grad_(False).weight.normal_(std=0.5 * layer.in_features**-0.5)
    return torch.nn.ModuleDict(layers)


@functools.cache
def _quantized_layers(scheme: str) -> list[torch.nn.ModuleDict]:
    """Two copies, so that even NVFP4's weights never stay in L2."""
    layers = pytk.quantize_model(copy.deepcopy(_bf16_layers()), scheme, progress=False)
    return [layers, copy.deepcopy(layers)]


def _each_layer(layers: torch.nn.ModuleDict, inputs: dict[int, torch.Tensor]) -> tuple[torch.Tensor, ...]:
    return tuple(layer(inputs[_LAYERS[name][0]]) for name, layer in layers.items())


def _whole_block(layers: torch.nn.ModuleDict, inputs: dict[int, torch.Tensor]) -> tuple[torch.Tensor, ...]:
    """A prompt of this many tokens, in eager torch as transformers runs it."""
    x, cos, sin = inputs[_HIDDEN], *inputs[_HEAD]
    normed = functional.rms_norm(x, [_HIDDEN])
    q, k, v = (layers[name](normed).view(1, len(x), -1, _HEAD).transpose(1, 2) for name in "qkv")
    q, k = (t * cos + torch.cat([-t[..., _HEAD // 2 :], t[..., : _HEAD // 2]], -1) * sin for t in (q, k))
    attended = functional.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)
    x = x + layers["o"](attended.transpose(1, 2).reshape(len(x), _HIDDEN))
    normed = functional.rms_norm(x, [_HIDDEN])
    return (x + layers["down"](functional.silu(layers["gate"](normed)) * layers["up"](normed)),)


def llama_block(shape: Shape, scheme: str, whole: bool = False) -> Contest:
    (tokens,) = shape
    inputs = {k: torch.randn(tokens, k, device="cuda", dtype=torch.bfloat16) for k in (_HIDDEN, _INNER)}
    angles = torch.outer(torch.arange(tokens), 500000 ** -(torch.arange(_HEAD) % (_HEAD // 2) * 2 / _HEAD))
    inputs[_HEAD] = torch.stack([angles.cos(), angles.sin()]).to(inputs[_HIDDEN])
    run = _whole_block if whole else _each_layer
    # Attention is causal, so the first tokens' results need no others.
    first = {k: tensor[..., :64, :].double() for k, tensor in inputs.items()}
    exact = run(copy.deepcopy(_bf16_layers()).double(), first)

    def error(outs: tuple[torch.Tensor, ...]) -> float:
        return max(relative_error(out[:64], right) for out, right in zip(outs, exact, strict=True))

    contestants = {
        OURS: [partial(run, layers, inputs) for layers in _quantized_layers(scheme)],
        "bf16": [partial(run, _bf16_layers(), inputs)],
    }
    return Contest(contestants, error, _ALLOWED_ERROR[scheme], 2 * tokens * _WEIGHTS, _WEIGHTS // 2)
