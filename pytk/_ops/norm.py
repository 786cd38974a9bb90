"""pytk.rms_norm_quantize, and the same norm with no quantising."""

import math
from numbers import Real
from typing import Any

import torch

import pytk._C as _C
from pytk._ops import quantize_run
from pytk._ops.checks import WIDE_TYPES, check_beside, check_tensor, needs_dispatcher
from pytk._ops.explain import EXPLAINERS, Explanation, card_of
from pytk._ops.no_gradient import refuse_backward
from pytk._ops.quantize import check_quantizing
from pytk._ops.quantize_run import QUANTIZING, empty_results, on_hopper

# The rows, their scales if they are quantised, and x + residual if there is a residual.
Normed = tuple[torch.Tensor, Any, Any]


def plain_norm(x: Any, weight: Any, eps: Any) -> Any:
    """The steps and roundings of transformers' Llama."""
    wide = x.to(torch.float32)
    return weight * (wide * torch.rsqrt(wide.pow(2).mean(-1, keepdim=True) + eps)).to(x.dtype)


def _run(
    x: torch.Tensor, weight: torch.Tensor, eps: float, residual: torch.Tensor | None, dtype: torch.dtype,
    granularity: str | None,
) -> Normed:  # fmt: skip
    if granularity not in QUANTIZING:
        # Its scales span rows, so the norm must be done before they are known.
        rows, _, total = _run(x, weight, eps, residual, x.dtype, None)
        return *quantize_run.quantize(rows, dtype, granularity), total  # type: ignore[arg-type]
    if x.numel() and on_hopper("x", x):
        weight = weight if weight.dtype == x.dtype else weight.float()
        found = _C._rms_norm(x, weight, eps, residual, dtype, QUANTIZING[granularity])
        if found is None:
            return _run(_copied(x), _copied(weight), eps, _copied(residual), dtype, granularity)
        return (*found[0], found[1]) if granularity else (found[0], None, found[1])
    with torch.no_grad():
        total = None if residual is None else (x + residual).contiguous()
        rows = plain_norm(x if total is None else total, weight, eps).to(x.dtype).contiguous()
    return (*quantize_run.quantize(rows, dtype, granularity), total) if granularity else (rows, None, total)


def _copied(tensor: Any) -> Any:
    return None if tensor is None else tensor.resolve_neg().contiguous()


def _padded(results: tuple[Any, ...]) -> tuple[torch.Tensor, ...]:
    """An op returns tensors only, so empty ones stand for those that are absent."""
    return tuple(results[0].new_empty(0) if result is None else result for result in results)


@torch.library.custom_op(
    "pytk::rms_norm",
    mutates_args=(),
    schema="(Tensor x, Tensor weight, float eps, Tensor? residual, ScalarType dtype, str? granularity) "
    "-> (Tensor, Tensor, Tensor)",
)
def _op(*inputs: Any) -> Any:
    return _padded(_run(*inputs))


@_op.register_fake
def _(x: torch.Tensor, weight: Any, eps: float, residual: Any, dtype: torch.dtype, granularity: Any) -> Any:
    rows = empty_results(x, dtype, granularity) if granularity else (x.new_empty(x.shape), None)
    return _padded((*rows, None if residual is None else x.new_empty(x.shape)))


refuse_backward(_op, "pytk.rms_norm_quantize")


def rms_norm(
    x: torch.Tensor, weight: torch.Tensor, eps: float, residual: torch.Tensor | None, dtype: torch.dtype,
    granularity: str | None,
) -> Normed:  # fmt: skip
    """For checked arguments. With no granularity, `dtype` is x's."""
    tensors = (x, weight) if residual is None else (x, weight, residual)
    if not needs_dispatcher("pytk.rms_norm_quantize", *tensors):
        return _run(x, weight, eps, residual, dtype, granularity)
    rows, scale, total = torch.ops.pytk.rms_norm(x, weight, eps, residual, dtype, granularity)
    return rows, scale if granularity else None, None if residual is None else total


def _check(x: Any, weight: Any, eps: Any, dtype: Any, granularity: Any, *, residual: Any = None) -> None:
    check_tensor("x", x, WIDE_TYPES)
    if x.dim() == 0:
        raise ValueError("x must be [..., K]; got a tensor with no dimensions")
    check_quantizing("x", x, dtype, granularity)
    check_tensor("weight", weight, WIDE_TYPES)
    check_beside("weight", weight, WIDE_TYPES, x.shape[-1:], x)
    check_beside("residual", residual, (x.dtype,), x.shape, x)
    if isinstance(eps, bool) or not isinstance(eps, (int, float, Real)):
        raise TypeError(f"eps must be a number; got {type(eps).__name__}")
    if not 0 <= float(eps) < math.inf:
        raise ValueError(f"eps must be finite and not negative; got {eps!r}")


def rms_norm_quantize(
    x: torch.Tensor,
    weight: torch.Tensor,
    eps: float,
    dtype: torch.dtype,
    granularity: str,
    *,
    residual: torch.Tensor | None = None,
) -> tuple[torch.Tensor, ...]:
    """`quantize(weight * x / sqrt(mean(x²) + eps), dtype, granularity)`, reading x once.

    It returns `(data, scale)`. With a `residual` of x's shape and type, it normalises `x + residual`, and
    returns `(data, scale, x + residual)`. Values are rounded to x's type where transformers' Llama does.
    """
    _check(x, weight, eps, dtype, granularity, residual=residual)
    results = rms_norm(x, weight, float(eps), residual, dtype, granularity)
    return results[:2] if residual is None else results


def _explain(x: Any, weight: Any, eps: Any, dtype: Any, granularity: Any, **options: Any) -> Explanation:
    _check(x, weight, eps, dtype, granularity, **options)
    if x.numel() == 0:
        return Explanation("no kernel: x is empty")
    if not (x.is_meta or _C._is_on_hopper(x, "x")):
        return Explanation(f"plain torch on {x.device}, which is not a Hopper GPU")
    path = f"Hopper kernel on {card_of(x)}"
    names = [str(t).removeprefix("torch.") for t in (weight.dtype, x.dtype)]
    kernel = f"rms_norm_{names[0] if weight.dtype == x.dtype else 'float32'}_{names[1]}"
    if granularity in QUANTIZING:
        return Explanation(path, kernel=kernel)
    return Explanation(f"{path}, then pytk.quantize", kernel=kernel, workspace=x.numel() * x.element_size())


EXPLAINERS[rms_norm_quantize] = _explain
