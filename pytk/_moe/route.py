"""pytk.route: a router's GEMM, and one kernel for all that follows it."""

import math
from dataclasses import replace
from numbers import Integral, Real
from typing import Any

import torch

import pytk._C as _C
from pytk._moe.call import HALF_TYPES
from pytk._ops.checks import WIDE_TYPES, check_device, check_tensor, needs_dispatcher
from pytk._ops.explain import EXPLAINERS, Explanation, explain
from pytk._ops.gemm import gemm
from pytk._ops.quantize_run import on_hopper

_SCORINGS = "softmax", "sigmoid"


def _check_count(name: str, count: object, most: int, of: str) -> None:
    if not isinstance(count, Integral) or isinstance(count, bool):
        raise TypeError(f"{name} must be an int; got {count!r}")
    if not 1 <= int(count) <= most:
        raise ValueError(f"{name} must be from 1 to {most}, the number of {of}; got {count}")


def _check_tensors(x: Any, weight: Any, **biases: Any) -> None:
    check_tensor("x", x, WIDE_TYPES)
    check_tensor("weight", weight, WIDE_TYPES)
    check_device("weight", weight, "x", x)
    if x.dim() == 0 or weight.dim() != 2 or weight.shape[1] != x.shape[-1]:
        raise ValueError(
            f"x must be [T, H] and weight [E, H]; got shapes {list(x.shape)} and {list(weight.shape)}"
        )
    if weight.shape[0] > _C._max_experts:
        raise ValueError(f"weight has {weight.shape[0]} experts; at most {_C._max_experts} are supported")
    for name, bias in biases.items():
        if bias is not None:
            check_tensor(name, bias, WIDE_TYPES)
            check_device(name, bias, "x", x)
            if bias.shape != weight.shape[:1]:
                raise ValueError(f"{name} must have shape [{weight.shape[0]}]; got {list(bias.shape)}")


def _check(
    x: Any, weight: Any, top_k: Any, *, scoring: Any = "softmax", logit_bias: Any = None,
    choice_bias: Any = None, groups: Any = None, top_groups: Any = None, normalize: Any = True,
    scale: Any = 1.0,
) -> None:  # fmt: skip
    _check_tensors(x, weight, logit_bias=logit_bias, choice_bias=choice_bias)
    experts = weight.shape[0]
    if scoring not in _SCORINGS:
        raise ValueError(f"scoring must be one of {', '.join(_SCORINGS)}; got {scoring!r}")
    if not isinstance(normalize, bool):
        raise TypeError(f"normalize must be True or False; got {normalize!r}")
    if not isinstance(scale, (float, Real)) or isinstance(scale, bool):
        raise TypeError(f"scale must be a number; got {scale!r}")
    if not (scale == 0 or 2.0**-126 <= abs(float(scale)) <= torch.finfo(torch.float32).max):
        raise ValueError(f"scale is {scale!r}, which is outside float32's range")
    if (groups is None) != (top_groups is None):
        raise TypeError("groups and top_groups go together; give both or neither")
    if groups is None:
        return _check_count("top_k", top_k, experts, "experts")
    _check_count("groups", groups, experts, "experts")
    _check_count("top_groups", top_groups, groups, "groups")
    if experts % groups:
        raise ValueError(f"groups must divide the {experts} experts; got {groups}")
    _check_count("top_k", top_k, experts // groups * top_groups, "experts in the top groups")


def _is_one_gemm(x: torch.Tensor, weight: torch.Tensor) -> bool:
    return x.dtype == weight.dtype and x.dtype in HALF_TYPES


def _float64_logits(x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None) -> torch.Tensor:
    """Neither autocast nor torch's precision settings touch this type."""
    return torch.nn.functional.linear(x.double(), weight.double(), None if bias is None else bias.double())


def _scores(logits: torch.Tensor, is_sigmoid: bool) -> torch.Tensor:
    return logits.sigmoid() if is_sigmoid else logits.softmax(-1)


def _weights(scores: torch.Tensor, ids: torch.Tensor, normalize: bool, scale: float) -> torch.Tensor:
    chosen = scores.gather(-1, ids.long())
    return (chosen / (chosen.sum(-1, keepdim=True) + 1e-20) if normalize else chosen) * scale


def _ranking(keys: torch.Tensor) -> torch.Tensor:
    """NaN comes first, and the first of equals wins, as in the kernel."""
    return keys.argsort(dim=-1, descending=True, stable=True)


def _plain_ids(keys: torch.Tensor, top_k: int, groups: int, top_groups: int) -> torch.Tensor:
    ranking = _ranking(keys)
    if groups:
        size = keys.shape[1] // groups
        totals = keys.unflatten(1, (groups, size)).topk(min(2, size)).values.sum(-1)
        is_out = _ranking(totals).argsort(-1) >= top_groups
        ranking = ranking.gather(1, is_out.gather(1, ranking // size).int().argsort(dim=-1, stable=True))
    return ranking[:, :top_k]


def _run(
    x: torch.Tensor, weight: torch.Tensor, logit_bias: torch.Tensor | None, choice_bias: torch.Tensor | None,
    top_k: int, is_sigmoid: bool, groups: int, top_groups: int, normalize: bool, scale: float,
) -> tuple[torch.Tensor, torch.Tensor]:  # fmt: skip
    ids, weights = _empty_results(x, top_k)
    if x.is_meta or ids.numel() == 0:
        return ids, weights
    if _is_one_gemm(x, weight):
        logits = gemm(x, weight, bias=logit_bias, out_dtype=torch.float32)
    else:
        logits = _float64_logits(x, weight, logit_bias).float()
    logits = logits if logits.dim() == 2 else logits.view(-1, len(weight))
    bias = None if choice_bias is None else choice_bias.resolve_neg()
    if on_hopper("x", x):
        _C._choose_top_k(logits, bias, ids, weights, groups, top_groups, is_sigmoid, normalize, scale)
        return ids, weights
    scores = _scores(logits, is_sigmoid)
    keys = scores + bias if bias is not None else scores if groups else logits
    chosen = _plain_ids(keys, top_k, groups, top_groups)
    return ids.copy_(chosen.view(ids.shape)), weights.copy_(
        _weights(scores, chosen, normalize, scale).view(ids.shape)
    )


def _empty_results(x: torch.Tensor, top_k: int) -> tuple[torch.Tensor, torch.Tensor]:
    shape = (*x.shape[:-1], top_k)
    return x.new_empty(shape, dtype=torch.int32), x.new_empty(shape, dtype=torch.float32)


_route_op = torch.library.custom_op("pytk::route", mutates_args=())(_run)
_route_op.register_fake(lambda x, weight, logit_bias, choice_bias, top_k, *others: _empty_results(x, top_k))


def route(
    x: torch.Tensor,
    weight: torch.Tensor,
    top_k: int,
    *,
    scoring: str = "softmax",
    logit_bias: torch.Tensor | None = None,
    choice_bias: torch.Tensor | None = None,
    groups: int | None = None,
    top_groups: int | None = None,
    normalize: bool = True,
    scale: float = 1.0,
) -> tuple[torch.Tensor, torch.Tensor]:
    """Each token's `top_k` experts, best first, as int32 ids and fp32 weights for `pytk.moe`.

    Args:
        x: `[T, H]`, or `[..., H]`.
        weight: `[E, H]`. The logits are `x @ weight.T + logit_bias`, in fp32.
        scoring: "softmax" or "sigmoid". The weights are the chosen experts' scores.
        choice_bias: `[E]`. It is added to the scores for the choice, and stays out of the weights.
        groups, top_groups: choose only within the best groups of neighbouring experts. A group counts with
            the sum of its two best, as in DeepSeek-V3.
        normalize: divide a token's weights by their sum.
        scale: multiplies the weights.
    """
    _check(
        x, weight, top_k, scoring=scoring, logit_bias=logit_bias, choice_bias=choice_bias, groups=groups,
        top_groups=top_groups, normalize=normalize, scale=scale,
    )  # fmt: skip
    is_sigmoid, scale = scoring == "sigmoid", float(scale)
    settings = int(top_k), is_sigmoid, int(groups or 0), int(top_groups or 0), normalize, scale
    tensors = (x, weight, logit_bias, choice_bias)
    if not needs_dispatcher("pytk.route", *(t for t in tensors if t is not None)):
        return _run(x, weight, logit_bias, choice_bias, *settings)
    ids, weights = torch.ops.pytk.route(*(None if t is None else t.detach() for t in tensors), *settings)
    if torch.is_grad_enabled() and any(t is not None and t.requires_grad for t in tensors[:3]):
        # The values stay the kernel's, and torch differentiates the same steps.
        again = _weights(_scores(_float64_logits(x, weight, logit_bias), is_sigmoid), ids, normalize, scale)
        weights = weights + (again - again.detach()).float()
    return ids, weights


def _explain(x: Any, weight: Any, top_k: Any, **options: Any) -> Explanation:
    _check(x, weight, top_k, **options)
    if not _is_one_gemm(x, weight):
        return Explanation("torch's float64 GEMM, since x and weight are not both bf16 or both fp16")
    of_gemm = explain(gemm, x, weight, bias=options.get("logit_bias"), out_dtype=torch.float32)
    if of_gemm.kernel is None:
        return of_gemm
    workspace = of_gemm.workspace + 4 * math.prod(x.shape[:-1]) * len(weight)
    return replace(of_gemm, launches=(of_gemm.kernel, "choose_top_k"), workspace=workspace)


EXPLAINERS[route] = _explain
