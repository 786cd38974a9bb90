# mypy: disable-error-code="no-untyped-def"
"""Triton kernels for the steps of a mixture of experts that the peers leave to their callers.

Each step is one launch. A pair is a token and one of its choices, numbered token * top_k + slot.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from pytk._ops.plain import GROUP


class Order(NamedTuple):
    """Rows by expert. Padding rows have the number of pairs as their pair, and unused tiles the expert -1."""

    row_of_pair: torch.Tensor
    pair_of_row: torch.Tensor
    expert_of_tile: torch.Tensor
    starts: torch.Tensor  # one more than there are experts
    counts: torch.Tensor


@triton.jit
def _order_pairs(
    ids, row_of_pair, pair_of_row, expert_of_tile, starts, counts, pairs, rows,
    EXPERTS: tl.constexpr, BINS: tl.constexpr, PAD: tl.constexpr, FIXED: tl.constexpr, TILE: tl.constexpr,
    CHUNK: tl.constexpr,
):  # fmt: skip
    own, chunk, experts = tl.program_id(0), tl.arange(0, CHUNK), tl.arange(0, BINS)
    if FIXED:
        first = own * PAD
    else:
        loads = tl.zeros([BINS], tl.int32)
        for at in range(0, pairs, CHUNK):
            exists = at + chunk < pairs
            loads += tl.histogram(tl.load(ids + at + chunk, exists, 0), BINS, mask=exists)
        first = tl.sum(tl.cdiv(loads, PAD) * PAD * (experts < own))
    count = 0
    for at in range(0, pairs, CHUNK):
        is_own = tl.load(ids + at + chunk, at + chunk < pairs, -1) == own
        ranks = tl.cumsum(is_own.to(tl.int32), 0)
        tl.store(row_of_pair + at + chunk, first + count + ranks - 1, is_own)
        tl.store(pair_of_row + first + count + ranks - 1, at + chunk, is_own)
        count += tl.max(ranks)
    tl.store(counts + own, count)
    if not FIXED:
        end = first + tl.cdiv(count, PAD) * PAD
        tl.store(starts + own + 1, end)
        last = rows if own == EXPERTS - 1 else end
        for at in range(first, last, CHUNK):
            row = at + chunk
            tl.store(pair_of_row + row, pairs, (row >= first + count) & (row < last))
            tl.store(
                expert_of_tile + row // TILE, tl.where(row < end, own, -1), (row < last) & (row % TILE == 0)
            )


class Sorter:
    """Pads each expert's rows to a multiple of `pad`, or with `fixed` to exactly that many."""

    def __init__(self, ids: torch.Tensor, experts: int, pad: int, tile: int, fixed: bool = False) -> None:
        pairs = ids.numel()
        self.rows = pad * (experts if fixed else triton.cdiv(pairs + min(pairs, experts) * (pad - 1), pad))
        self.order = Order(*map(ids.new_zeros, (pairs, self.rows, self.rows // tile, experts + 1, experts)))
        chunk = min(max(triton.next_power_of_2(pairs), 256), 2048)
        self.constants = experts, max(triton.next_power_of_2(experts), 32), pad, fixed, tile, chunk

    def __call__(self, ids: torch.Tensor) -> Order:
        _order_pairs[(self.constants[0],)](
            ids, *self.order, ids.numel(), self.rows, *self.constants, num_warps=8
        )
        return self.order


@triton.jit
def _prepare(
    source, target, scales, row_of_pair, matrix_rows, matrix_stride, row_stride, group_stride,
    COLS: tl.constexpr, GROUPS: tl.constexpr, GATED: tl.constexpr, COPIES: tl.constexpr,
):  # fmt: skip
    item, groups = tl.program_id(0).to(tl.int64), tl.program_id(1) * GROUPS + tl.arange(0, GROUPS)
    cols = groups[:, None] * 128 + tl.arange(0, 128)
    if GATED:
        if row_of_pair is not None:
            item = tl.load(row_of_pair + item).to(tl.int64)
        gate = tl.load(source + 2 * COLS * item + cols, cols < COLS, 0).to(tl.float32)
        values = gate * tl.sigmoid(gate) * tl.load(source + 2 * COLS * item + COLS + cols, cols < COLS, 0)
    else:
        values = tl.load(source + COLS * item + cols, cols < COLS, 0).to(tl.float32)
    if scales is not None:
        scale = tl.maximum(tl.max(tl.abs(values), 1) / 448, 1e-12)
        values *= (1 / scale)[:, None]
    rounded = values.to(target.dtype.element_ty)
    for slot in tl.static_range(COPIES):
        row = item
        if row_of_pair is not None and not GATED:
            row = tl.load(row_of_pair + COPIES * item + slot).to(tl.int64)
        tl.store(target + COLS * row + cols, rounded, cols < COLS)
        if scales is not None:
            at = row // matrix_rows * matrix_stride + row % matrix_rows * row_stride + groups * group_stride
            tl.store(scales + at, scale, groups < COLS // 128)


def prepare(
    source: torch.Tensor, target: torch.Tensor, scales: torch.Tensor | None, order: Order | None = None
) -> None:
    """Applies SwiGLU if `source` is twice as wide, and quantises if there are `scales`.

    With an `order`, tokens go to each of their pairs' rows, and products stay in theirs.
    """
    cols, row_of_pair = target.shape[-1], None if order is None else order.row_of_pair
    is_gated = source.shape[-1] == 2 * cols
    items = len(row_of_pair) if row_of_pair is not None and is_gated else len(source)
    copies = 1 if row_of_pair is None else len(row_of_pair) // items
    groups = min(triton.next_power_of_2(cols // GROUP), 8)
    strides = (0, 0, 0) if scales is None else (0, *scales.stride())[-3:]
    _prepare[items, triton.cdiv(cols, GROUP * groups)](
        source, target, scales, row_of_pair, target.shape[-2], *strides, cols, groups, is_gated, copies
    )


@triton.jit
def _add_up(rows, out, weights, row_of_pair, COLS: tl.constexpr, TOP_K: tl.constexpr, WIDTH: tl.constexpr):
    token, cols = tl.program_id(0).to(tl.int64), tl.program_id(1) * WIDTH + tl.arange(0, WIDTH)
    sums = tl.zeros([WIDTH], tl.float32)
    for slot in tl.static_range(TOP_K):
        pair = TOP_K * token + slot
        row = pair if row_of_pair is None else tl.load(row_of_pair + pair).to(tl.int64)
        values = tl.load(rows + COLS * row + cols, cols < COLS).to(tl.float32)
        sums += values if weights is None else values * tl.load(weights + pair)
    tl.store(out + COLS * token + cols, sums, cols < COLS)


def add_up(
    rows: torch.Tensor,
    out: torch.Tensor,
    top_k: int,
    weights: torch.Tensor | None,
    order: Order | None = None,
) -> torch.Tensor:
    (tokens, cols), row_of_pair = out.shape, None if order is None else order.row_of_pair
    _add_up[tokens, triton.cdiv(cols, 1024)](rows, out, weights, row_of_pair, cols, top_k, 1024)
    return out
