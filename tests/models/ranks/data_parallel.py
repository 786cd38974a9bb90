"""DDP and FSDP2, against one rank that sees all the data."""

import copy

import peft
import pytest
import torch
from layer_oracle import SCHEMES
from tiny_models import TOKENS, assert_same_model, gpt2, llama, logits, quantized, quantized_layers
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_model_state_dict
from torch.distributed.fsdp import CPUOffloadPolicy, MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor, Shard
from torch.nn.parallel import DistributedDataParallel

import pytk

every_scheme = pytest.mark.parametrize("scheme", SCHEMES)


def with_adapters(scheme, device):
    base = quantized(llama(device, torch.float32, num_hidden_layers=1), scheme)
    return peft.get_peft_model(base, peft.LoraConfig(target_modules="all-linear", init_lora_weights=False))


def train(model, batches):
    """Returns the trained parameters after two steps, each on the mean of the batches' losses."""
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    optimizer = torch.optim.SGD(trained, 0.01)
    for _ in range(2):
        optimizer.zero_grad()
        for tokens in batches:
            (model(input_ids=tokens, labels=tokens).loss / len(batches)).backward()
        optimizer.step()
    return [p.full_tensor() if isinstance(p, DTensor) else p for p in trained]


def shard(model, mesh, **options):
    for module in model.modules():
        if type(module).__name__ in ("LlamaDecoderLayer", "GPT2Block"):
            fully_shard(module, mesh=mesh, **options)
    return fully_shard(model, mesh=mesh, **options)


def held_bytes(model):
    weights = [layer.weight for layer in quantized_layers(model).values()]
    return sum((w.to_local() if isinstance(w, DTensor) else w).nbytes for w in weights)


@every_scheme
@pytest.mark.parametrize("wrapper", ["ddp", "fsdp"])
def test_adapters_train_as_on_one_rank(wrapper, scheme, mesh, device):
    whole, batches = with_adapters(scheme, device), TOKENS.to(device).chunk(mesh.size())
    model, before = copy.deepcopy(whole), [p.clone() for p in whole.parameters() if p.requires_grad]
    model = DistributedDataParallel(model) if wrapper == "ddp" else shard(model, mesh)
    got, expected = train(model, [batches[mesh.get_rank()]]), train(whole, batches)
    for first, second, start in zip(got, expected, before, strict=True):
        # A last bit in the first step can move an activation by a whole 8-bit step in the second.
        assert (first - second).norm() < 0.05 * (second - start).norm()


@every_scheme
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_ddp_starts_every_rank_from_the_first_ones_weights(scheme, dtype, mesh, device):
    first = pytk.nn.Linear(200, 136, device=device, dtype=dtype, scheme=scheme)
    # As in a checkpoint, the scales are not those that quantising its values would give.
    parts = first.weight.parts()
    parts["data"].view(torch.uint8).bitwise_and_(0x33)
    first.weight = torch.nn.Parameter(pytk.QuantizedTensor.from_parts(**parts), requires_grad=False)
    own = pytk.nn.Linear(200, 136, device=device, dtype=dtype, scheme=scheme)
    own = own if mesh.get_rank() else copy.deepcopy(first)
    assert_same_model(DistributedDataParallel(own).module, first)


@every_scheme
@pytest.mark.parametrize("make", [llama, gpt2])
def test_fsdp_holds_a_share_of_the_bytes_and_gives_the_same_logits(make, scheme, mesh, device):
    # It starts on the CPU, and FSDP moves it.
    model = quantized(make(), scheme)
    whole = copy.deepcopy(model).to(device)
    shard(model, mesh)
    assert held_bytes(model) < 1.02 * held_bytes(whole) / mesh.size()
    assert torch.equal(logits(model, device), logits(whole))
    model.reshard()
    assert torch.equal(logits(model, device), logits(whole))
    model.reshard()
    for name, layer in quantized_layers(model).items():
        assert not layer.weight.requires_grad
        assert torch.equal(layer.weight.full_tensor(), whole.get_submodule(name).weight)


@every_scheme
@pytest.mark.parametrize("n", [1, 7, 130, 300])
def test_fsdp_with_uneven_shares(n, scheme, mesh, device):
    whole, x = pytk.nn.Linear(200, n, device=device, scheme=scheme), torch.randn(3, 200, device=device)
    layer = fully_shard(copy.deepcopy(whole), mesh=mesh, reshard_after_forward=True)
    assert torch.equal(layer(x), whole(x))
    layer.reshard()
    with torch.no_grad():
        layer.weight.mul_(1.7), whole.weight.mul_(1.7)
    assert torch.equal(layer(x), whole(x))
    layer.reshard()
    fresh = pytk.nn.Linear(200, n, device=device, scheme=scheme)
    fresh.load_state_dict(get_model_state_dict(layer, options=StateDictOptions(full_state_dict=True)))
    assert_same_model(fresh, whole)


@pytest.mark.parametrize("scheme", ["fp8-block", "nvfp4"])
def test_fsdps_policies(scheme, mesh, device):
    whole = pytk.nn.Linear(256, 300, device=device, scheme=scheme)
    policies = {
        "mp_policy": MixedPrecisionPolicy(torch.bfloat16),
        "offload_policy": CPUOffloadPolicy(pin_memory=device == "cuda"),
    }
    layer = fully_shard(copy.deepcopy(whole), mesh=mesh, **policies)
    x = torch.randn(3, 256, device=device, dtype=torch.bfloat16, requires_grad=True)
    got, expected = layer(x), whole.bfloat16()(x)
    assert torch.equal(got, expected)
    got.sum().backward()
    assert torch.equal(x.grad, *torch.autograd.grad(expected.sum(), x))


def test_fsdp_with_floats_that_cannot_be_freed(mesh, device, monkeypatch):
    """Pinned ones cannot, and a machine with no GPU has none of those."""
    monkeypatch.setattr(torch.UntypedStorage, "resizable", lambda storage: False)
    whole, x = pytk.nn.Linear(256, 301, device=device, scheme="nvfp4"), torch.randn(3, 256, device=device)
    assert torch.equal(fully_shard(copy.deepcopy(whole), mesh=mesh)(x), whole(x))


def test_what_fsdp_cannot_do_is_named(mesh, device):
    with pytest.raises(ValueError, match="only along dimension 0"):
        fully_shard(pytk.nn.Linear(32, 32, False, device), mesh=mesh, shard_placement_fn=lambda _: Shard(1))
    layer = fully_shard(pytk.nn.Linear(32, 32, device=device).requires_grad_(), mesh=mesh)
    with pytest.raises(RuntimeError, match="cannot train a quantised weight"):
        layer(torch.ones(2, 32, device=device)).sum().backward()
