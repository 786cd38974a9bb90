"""Quantises a matrix by rows and, transposed, by columns. Each orientation has the bits of `quantize`."""

from typing import Any, NamedTuple

import torch
from torch.compiler import is_compiling

import pytk._C as _C
from pytk._ops import quantize_run
from pytk._ops.checks import needs_dispatcher
from pytk._ops.k_groups import k_groups, slab_count
from pytk._ops.plain import GROUP, spread
from pytk._ops.quantize import quantize
from pytk._ops.repack import empty_with_aligned_rows, has_aligned_rows

# As the binding's Sharing numbers them.
_SHARING = {"tensor": 0, "row": 1, "group": 2, "block": 3}
_ALONG_K = "group", "block"


class Quantized(NamedTuple):
    """An operand of a GEMM, with K last."""

    data: torch.Tensor
    scale: torch.Tensor


def for_tma(data: torch.Tensor, scale: torch.Tensor) -> Quantized:
    """With the scales laid out as they were made, which a copy of them may have lost."""
    if has_aligned_rows(scale.mT):
        return Quantized(data, scale)
    return Quantized(data, empty_with_aligned_rows(scale, scale.mT.shape, scale.dtype).mT.copy_(scale))


def _empty_results(
    t: torch.Tensor, dtype: torch.dtype, granularity: str, by_rows: bool, by_columns: bool, ends: Any,
    largest: Any,
) -> list[torch.Tensor]:  # fmt: skip
    """Every line has a scale of its own, even where it shares the value. Neighbours' lie side by side."""

    def side(matrices: Any, lines: int, k: int) -> list[torch.Tensor]:
        leading, count = (batch, (k + GROUP - 1) // GROUP) if granularity in _ALONG_K else (matrices, 1)
        scale = empty_with_aligned_rows(t, (*leading, count, lines), torch.float32).mT
        return [empty_with_aligned_rows(t, (*batch, lines, k), dtype), scale]

    *batch, rows, cols = t.shape
    results = side(batch, rows, cols) if by_rows else []
    if by_columns and ends is not None:
        return results + side([ends.shape[0] + 1], cols, GROUP * slab_count(rows, ends.shape[0]))
    return results + (side(batch, cols, rows) if by_columns else [])


def _plain_side(t: torch.Tensor, granularity: str, data: torch.Tensor, scale: torch.Tensor) -> None:
    if t.dim() == 3:
        for matrix, *results in zip(t, data, scale, strict=True):
            _plain_side(matrix, granularity, *results)
        return
    codes, found = quantize_run.quantize(t, data.dtype, granularity)
    data.copy_(codes)
    scale.copy_(spread(torch.atleast_2d(found), *scale.shape))


def _plain(t: torch.Tensor, granularity: str, of_rows: Any, of_columns: Any, ends: Any) -> None:
    if ends is None:
        for matrix, results in (t, of_rows), (t.mT, of_columns):
            if results:
                _plain_side(matrix, granularity, *results)
        return
    if of_columns:
        of_columns[0].zero_()
        of_columns[1].fill_(quantize_run.SMALLEST_SCALE)
    for index, group in enumerate(k_groups(ends, len(t))):
        rows = t[group.rows]
        if of_rows:
            _plain_side(rows, granularity, *(result[group.rows] for result in of_rows))
        if of_columns and len(rows):
            data, scale = of_columns
            scale = scale[:, group.slabs] if granularity in _ALONG_K else scale[index]
            _plain_side(rows.T, granularity, data[:, group.k][:, : len(rows)], scale)


def _zero_maxima(t: torch.Tensor, granularity: str, sides: Any, ends: Any) -> list[Any]:
    """For each orientation, `[matrices, lines, 1]`. One allocation needs one launch to clear it."""
    if granularity == "tensor":
        matrices = t.shape[:-2].numel() if ends is None else len(ends) + 1
        return [t.new_zeros((matrices, 1, 1), dtype=torch.float32)] * 2
    shapes = [side[1].shape if side else torch.Size([0]) for side in sides]
    sizes = [shape.numel() for shape in shapes]
    parts = t.new_zeros(sum(sizes), dtype=torch.float32).split_with_sizes(sizes)
    return [
        part.view(shape) if side else None for part, shape, side in zip(parts, shapes, sides, strict=True)
    ]


def _run(
    t: torch.Tensor, dtype: torch.dtype, granularity: str, by_rows: bool, by_columns: bool,
    ends: torch.Tensor | None, largest: torch.Tensor | None,
) -> list[torch.Tensor]:  # fmt: skip
    results = _empty_results(t, dtype, granularity, by_rows, by_columns, ends, largest)
    sides = results[:2] if by_rows else None, results[-2:] if by_columns else None
    if t.is_meta:
        return results
    if t.numel() == 0 or not quantize_run.on_hopper("t", t):
        _plain(t.detach(), granularity, *sides, ends)
        return results
    finds_maxima = largest is None and granularity not in _ALONG_K
    maxima = _zero_maxima(t, granularity, sides, ends) if finds_maxima else [largest] * 2
    lines = [(*(side or (None, None)), most) for side, most in zip(sides, maxima, strict=True)]
    # The kernel takes any strides, but an expanded gradient, as from a sum, is faster copied.
    wide = t.resolve_neg() if t.stride(-1) == 1 else t.contiguous()
    _C._quantize_both_ways(wide, ends, lines[0], lines[1], _SHARING[granularity], finds_maxima)
    return results


torch.library.custom_op("pytk::quantize_both_ways", _run, mutates_args=()).register_fake(_empty_results)


def largest_behind(operand: Quantized) -> torch.Tensor:
    """For tensor scales: a largest magnitude that gives each matrix its scale again, to the bit."""
    return operand.scale * torch.finfo(operand.data.dtype).max


def quantize_both_ways(
    t: torch.Tensor, dtype: torch.dtype, granularity: str, by_rows: bool, by_columns: bool,
    ends: torch.Tensor | None = None, largest: torch.Tensor | None = None,
) -> tuple[Any, Any]:  # fmt: skip
    """`t` and `t.mT` as `Quantized`, or None for one that is not wanted. A stack's matrices share no scale.

    With `ends`, which must not fall, `t` is groups of rows that share no scale either. They lie along the K
    of `t.mT` as kernels/abi/k_groups.h shows, where tensor and row scales have a leading dimension for them.

    `largest`, from `largest_behind`, spares tensor scales one of their two reads of `t`.
    """
    if not (by_rows or by_columns):
        return None, None
    if ends is None and t.stride(-1) != 1 and t.stride(-2) == 1:
        return quantize_both_ways(t.mT, dtype, granularity, by_columns, by_rows, None, largest)[::-1]
    if granularity == "row" and not by_columns:
        return Quantized(*quantize(t, dtype, granularity)), None  # it holds a whole row, and so reads once
    if is_compiling() and granularity == "tensor" and ends is None and t.numel():
        # The compiler can find it in the kernel that makes t, and keeps a weight's for the backward pass.
        largest = t.abs().amax((-2, -1), keepdim=True).float()
    run = torch.ops.pytk.quantize_both_ways if needs_dispatcher("pytk.train", t) else _run
    results = run(t, dtype, granularity, by_rows, by_columns, ends, largest)

    def operand(data: torch.Tensor, scale: torch.Tensor, is_one_matrix: bool = True) -> Quantized:
        if granularity == "tensor" and is_one_matrix:
            scale = scale[..., :1, :]
        return Quantized(data, scale[..., ::GROUP, :] if granularity == "block" else scale)

    return (
        operand(results[0], results[1], ends is None) if by_rows else None,
        operand(results[-2], results[-1]) if by_columns else None,
    )
