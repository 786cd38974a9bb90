"""Grouped FP8 GEMM over uneven experts. Each peer gets its padding and its layout for free."""

import functools
import itertools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

import pytk
from pytk._bench import peers
from pytk._bench.contest import OURS, Contest, Shape, relative_error
from pytk._bench.dense import ALLOWED_ERROR, E4M3, random_matrices, sample_rows
from pytk._ops.plain import GROUP
from pytk._timing import timer

# Takes one input set's x and w, prepares whatever it likes, and returns the call to time.
Entrant = Callable[[torch.Tensor, torch.Tensor], Callable[[], torch.Tensor]]


def uneven_sizes(experts: int, mean: int) -> list[int]:
    """Log-normal loads: the busiest of 32 experts gets about three times the mean."""
    loads = (0.6 * torch.randn(experts, generator=torch.Generator().manual_seed(experts + mean))).exp()
    ends = (loads.cumsum(0) / loads.sum() * experts * mean).round().long()
    return list(ends.diff(prepend=ends.new_zeros(1)).tolist())


@dataclass
class _Experts:
    """Scales are constant along K, so that torch's row scales and the others' blocks mean one product."""

    sizes: list[int]
    n: int
    k: int

    def __post_init__(self) -> None:
        counts = torch.tensor(self.sizes, device="cuda")
        self.counts, self.offsets = counts.int(), counts.cumsum(0).int()
        self.expert_of_row = torch.repeat_interleave(counts)
        self.rows = sum(self.sizes)
        self.x_rows = torch.rand(self.rows, device="cuda") + 0.5
        blocks = torch.rand(len(self.sizes), self.n // GROUP, device="cuda") + 0.5
        self.w_rows = blocks.repeat_interleave(GROUP, 1)
        self.x_groups = self.x_rows.repeat(self.k // GROUP, 1).T
        self.w_blocks = blocks[..., None].repeat(1, 1, self.k // GROUP)
        # Where each row of the true result lies in a result of a given shape.
        self.places = {torch.Size([self.rows, self.n]): torch.arange(self.rows, device="cuda")}

    def _empty_out(self, *rows: int) -> torch.Tensor:
        return torch.empty(*rows, self.n, device="cuda", dtype=torch.bfloat16)

    def _padded(self, x: torch.Tensor, room: list[int]) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
        """x and its scales with `room` rows for each expert, and where the true rows went."""
        starts = itertools.accumulate(room, initial=0)
        place = torch.cat(
            [torch.arange(start, start + size) for start, size in zip(starts, self.sizes, strict=False)]
        ).cuda()
        padded, scale = x.new_zeros(sum(room), self.k), self.x_groups.new_zeros(sum(room), self.k // GROUP)
        padded.view(torch.uint8)[place], scale[place] = x.view(torch.uint8), self.x_groups
        return padded, scale, place

    def ours(self, x: torch.Tensor, w: torch.Tensor) -> Callable[[], torch.Tensor]:
        scales: dict[str, Any] = {"x_scale": self.x_groups, "w_scale": self.w_blocks}
        return functools.partial(pytk.grouped_gemm, x, w, self.offsets, self._empty_out(self.rows), **scales)

    def torch_grouped(self, x: torch.Tensor, w: torch.Tensor) -> Callable[[], torch.Tensor]:
        return lambda: torch._scaled_grouped_mm(
            x, w.mT, self.x_rows, self.w_rows, self.offsets, out_dtype=torch.bfloat16
        )

    def deep_gemm_contiguous(self, x: torch.Tensor, w: torch.Tensor) -> Callable[[], torch.Tensor]:
        room = [-(-size // 128) * 128 for size in self.sizes]
        padded, scale, place = self._padded(x, room)
        expert = torch.full((len(padded),), -1, dtype=torch.int32, device="cuda")
        expert[place] = self.expert_of_row.int()
        out, a = self._empty_out(len(padded)), (padded, peers.rows_side_by_side(scale))
        self.places[out.shape] = place
        return lambda: (
            peers.deep_gemm().m_grouped_fp8_gemm_nt_contiguous(a, (w, self.w_blocks), out, expert) or out
        )

    def deep_gemm_masked(self, x: torch.Tensor, w: torch.Tensor) -> Callable[[], torch.Tensor]:
        experts, room = len(self.sizes), -(-max(self.sizes) // 256) * 256
        padded, scale, place = self._padded(x, [room] * experts)
        a = padded.view(experts, room, -1), peers.rows_side_by_side(scale.view(experts, room, -1))
        out, mean = self._empty_out(experts, room), self.rows // experts
        self.places[out.shape] = place
        return lambda: (
            peers.deep_gemm().fp8_m_grouped_gemm_nt_masked(a, (w, self.w_blocks), out, self.counts, mean)
            or out
        )


def grouped(shape: Shape) -> Contest:
    count, mean, n, k = shape
    experts = _Experts(uneven_sizes(count, mean), n, k)
    input_bytes = (experts.rows + count * n) * k
    copies = timer.sets_to_rotate(input_bytes)
    weights = [w.view(count, n, k) for w in random_matrices(copies, count * n, k, E4M3)]
    sets = list(zip(random_matrices(copies, experts.rows, k, E4M3), weights, strict=True))

    (x, w), rows = sets[0], sample_rows(experts.rows)
    left = x.view(torch.uint8)[rows].view(E4M3).double() * experts.x_rows[rows, None]
    exact = torch.cat(
        [left[experts.expert_of_row[rows] == e] @ w[e].double().T * experts.w_rows[e] for e in range(count)]
    )

    entrants: dict[str, Entrant] = {OURS: experts.ours, "_scaled_grouped_mm": experts.torch_grouped}
    if peers.deep_gemm():
        entrants |= {
            "DeepGEMM contiguous": experts.deep_gemm_contiguous,
            "DeepGEMM masked": experts.deep_gemm_masked,
        }
    return Contest(
        contestants={name: [entrant(*tensors) for tensors in sets] for name, entrant in entrants.items()},
        error=lambda out: relative_error(out.view(-1, n)[experts.places[out.shape][rows]], exact),
        allowed_error=ALLOWED_ERROR,
        flops=2 * experts.rows * n * k,
        input_bytes=input_bytes,
    )
