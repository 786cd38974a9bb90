"""FP8 training under DDP and FSDP2, against one rank that takes the same batches in turn."""

import copy

import pytest
import torch
from tiny_models import TOKENS, error, mixture
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor
from torch.distributed.tensor.parallel import ColwiseParallel, parallelize_module
from torch.nn.parallel import DistributedDataParallel
from train_oracle import every_recipe

import pytk
from pytk.train import _weight_gradient


def gradients(model, batches):
    for tokens in batches:
        (model(input_ids=tokens, labels=tokens).loss / len(batches)).backward()
    return [p.grad.full_tensor() if isinstance(p, DTensor) else p.grad for p in model.parameters()]


@every_recipe
@pytest.mark.parametrize("wrapper", ["ddp", "ddp over buckets", "fsdp", "fsdp in bf16"])
def test_gradients_are_those_of_one_rank(wrapper, recipe, mesh, device, monkeypatch):
    monkeypatch.setattr(_weight_gradient, "_LEAST_TO_ADD", 1)
    whole = pytk.train.convert(mixture("qwen3_moe", device, hidden=64, inner=32).float(), recipe)
    model, batches = copy.deepcopy(whole), TOKENS.to(device).view(4, 1, 10)
    if wrapper.startswith("ddp"):
        model = DistributedDataParallel(model, gradient_as_bucket_view="buckets" in wrapper)
    else:
        policy = MixedPrecisionPolicy(torch.bfloat16 if "bf16" in wrapper else None, torch.float32)
        for module in *model.model.layers, model:
            fully_shard(module, mesh=mesh, mp_policy=policy)
    if "bf16" in wrapper:
        for parameter in whole.parameters():
            parameter.data = parameter.data.bfloat16()
    # Each rank takes several batches, so the later ones add to a gradient that exists.
    got, expected = gradients(model, batches[mesh.get_rank() :: mesh.size()]), gradients(whole, batches)
    assert max(map(error, got, expected)) < (0.01 if "bf16" in wrapper else 1e-5)


def test_tensor_parallelism_is_refused(mesh, device):
    layer = parallelize_module(pytk.train.Linear(8, 8, device=device), mesh, ColwiseParallel())
    with pytest.raises(TypeError, match="no tensor parallelism"):
        layer(torch.ones(2, 8, device=device))
