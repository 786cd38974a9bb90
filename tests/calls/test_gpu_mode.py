"""The two examples on GPU MODE's own shapes, strides, values and pass rule."""

import pytest
import torch
from inputs import E4M3
from nvfp4_oracle import TABLE, Operand, blocked

import pytk._ops.run
from examples import gpu_mode_nvfp4_gemm, gpu_mode_nvfp4_gemv

# M, N, K
GEMM_SHAPES = [(128, 256, 256), (128, 1536, 7168), (128, 3072, 1536), (256, 7168, 256), (256, 7168, 2048)]
GEMM_SHAPES += [(2304, 4608, 7168), (384, 7168, 2304), (512, 512, 7168), (512, 4096, 512), (512, 1536, 7168)]
# M, K, L
GEMV_SHAPES = [(128, 256, 1), (128, 1536, 1), (128, 3072, 1), (256, 7168, 1), (2432, 4608, 2)]
GEMV_SHAPES += [(384, 7168, 2), (512, 512, 2), (512, 4096, 2), (512, 1536, 2)]


def task_operand(batches, rows, k, device, **drawn):
    """Codes, scales and permuted scales with the batch last, and the values with it first."""
    codes, scale = Operand.random(batches, rows, k, device=device, **drawn)
    atoms = blocked(scale).view(batches, rows // 128, k // 64, 32, 4, 4)
    # Decoded on the device, since these are large.
    nibbles = torch.stack([codes & 15, codes >> 4], -1).flatten(-2).int()
    values = torch.from_numpy(TABLE).to(device)[nibbles] * scale.double().repeat_interleave(16, -1)
    packed = codes.view(torch.float4_e2m1fn_x2).permute(1, 2, 0)
    return packed, scale.view(E4M3).permute(1, 2, 0), atoms.permute(3, 4, 1, 5, 2, 0), values


def check(monkeypatch, example, batches, m, n, b_rows, k, device, **drawn):
    a, b = (task_operand(batches, rows, k, device, **drawn) for rows in (m, b_rows))
    c = torch.randn(batches, m, n, device=device).half().permute(1, 2, 0)
    data = (a[0], b[0], a[1], b[1], a[2], b[2], c)
    monkeypatch.setattr(pytk._ops.run, "repacked", lambda call: pytest.fail("an operand was copied"))
    if device == "cuda":
        torch.cuda.reset_peak_memory_stats()
    assert example.custom_kernel(data) is c
    if device == "cuda" and example is gpu_mode_nvfp4_gemv:  # the GEMM decodes x into a workspace
        assert torch.cuda.max_memory_allocated() == torch.cuda.memory_allocated()
    torch.testing.assert_close(c, (a[3] @ b[3][:, :n].mT).permute(1, 2, 0).half(), rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize(
    ("m", "n", "k", "batches"), [*((*shape, 1) for shape in GEMM_SHAPES), (128, 256, 512, 3)]
)
def test_gemm_task(monkeypatch, device, m, n, k, batches):
    if device == "cpu" and m * n * k > 1e9:
        pytest.skip("too slow for the plain-torch path")
    check(monkeypatch, gpu_mode_nvfp4_gemm, batches, m, n, n, k, device, scales=(0, 1, 2, 3))


@pytest.mark.parametrize(("m", "k", "batches"), [*GEMV_SHAPES, (128, 64, 3)])
def test_gemv_task(monkeypatch, device, m, k, batches):
    check(monkeypatch, gpu_mode_nvfp4_gemv, batches, m, 1, 128, k, device, scales=(0, 1, 2), bytes_below=4)
