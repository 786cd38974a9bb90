"""GPU MODE's `nvfp4_gemm` task, on Hopper. Its tensors have the batch last; pytk gets views with it first."""

import torch

import pytk


def custom_kernel(data: tuple[torch.Tensor, ...]) -> torch.Tensor:
    a, b, _, _, sfa_permuted, sfb_permuted, c = data
    pytk.nvfp4_gemm(
        a.permute(2, 0, 1),
        b.permute(2, 0, 1),
        c.permute(2, 0, 1),
        x_scale=_in_memory_order(sfa_permuted),
        w_scale=_in_memory_order(sfb_permuted),
    )
    return c


def _in_memory_order(permuted: torch.Tensor) -> torch.Tensor:
    """The task's six dimensions are a view of the blocked layout, batch after batch."""
    return permuted.permute(5, 2, 4, 0, 1, 3).flatten(1)
