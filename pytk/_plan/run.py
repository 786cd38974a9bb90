"""Runs a plan's checked call: lays its tensors out for the kernels, or takes the plain path."""

from typing import Any, NamedTuple

import torch

import pytk._C as _C
from pytk._ops.call import Scale
from pytk._ops.plain import round_to
from pytk._ops.quantize_run import on_hopper
from pytk._ops.repack import has_aligned_rows, with_aligned_rows
from pytk._ops.run import launch_gemm
from pytk._plan.design import Design


class Operands(NamedTuple):
    a: torch.Tensor
    b: torch.Tensor
    c: torch.Tensor | None
    alpha: Any
    beta: Any
    a_scale: Scale
    b_scale: Scale
    d: torch.Tensor


def run_plan(design: Design, unit: _C._Unit, given: Operands) -> None:
    a, b, c, alpha, beta, a_scale, b_scale, d = given
    is_read = c is not None and (isinstance(beta, torch.Tensor) or beta != 0)
    c = c if is_read else None
    _C._check_plan_memory(d, c, A=a, B=b, alpha=alpha, beta=beta, A_scale=a_scale, B_scale=b_scale)
    if d.is_meta or d.numel() == 0:
        return
    with torch.no_grad():
        alpha, beta, a_scale, b_scale = map(_resolved, (alpha, beta, a_scale, b_scale))
        batches, (m, k), n = d.shape[:-2].numel(), a.shape[-2:], b.shape[-1]
        result = d if d.dim() <= 3 and not d.is_neg() else d.resolve_neg().contiguous()
        batched = Operands(
            a.reshape(a.shape[:-2].numel(), m, k),
            b.reshape(b.shape[:-2].numel(), k, n),
            None if c is None else c.resolve_neg().expand(*d.shape[:-1], n).reshape(batches, m, n),
            alpha,
            beta,
            _per_row(a_scale, m),
            _per_row(b_scale, n),
            result.view(batches, *d.shape[-2:]),
        )
        _launch(design, unit, batched) if on_hopper("A", a) else _plain(design, batched)
        if result is not d:
            d.copy_(result)


def _resolved(factor: Any) -> Any:
    return factor.resolve_neg() if isinstance(factor, torch.Tensor) else factor


def _per_row(scale: Scale, rows: int) -> Scale:
    """As [batches, rows, 1], where a size of 1 repeats."""
    if not isinstance(scale, torch.Tensor):
        return scale
    return scale.reshape(1, 1, 1) if scale.numel() == 1 else scale.reshape(-1, rows, 1)


def _plain(design: Design, given: Operands) -> None:
    def wide(factor: Any) -> torch.Tensor:
        exact = factor if isinstance(factor, torch.Tensor) else torch.tensor(factor, dtype=torch.float32)
        return exact.to(given.d.device, torch.float64)

    values = given.a.double() @ given.b.double()
    if design.accumulator == torch.float16:
        values = values.half().double()
    if given.a_scale is not None:
        values *= wide(given.a_scale)
    if given.b_scale is not None:
        values *= torch.atleast_2d(wide(given.b_scale)).mT
    values *= wide(given.alpha).reshape(())
    if given.c is not None:
        beta = wide(given.beta).reshape(())
        values = torch.where(beta == 0, values, values + beta * given.c.double())
    values = design.epilogue.apply(values)
    if not design.d.is_floating_point:
        values = values.nan_to_num(0).round().clamp(torch.iinfo(design.d).min, torch.iinfo(design.d).max)
    given.d.copy_(round_to(values, design.d))


def _padded_halves(tensor: Any, dim: int, half: int) -> Any:
    if not isinstance(tensor, torch.Tensor) or tensor.shape[dim] == 1:
        return tensor
    halves = tensor.movedim(dim, -1).unflatten(-1, (2, -1))
    padded = halves.new_zeros(*halves.shape[:-1], half)
    padded[..., : halves.shape[-1]] = halves
    return padded.flatten(-2).movedim(-1, dim)


def _launch(design: Design, unit: _C._Unit, given: Operands) -> None:
    a, b, c, alpha, beta, a_scale, b_scale, d = given
    batches, m, n = d.shape
    if design.epilogue.gated and n % _C._gate_run:
        half = n + -n % _C._gate_run
        b, c, b_scale = (
            _padded_halves(b, 2, half),
            _padded_halves(c, 2, half),
            _padded_halves(b_scale, 1, half),
        )
        padded = Operands(a, b, c, alpha, beta, a_scale, b_scale, d.new_empty(batches, m, half))
        _launch(design, unit, padded)
        d.copy_(padded.d[..., :n])
        return
    if a.shape[-1] == 0:  # TMA cannot describe it, and zeros give the same sums
        a, b = a.new_zeros(1, m, 16), b.new_zeros(1, 16, b.shape[-1])
    x, w, x_scale, w_scale = a, b.mT, a_scale, b_scale
    if design.transposed:
        x, w, x_scale, w_scale, c, d = w, x, w_scale, x_scale, None if c is None else c.mT, d.mT
    x = x if has_aligned_rows(x) else with_aligned_rows(x)
    # The kernels were compiled for one order of w, so the binding's own copy, which is K-major, may not do.
    stored = w.mT if design.w_transposed else w
    stored = stored if has_aligned_rows(stored) else with_aligned_rows(stored)
    w = stored.mT if design.w_transposed else stored
    x, w, x_scale, w_scale = (_for_each(tensor, batches) for tensor in (x, w, x_scale, w_scale))
    x_name, w_name = "BA" if design.transposed else "AB"
    operands = {"x": x, "w": w, "x_scale": x_scale, "w_scale": w_scale, "x_name": x_name, "w_name": w_name}
    epilogue = {"out": d, "addend": c, "alpha": alpha, "beta": beta, "gated": design.epilogue.gated}
    launch_gemm(
        operands | epilogue | {"fast_accum": not design.promoted, "unit": unit, "cluster": design.cluster}
    )


def _for_each(tensor: Any, batches: int) -> Any:
    return (
        tensor.expand(batches, -1, -1)
        if isinstance(tensor, torch.Tensor) and len(tensor) < batches
        else tensor
    )
