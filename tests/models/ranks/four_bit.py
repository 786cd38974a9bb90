"""Sharded INT4 and MXFP4 layers whose weights are a checkpoint's, with zero points and g_idx."""

import copy

import numpy as np
import oracle
import pytest
import torch
import torch.distributed.checkpoint as dcp
from four_bit_oracle import Plain
from layer_oracle import seen_input
from tiny_models import assert_same_model
from torch.distributed.checkpoint.state_dict import (
    StateDictOptions,
    get_model_state_dict,
    set_model_state_dict,
)
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Replicate
from torch.distributed.tensor.parallel import parallelize_module

import pytk
from pytk.nn.parallel import ColwiseParallel, RowwiseParallel

SHARDINGS = {
    "columns": lambda layer, mesh: parallelize_module(
        layer, mesh, ColwiseParallel(output_layouts=Replicate())
    ),
    "rows": lambda layer, mesh: parallelize_module(layer, mesh, RowwiseParallel(input_layouts=Replicate())),
    "fsdp": lambda layer, mesh: fully_shard(layer, mesh=mesh, reshard_after_forward=True),
}
# The scheme, N, K and options. Some shards cut the stored pieces, and some do not.
WEIGHTS = [
    ("int4", 64, 256, {}),
    ("int4-fp8", 40, 192, {"group_size": 32}),
    ("int4", 64, 512, {"group_size": -1}),
    ("int4-fp8", 40, 100, {"group_size": -1}),
    ("mxfp4", 40, 192, {}),
    ("mxfp4-fp8", 64, 256, {}),
    ("int4", 64, 201, {"group_size": 64, "scattered": True}),
    ("int4-fp8", 40, 256, {"scattered": True}),
]


def layer_of(scheme, n, k, options, device, seed=0):
    torch.manual_seed(seed)
    layer = pytk.nn.Linear(k, n, device=device, scheme=scheme)
    layer.weight = Plain.random(scheme, n, k, **options).weight(device, dtype=torch.float32)
    return layer


@pytest.mark.parametrize(
    ("sharding", "weight"),
    [(name, own) for name in SHARDINGS for own in WEIGHTS if name != "rows" or "scattered" not in own[3]],
    ids=str,
)
def test_a_sharded_layer_runs_saves_and_loads(sharding, weight, mesh, device, folder):
    other, whole = (layer_of(*weight, device, seed) for seed in (1, 0))
    sharded, other = (SHARDINGS[sharding](layer, mesh) for layer in (copy.deepcopy(whole), other))
    x = torch.randn(5, whole.in_features, device=device)
    shares = x.chunk(mesh.size() if sharding == "rows" else 1, -1)
    seen = np.concatenate([seen_input(share, whole.scheme) for share in shares], -1)
    exact = seen @ oracle.values(whole.weight).T + oracle.values(whole.bias)
    np.testing.assert_allclose(oracle.values(sharded(x)), exact, atol=1e-5 if x.is_cpu else 2e-2)

    dcp.save(get_model_state_dict(sharded), checkpoint_id=folder)
    dcp.load(state := get_model_state_dict(other), checkpoint_id=folder)
    set_model_state_dict(other, state)
    assert torch.equal(other(x), sharded(x))
    fresh = layer_of(*weight, device, 2)
    fresh.load_state_dict(get_model_state_dict(other, options=StateDictOptions(full_state_dict=True)))
    assert_same_model(fresh, whole)


@pytest.mark.parametrize("weight", WEIGHTS[-3:], ids=str)
def test_fsdps_shards_read_and_write_as_the_whole_weight(weight, mesh, device):
    whole = layer_of(*weight, device)
    sharded = SHARDINGS["fsdp"](copy.deepcopy(whole), mesh)
    for _ in range(2):
        assert torch.equal(sharded.weight.full_tensor(), whole.weight)
        with torch.no_grad():
            sharded.weight.mul_(1.7), whole.weight.mul_(1.7)


@pytest.mark.parametrize(
    ("weight", "message"),
    [
        (("int4", 16, 256, {"scattered": True}), "has a g_idx.*shard its out_features"),
        (("int4", 16, 384, {}), "int4 needs a multiple of 128"),
        (("int4", 16, 150, {"group_size": -1}), "needs a multiple of 2"),
        (("mxfp4-fp8", 16, 192, {}), "mxfp4-fp8 needs a multiple of 128"),
    ],
)
def test_what_cannot_be_cut_along_k_is_refused(weight, message, mesh, device):
    if mesh.size() == 1:
        pytest.skip("one rank cuts nothing")
    with pytest.raises(ValueError, match=message):
        SHARDINGS["rows"](layer_of(*weight, device), mesh)


def test_a_shard_takes_no_g_idx_that_it_was_made_without(mesh, device):
    sharded = SHARDINGS["columns"](layer_of("int4", 32, 256, {}, device), mesh)
    with pytest.raises(RuntimeError, match="saved as int4, g_idx"):
        sharded.load_state_dict(layer_of("int4", 32, 256, {"scattered": True}, device).state_dict())
