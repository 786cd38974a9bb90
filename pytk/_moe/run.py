"""Runs a checked call of pytk.moe, on the kernels or in plain torch."""

from typing import Any, NamedTuple

import torch

import pytk._C as _C
from pytk._formats import VARIANTS
from pytk._formats.base import Launchable, plain_launchable
from pytk._moe.activations import KINDS, activate
from pytk._moe.call import Experts, MoeCall
from pytk._ops.explain import Explanation, card_of, explain_config
from pytk._ops.gemm import gemm
from pytk._ops.quantize_run import on_hopper
from pytk._ops.run import with_copies

# In the order of the binding's MoePath.
PATHS = "few tokens", "skinny", "gathered", "fused", "general"


class Launch(NamedTuple):
    x: torch.Tensor
    ids: torch.Tensor
    weights: torch.Tensor
    map: torch.Tensor | None
    out: torch.Tensor
    first: Launchable
    second: Launchable
    activation: int
    interleaved: bool
    path: int | None


def _product(experts: Experts) -> Launchable:
    if experts.scheme is None:
        weight: Any = plain_launchable(experts.data)
    else:
        weight = VARIANTS[experts.scheme].launchable(experts.parts, experts.n, experts.k)
    return weight._replace(keywords=weight.keywords | {"bias": experts.bias})


def _launch_of(call: MoeCall, out: torch.Tensor, path: str | None) -> Launch:
    x = call.x.bfloat16() if call.x.dtype == torch.float32 else call.x.resolve_neg()
    expert_map = None if call.map is None else call.map.resolve_neg()
    return Launch(
        x, call.ids.resolve_neg(), call.weights.resolve_neg(), expert_map, out, _product(call.first),
        _product(call.second), KINDS[call.activation], call.interleaved,
        None if path is None else PATHS.index(path),
    )  # fmt: skip


def _has_work(call: MoeCall) -> bool:
    sizes = (
        call.ids.numel(),
        call.x.numel(),
        call.first.data.shape[0],
        1 if call.map is None else len(call.map),
    )
    return all(sizes)


def _multiply(rows: torch.Tensor, experts: Experts, expert: int) -> torch.Tensor:
    bias = None if experts.bias is None else experts.bias[expert]
    if experts.scheme is None:
        return gemm(rows, experts.data[expert], bias=bias)
    return VARIANTS[experts.scheme].multiply(
        rows, experts.parts.map(lambda part: part[expert]), bias, experts.n
    )


def _plain_moe(call: MoeCall) -> torch.Tensor:
    ids, count = call.local_ids(), call.first.data.shape[0]
    results = call.x.new_zeros(*ids.shape, call.x.shape[1])
    for expert in ids[ids < count].unique().tolist():
        tokens, slots = torch.where(ids == expert)
        product = _multiply(call.x[tokens], call.first, expert)
        hidden = activate(product.float(), call.activation, call.interleaved).to(product.dtype)
        results[tokens, slots] = _multiply(hidden, call.second, expert)
    total = results.new_zeros(call.x.shape, dtype=torch.float32)
    for slot, weights in enumerate(torch.where(ids < count, call.weights.float(), 0).unbind(1)):
        total += results[:, slot] * weights[:, None]
    return total


def run_moe(call: MoeCall, out: torch.Tensor, path: str | None = None) -> torch.Tensor:
    """`out` is `[T, H]`. `path` overrides the binding's choice, for tests and tools."""
    if out.is_meta:
        return out
    if not _has_work(call):
        return out.zero_()
    if not on_hopper("x", call.x):
        return out.copy_(_plain_moe(call))
    if out.is_neg() or (call.x.dtype, out.dtype) == (torch.float32, torch.float16):
        return out.copy_(run_moe(call, out.new_empty(out.shape, dtype=torch.float32), path))
    launch = _launch_of(call, out, path)
    if copies := _C._launch_moe(launch):
        first, second = (
            product._replace(keywords=with_copies(product.keywords, needed))
            for product, needed in zip((launch.first, launch.second), copies, strict=True)
        )
        still_needed = _C._launch_moe(launch._replace(first=first, second=second))
        assert not still_needed
    return out


def explain_moe(call: MoeCall, path: str | None = None) -> Explanation:
    x = call.x
    if not _has_work(call):
        return Explanation("no kernel: the product is empty")
    if not (x.is_meta or _C._is_on_hopper(x, "x")):
        return Explanation(f"plain torch on {x.device}, which is not a Hopper GPU")
    launch = _launch_of(call, x, path)
    chosen, kernels, gemms, workspace, copies = _C._explain_moe(launch._replace(out=launch.x))
    reasons: dict[str, Any] = {"x": "the kernels take 16-bit tokens"} if x.dtype == torch.float32 else {}
    for name, needed in zip(("gate_up", "down"), copies, strict=True):
        reasons |= {name + "_bias" * (copy.keyword == "bias"): copy.reason for copy in needed}
    facts: dict[str, Any] = explain_config(gemms[0]) if gemms else {"kernel": kernels[0]}
    facts |= {"workspace": workspace, "launches": tuple(kernels)}
    return Explanation(f"Hopper kernels on {card_of(x)}, by the {PATHS[chosen]} path", reasons, **facts)
