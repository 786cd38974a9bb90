"""GPU MODE's `nvfp4_gemv` task, on Hopper. Its tensors have the batch last; pytk gets views with it first."""

import torch

import pytk


def custom_kernel(data: tuple[torch.Tensor, ...]) -> torch.Tensor:
    a, b, sfa, sfb, _, _, c = data
    # The task pads b and its scales to 128 rows. Only the first counts.
    pytk.nvfp4_gemv(a.permute(2, 0, 1), b[0].T, c[:, 0].T, a_scale=sfa.permute(2, 0, 1), b_scale=sfb[0].T)
    return c
