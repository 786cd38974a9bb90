"""torch's distributed state dicts and checkpoints, from each way of sharding to each other."""

import itertools

import pytest
import torch
import torch.distributed.checkpoint as dcp
from layer_oracle import SCHEMES
from tiny_models import assert_same_model, quantized
from torch.distributed.checkpoint.state_dict import (
    StateDictOptions,
    get_model_state_dict,
    set_model_state_dict,
)
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor.parallel import parallelize_module
from torch.nn.parallel import DistributedDataParallel

from pytk.nn.parallel import ColwiseParallel, RowwiseParallel

SHARDINGS = {
    "none": lambda model, mesh: model,
    "ddp": lambda model, mesh: DistributedDataParallel(model),
    "fsdp": lambda model, mesh: fully_shard(model, mesh=mesh),
    "tp": lambda model, mesh: parallelize_module(
        model, mesh, {"0": ColwiseParallel(), "1": RowwiseParallel()}
    ),
}
FULL = StateDictOptions(full_state_dict=True)
every_scheme = pytest.mark.parametrize("scheme", SCHEMES)
every_sharding = pytest.mark.parametrize("sharding", SHARDINGS)


def mlp(scheme, device, seed, width=512):
    torch.manual_seed(seed)
    model = torch.nn.Sequential(torch.nn.Linear(200, width), torch.nn.Linear(width, 135)).to(device)
    return quantized(model, scheme) if scheme else model


def assert_holds(model, expected, mesh, sharding):
    """By its state, and by what it computes."""
    fresh = mlp(expected[0].scheme, mesh.device_type, 9, expected[0].out_features)
    fresh.load_state_dict(get_model_state_dict(model, options=FULL))
    assert_same_model(fresh, expected)
    x = torch.randn(3, 200, device=mesh.device_type)
    assert torch.equal(model(x), SHARDINGS[sharding](fresh, mesh)(x))


# Shards of 48 cut the tiles in which NVFP4 is stored.
@pytest.mark.parametrize(("scheme", "width"), [*itertools.product(SCHEMES, [512]), ("nvfp4", 96)])
@every_sharding
def test_a_checkpoint_loads_into_any_sharding(sharding, scheme, width, mesh, device, folder):
    saved = SHARDINGS[sharding](mlp(scheme, device, 1, width), mesh)
    dcp.save(get_model_state_dict(saved), checkpoint_id=folder)
    for name, shard in SHARDINGS.items():
        model = shard(mlp(scheme, device, 2, width), mesh)
        dcp.load(state := get_model_state_dict(model), checkpoint_id=folder)
        set_model_state_dict(model, state)
        assert_holds(model, mlp(scheme, device, 1, width), mesh, name)


@pytest.mark.parametrize("scheme", ["fp8-block", "nvfp4"])
@pytest.mark.parametrize("is_float", [False, True], ids=["codes", "floats"])
@pytest.mark.parametrize("is_broadcast", [False, True], ids=["on each rank", "on the first"])
@pytest.mark.parametrize("sharding", [*SHARDINGS, "fsdp on meta", "tp on meta"])
def test_a_full_state_dict_loads(sharding, is_broadcast, is_float, scheme, mesh, device):
    sharding, _, start = sharding.partition(" on ")
    model = SHARDINGS[sharding](mlp(scheme, start or device, 2), mesh)
    state = (
        {} if is_broadcast and mesh.get_rank() else mlp(None if is_float else scheme, "cpu", 1).state_dict()
    )
    # Under DDP, torch itself looks for the scales' keys.
    strict = not (is_float and sharding == "ddp")
    options = StateDictOptions(full_state_dict=True, broadcast_from_rank0=is_broadcast, strict=strict)
    if sharding == "fsdp" and is_broadcast and not is_float:
        with pytest.raises((TypeError, RuntimeError), match=r"0\.weight.*broadcast_from_rank0"):
            set_model_state_dict(model, state, options=options)
    else:
        set_model_state_dict(model, state, options=options)
        assert_holds(model, mlp(scheme, device, 1), mesh, sharding)


@every_scheme
@pytest.mark.parametrize("sharding", ["fsdp", "tp"])
def test_a_model_that_was_sharded_on_the_meta_device(sharding, scheme, mesh, device, folder):
    dcp.save(get_model_state_dict(source := mlp(scheme, device, 1)), checkpoint_id=folder)
    model = SHARDINGS[sharding](mlp(scheme, "meta", 2), mesh).to_empty(device=device)
    dcp.load(state := get_model_state_dict(model), checkpoint_id=folder)
    set_model_state_dict(model, state)
    assert_holds(model, source, mesh, sharding)


@every_sharding
def test_a_checkpoint_of_another_kind_is_refused(sharding, mesh, device, folder):
    dcp.save(get_model_state_dict(mlp("int8", device, 1)), checkpoint_id=folder)
    for scheme in None, "fp8":
        model = SHARDINGS[sharding](mlp(scheme, device, 2), mesh)
        with pytest.raises(dcp.CheckpointException, match="Size mismatch"):
            dcp.load(get_model_state_dict(model), checkpoint_id=folder)
    assert_holds(model, mlp("fp8", device, 2), mesh, sharding)
