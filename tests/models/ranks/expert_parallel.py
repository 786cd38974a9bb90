"""ExpertParallel, and pytk.moe's expert_map, against the unsharded layer."""

import copy

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from moe_oracle import Layer
from tiny_models import assert_same_model, error, mixture, quantized
from torch.distributed.checkpoint.state_dict import (
    StateDictOptions,
    get_model_state_dict,
    set_model_state_dict,
)
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Replicate, Shard
from torch.distributed.tensor.parallel import parallelize_module

import pytk
from pytk.nn.parallel import ExpertParallel

PLAN = {"model.layers.*.mlp.experts": ExpertParallel()}


def model(name, scheme, device, seed=0):
    """Five experts, so the ranks' shares differ."""
    built = mixture(name, device, seed, experts=5)
    return quantized(built, scheme) if scheme else built


def run(experts, x, ids, weights, gradient):
    x, weights = x.clone().requires_grad_(), weights.clone().requires_grad_()
    out = experts(x, ids, weights)
    return [t.float() for t in (out.detach(), *torch.autograd.grad(out, (x, weights), gradient))]


@pytest.mark.parametrize("layout", [Replicate(), Shard(0)], ids=["replicated", "by tokens"])
@pytest.mark.parametrize(
    ("name", "scheme"),
    [
        ("qwen3_moe", None),
        ("qwen3_moe", "fp8-block"),
        ("mixtral", "nvfp4"),
        ("gpt_oss", "int8"),
        ("gpt_oss", "mxfp4-fp8"),
    ],
)
def test_results_and_gradients(name, scheme, layout, mesh, device):
    """Rank 1 starts with other weights, which rank 0's must replace. By tokens, it has one fewer."""
    whole, own = (
        model(name, scheme, device, seed).model.layers[0].mlp.experts for seed in (0, mesh.get_rank())
    )
    parallelize_module(own, mesh, ExpertParallel(input_layouts=layout))
    torch.manual_seed(seed := mesh.get_rank() if layout == Shard(0) else 2)
    count = 6 - seed
    x, gradient = torch.randn(2, count, 256).to(device, torch.bfloat16)
    inputs = x, torch.rand(count, 5).argsort(1)[:, :2].to(device), torch.rand(count, 2).to(x), gradient
    for got, expected in zip(run(own, *inputs), run(whole, *inputs), strict=True):
        assert error(got, expected) < 0.01
    assert not scheme or len(own.down_proj) == len(torch.arange(5).chunk(mesh.size())[mesh.get_rank()])


def test_a_map_deals_the_experts_out_in_any_order(mesh, device):
    torch.manual_seed(0)
    layer = Layer(7, 128, 64, "fp8", device)
    x, ids, weights = layer.inputs(9, 3)
    own = torch.arange(mesh.get_rank(), 7, mesh.size(), device=device)
    table = torch.full((7,), -1, dtype=torch.int32, device=device)
    table[own] = torch.arange(len(own)).to(table)
    shares = [
        pytk.QuantizedTensor.from_parts("fp8", *(w.parts()[key].view(kind)[own].view(w.parts()[key].dtype)
        for key, kind in (("data", torch.uint8), ("scale", torch.float32))))
        for w in (layer.gate_up, layer.down)
    ]  # fmt: skip
    total = pytk.moe(x, *shares, ids, weights, torch.empty_like(x, dtype=torch.float32), expert_map=table)
    dist.all_reduce(total)
    layer.assert_output(total, x, ids, weights)


@pytest.mark.parametrize(
    ("name", "scheme"), [("qwen3_moe", "nvfp4"), ("gpt_oss", "fp8"), ("mixtral", "int4")]
)
def test_checkpoints_hold_whole_weights(name, scheme, mesh, device, folder):
    whole = model(name, scheme, device)
    sharded = parallelize_module(copy.deepcopy(whole), mesh, PLAN)
    dcp.save(get_model_state_dict(sharded), checkpoint_id=folder / "shards")
    other = model(name, scheme, device, 1)
    dcp.load(state := get_model_state_dict(other), checkpoint_id=folder / "shards")
    set_model_state_dict(other, state)
    assert_same_model(other, whole)

    again = parallelize_module(model(name, scheme, device, 2), mesh, PLAN)
    again.load_state_dict(whole.state_dict())
    other = model(name, scheme, device, 3)
    other.load_state_dict(get_model_state_dict(again, options=StateDictOptions(full_state_dict=True)))
    assert_same_model(other, whole)
    with pytest.raises(ValueError, match="is sharded"):
        sharded.save_pretrained(folder / f"rank {mesh.get_rank()}")


def test_what_cannot_be_sharded_is_refused(mesh, device):
    block = model("qwen3_moe", "fp8", device).model.layers[0].mlp
    with pytest.raises(TypeError, match="takes a transformers module of experts"):
        parallelize_module(block, mesh, ExpertParallel())
    with pytest.raises(TypeError, match="ignored_params"):
        fully_shard(copy.deepcopy(block), mesh=mesh)
    parallelize_module(block.experts, mesh, ExpertParallel())
    with pytest.raises(ValueError, match="sharded once"):
        parallelize_module(block.experts, mesh, ExpertParallel())
