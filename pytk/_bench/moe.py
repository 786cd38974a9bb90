"""A whole mixture-of-experts layer and its router, with routing that changes on every call."""

from functools import partial
from typing import Any

import torch
from torch.nn import functional

import pytk
from pytk._bench.contest import OURS, Contest, Shape, relative_error, rotated
from pytk._bench.dense import sample_rows
from pytk._bench.weights import Weight
from pytk._timing import timer

# Experts, top-k, H and I. DeepSeek-V3's is one rank's share of eight, and Mixtral's one of two.
MODELS = {"Qwen3-30B": (128, 8, 2048, 768), "DeepSeek-V3": (256, 8, 7168, 256), "Mixtral": (8, 2, 4096, 7168)}
GPT_OSS = 32, 4, 2880, 2880
TOKENS = 1, 16, 128, 1024, 8192
# By the number of experts and H: Qwen3-30B's and DeepSeek-V3's.
ROUTERS: dict[tuple[int, int], dict[str, Any]] = {
    (128, 2048): {},
    (256, 7168): {"scoring": "sigmoid", "groups": 8, "top_groups": 4, "scale": 2.5},
}
_ROUTED = 8
# Each of the two quantisings of activations leaves 2.7%, and the gate makes the first's half as large again.
_ALLOWED_ERRORS = {None: 0.01, "int4": 0.01, "mxfp4": 0.01, "fp8-block": 0.06}


def _exact(
    first: Weight, second: Weight, x: torch.Tensor, ids: torch.Tensor, weights: torch.Tensor
) -> torch.Tensor:
    total = torch.zeros_like(x, dtype=torch.float64)
    for expert in ids.unique().tolist():
        tokens, slots = torch.where(ids == expert)
        gate, up = (x[tokens].double() @ first.values(expert).T).chunk(2, 1)
        total[tokens] += (functional.silu(gate) * up) @ second.values(expert).T * weights[tokens, slots, None]
    return total


def moe(shape: Shape, scheme: str | None) -> Contest:
    from pytk._bench.floor import read
    from pytk._bench.moe_peers import Case, peer_layers

    tokens, experts, top_k, hidden, inner = shape
    first, second = (Weight.random(scheme, experts, n, k) for n, k in ((2 * inner, hidden), (hidden, inner)))
    expert_bytes, sets = first.data[0].nbytes + second.data[0].nbytes, []
    for _ in range(max(4, timer.sets_to_rotate(min(tokens * top_k, experts) * expert_bytes))):
        logits, ids = torch.randn(tokens, experts, device="cuda").topk(top_k)
        sets.append((torch.randn(tokens, hidden, device="cuda").bfloat16(), ids.int(), logits.softmax(1)))
    (x, ids, weights), rows = sets[0], sample_rows(tokens)
    exact, out = _exact(first, second, x[rows], ids[rows], weights[rows]), torch.empty_like(x)

    gate_up, down = first.for_pytk(), second.for_pytk()
    layers = {OURS: lambda x, ids, weights: pytk.moe(x, gate_up, down, ids, weights, out)}
    layers |= dict(peer_layers(Case(first, second, ids, out)))
    # The floor reads as many experts as each call does.
    used = [len(ids.unique()) for _, ids, _ in sets]
    ranges = [slice(start := min(i * n % experts, experts - n), start + n) for i, n in enumerate(used)]
    return Contest(
        contestants={name: rotated(layer, sets) for name, layer in layers.items()},
        error=lambda result: relative_error(result[rows], exact),
        allowed_error=_ALLOWED_ERRORS[scheme],
        flops=6 * tokens * top_k * hidden * inner,
        input_bytes=min(used) * expert_bytes,
        floor=rotated(read, [(first.data[some], second.data[some]) for some in ranges]),
    )


def _torch_route(
    logits: torch.Tensor, choice_bias: torch.Tensor | None = None, scoring: str = "softmax",
    groups: int | None = None, top_groups: int = 0, scale: float = 1,
) -> tuple[torch.Tensor, torch.Tensor]:  # fmt: skip
    scores = logits.sigmoid() if scoring == "sigmoid" else logits.softmax(1)
    keys = scores if choice_bias is None else scores + choice_bias
    if groups:
        grouped = keys.unflatten(1, (groups, -1))
        totals = grouped.topk(2).values.sum(2)
        is_kept = torch.zeros_like(totals, dtype=torch.bool).scatter(1, totals.topk(top_groups).indices, True)
        keys = grouped.where(is_kept[..., None], -torch.inf).flatten(1)
    ids = keys.topk(_ROUTED).indices
    weights = scores.gather(1, ids)
    return ids.int(), weights / weights.sum(1, keepdim=True) * scale


def route(shape: Shape) -> Contest:
    tokens, experts, hidden = shape
    options = dict(ROUTERS[experts, hidden])
    if "groups" in options:
        options["choice_bias"] = torch.randn(experts, device="cuda") / 100
    input_bytes = 2 * (tokens + experts) * hidden
    sets = [
        (
            torch.randn(tokens, hidden, device="cuda").bfloat16(),
            Weight.random(None, experts, hidden).data,
        )
        for _ in range(timer.sets_to_rotate(input_bytes))
    ]

    def in_torch(x: torch.Tensor, weight: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        return _torch_route(torch.mm(x, weight.T, out_dtype=torch.float32), **options)

    def for_every_expert(ids: torch.Tensor, weights: torch.Tensor) -> torch.Tensor:
        return weights.new_zeros(tokens, experts).scatter(1, ids.long(), weights)

    exact = for_every_expert(*_torch_route(sets[0][0].double() @ sets[0][1].double().T, **options))
    torch.compiler.reset()
    return Contest(
        contestants={
            OURS: rotated(partial(pytk.route, top_k=_ROUTED, **options), sets),
            "compiled torch": rotated(torch.compile(in_torch, fullgraph=True, dynamic=False), sets),
        },
        error=lambda result: relative_error(for_every_expert(*result), exact),
        # One near tie that goes the other way makes 0.03 at 256 tokens.
        allowed_error=0.04 if tokens > 100 else 1e-4,
        flops=0,
        input_bytes=input_bytes,
    )
