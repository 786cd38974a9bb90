# Emitted by pytk in format 1. Checksum: d92409486cc734a0
"""run(A, B, C=None, alpha=1.0, beta=0.0) gives D = epilogue(alpha * A @ B + beta * C)."""

from pathlib import Path

import pytk
import torch

plan = pytk.GemmPlan(
    a_dtype=torch.float8_e4m3fn,
    b_dtype=torch.float8_e4m3fn,
    accumulator_dtype=torch.float32,
    c_dtype=torch.bfloat16,
    d_dtype=torch.bfloat16,
    a_layout='row',
    b_layout='column',
    c_layout='column',
    d_layout='column',
    epilogue='relu',
    fast_accum=False,
    tile=(128, 64),
    cluster=(1, 2),
    name='kept',
)
# The first import compiles the kernels into pytk's cache.
run = plan.build(Path(__file__).with_name("kept_kernel.cu")).run
