"""The read floor: one plain launch that reads two tensors once and does nothing else."""

import functools

import torch
import triton
import triton.language as tl

_WORDS = 4096


@triton.jit
def _read(a: tl.tensor, a_words: int, b: tl.tensor, b_words: int, sink: tl.tensor, WORDS: tl.constexpr):  # type: ignore[no-untyped-def]
    block, a_blocks = tl.program_id(0), tl.cdiv(a_words, WORDS)
    if block < a_blocks:
        index = block * WORDS + tl.arange(0, WORDS)
        words = tl.load(a + index, mask=index < a_words, other=0)
    else:
        index = (block - a_blocks) * WORDS + tl.arange(0, WORDS)
        words = tl.load(b + index, mask=index < b_words, other=0)
    # A store that almost never happens keeps the compiler from dropping the loads.
    if tl.sum(words) == 0x5EED1E55:
        tl.store(sink, 1)


@functools.cache
def _sink(device: torch.device) -> torch.Tensor:
    return torch.zeros(1, dtype=torch.int32, device=device)


def read(first: torch.Tensor, second: torch.Tensor) -> None:
    a, b = (tensor.view(-1).view(torch.int32) for tensor in (first, second))
    blocks = triton.cdiv(len(a), _WORDS) + triton.cdiv(len(b), _WORDS)
    _read[(blocks,)](a, len(a), b, len(b), _sink(a.device), WORDS=_WORDS, num_warps=8)
