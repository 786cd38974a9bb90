"""Run by test_parallel.py under torchrun."""

import copy

import numpy as np
import oracle
import pytest
import torch
import torch.distributed as dist
from layer_oracle import SCHEMES, seen_input
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Replicate, Shard
from torch.distributed.tensor.parallel import parallelize_module

import pytk
from pytk.nn.parallel import ColwiseParallel, RowwiseParallel

dist.init_process_group("gloo")
mesh, rank = init_device_mesh("cpu", (2,)), dist.get_rank()


def pair(scheme, k, n, style):
    """The whole layer, and a sharded one. Rank 1 starts with other weights, which rank 0's must replace."""
    torch.manual_seed(0)
    whole = pytk.nn.Linear(k, n, scheme=scheme)
    own = pytk.nn.Linear(k, n, scheme=scheme) if rank else copy.deepcopy(whole)
    torch.manual_seed(1)
    return whole, parallelize_module(own, mesh, style)


def run(layer, x, gradient):
    x = x.clone().requires_grad_()
    out = layer(x)
    return out, *torch.autograd.grad(out, (x, layer.bias), gradient)


for scheme in SCHEMES:
    size = 512 if scheme == "fp8-block" else 160 if scheme == "nvfp4" else 150

    whole, sharded = pair(
        scheme, 272, size - 2 * (scheme == "nvfp4"), ColwiseParallel(output_layouts=Replicate())
    )
    x, gradient = torch.randn(2, 6, 272), torch.randn(2, 6, whole.out_features)
    expected, got = run(whole, x, gradient), run(sharded, x, gradient)
    assert sharded.out_features * 2 == whole.out_features and torch.equal(got[0], expected[0])
    torch.testing.assert_close(got[1:], (expected[1], expected[2].chunk(2)[rank]))

    for layout in Replicate(), Shard(1):
        whole, sharded = pair(
            scheme, size, 72, RowwiseParallel(input_layouts=Replicate(), output_layouts=layout)
        )
        x, gradient = torch.randn(2, 6, size), torch.randn(2, 6, 72)
        # With the largest value in both halves, each rank finds the scale that the whole row has.
        x[..., 0] = x[..., -1] = 8
        own = slice(None) if layout == Replicate() else slice(3 * rank, 3 * rank + 3)
        expected, got = run(whole, x, gradient), run(sharded, x, gradient[:, own])
        torch.testing.assert_close(got, (expected[0][:, own], *expected[1:]))

    x = torch.randn(2, 6, size)
    seen = np.concatenate([seen_input(half, scheme) for half in x.chunk(2, -1)], -1)
    exact = seen @ oracle.values(whole.dequantized_weight()).T + oracle.values(whole.bias)
    np.testing.assert_allclose(oracle.values(sharded(x)), exact[:, own], atol=1e-5)

    state = copy.deepcopy(sharded.state_dict())
    assert all(name.startswith(f"row_shard_{rank}_of_2.") for name in state)
    sharded.reset_parameters()
    sharded.load_state_dict(state)
    np.testing.assert_allclose(oracle.values(sharded(x)), exact[:, own], atol=1e-5)

for scheme, k, n, style, message in [
    (
        "fp8-block",
        128,
        384,
        ColwiseParallel(),
        "out_features is 384, and shards of 192 would cut a scale block",
    ),
    ("fp8-block", 384, 128, RowwiseParallel(), "in_features is 384, and shards of 192 would cut"),
    ("nvfp4", 48, 16, RowwiseParallel(), "nvfp4 needs a multiple of 16"),
    ("fp8", 16, 7, ColwiseParallel(), "cannot share evenly"),
]:
    with pytest.raises(ValueError, match=message):
        pair(scheme, k, n, style)

# A layer that was skipped is sharded as torch would.
torch.manual_seed(0)
mlp = pytk.quantize_model(
    torch.nn.Sequential(torch.nn.Linear(32, 64), torch.nn.Linear(64, 8)), "fp8", skip="1"
)
x = torch.randn(4, 32)
expected = mlp(x)
torch.testing.assert_close(
    parallelize_module(mlp, mesh, {"0": ColwiseParallel(), "1": RowwiseParallel()})(x), expected
)
print(f"rank {rank} passed")
dist.destroy_process_group()
