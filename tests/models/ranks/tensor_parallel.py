"""pytk's styles, and transformers' tp_plan, against the unsharded layers."""

import copy

import numpy as np
import oracle
import pytest
import torch
import torch.distributed as dist
import transformers
from checkpoint_files import PACKINGS, write_model
from inputs import ROOT
from layer_oracle import SCHEMES, seen_input
from safetensors.torch import load_file
from tiny_models import assert_same_model, error, llama, logits, quantized, quantized_layers
from torch.distributed.tensor import DTensor, Replicate, Shard, parallel
from torch.distributed.tensor.parallel import parallelize_module

import pytk
from pytk.nn.parallel import ColwiseParallel, RowwiseParallel

every_scheme = pytest.mark.parametrize("scheme", SCHEMES)
SIZES = {"fp8": 150, "fp8-block": 512, "int8": 150, "nvfp4": 160}


def pair(mesh, scheme, k, n, style):
    """The whole layer, and a sharded one. Rank 1 starts with other weights, which rank 0's must replace."""
    torch.manual_seed(0)
    whole = pytk.nn.Linear(k, n, device=mesh.device_type, scheme=scheme)
    own = pytk.nn.Linear(k, n, scheme=scheme) if mesh.get_rank() else copy.deepcopy(whole)
    torch.manual_seed(1)
    return whole, parallelize_module(own, mesh, style)


def run(layer, x, gradient):
    x = x.clone().requires_grad_()
    out = layer(x)
    of_x, of_bias = torch.autograd.grad(out, (x, layer.bias), gradient)
    return out, of_x, of_bias.full_tensor() if isinstance(of_bias, DTensor) else of_bias


@every_scheme
def test_columns(scheme, mesh, device):
    n = SIZES[scheme] - 2 * (scheme == "nvfp4")
    whole, sharded = pair(mesh, scheme, 272, n, ColwiseParallel(output_layouts=Replicate()))
    x, gradient = torch.randn(2, 6, 272, device=device), torch.randn(2, 6, n, device=device)
    expected, got = run(whole, x, gradient), run(sharded, x, gradient)
    assert sharded.out_features * mesh.size() == n and torch.equal(got[0], expected[0])
    torch.testing.assert_close(got, expected)


@every_scheme
@pytest.mark.parametrize("layout", [Replicate(), Shard(1)], ids=["replicated", "by tokens"])
def test_rows(scheme, layout, mesh, device):
    style = RowwiseParallel(input_layouts=Replicate(), output_layouts=layout)
    whole, sharded = pair(mesh, scheme, k := SIZES[scheme], 72, style)
    x, gradient = torch.randn(2, 6, k, device=device), torch.randn(2, 6, 72, device=device)
    own = torch.arange(6).chunk(mesh.size())[mesh.get_rank()] if layout == Shard(1) else torch.arange(6)
    seen = np.concatenate([seen_input(part, scheme) for part in x.chunk(mesh.size(), -1)], -1)
    exact = seen @ oracle.values(whole.dequantized_weight()).T + oracle.values(whole.bias)
    np.testing.assert_allclose(oracle.values(sharded(x)), exact[:, own], atol=1e-5 if x.is_cpu else 2e-3)

    # With the largest value in both halves, each rank finds the scale that the whole row has.
    x[..., 0] = x[..., -1] = 8
    expected, got = run(whole, x, gradient), run(sharded, x, gradient[:, own])
    torch.testing.assert_close(got, (expected[0][:, own], *expected[1:]))

    state = copy.deepcopy(sharded.state_dict())
    assert all(name.startswith(f"row_shard_{mesh.get_rank()}_of_{mesh.size()}.") for name in state)
    sharded.reset_parameters()
    sharded.load_state_dict(state)
    assert torch.equal(sharded(x), got[0])


def mlp(device, scheme=None, **options):
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(32, 64), torch.nn.Linear(64, 8)).to(device)
    return quantized(model, scheme, **options) if scheme else model


def test_a_layer_that_was_skipped_is_sharded_as_torch_would(mesh, device):
    model, x = mlp(device, "fp8", skip="1"), torch.randn(4, 32, device=device)
    expected = model(x)
    parallelize_module(model, mesh, {"0": ColwiseParallel(), "1": RowwiseParallel()})
    torch.testing.assert_close(model(x), expected)


def test_clipping_finds_one_norm(mesh, device):
    whole, sharded, x = mlp(device, "nvfp4"), mlp(device, "nvfp4"), torch.randn(4, 32, device=device)
    parallelize_module(sharded, mesh, {"0": ColwiseParallel(), "1": RowwiseParallel()})
    for model in whole, sharded:
        model(x).square().sum().backward()
    expected, got = (torch.nn.utils.clip_grad_norm_(model.parameters(), 0.1) for model in (whole, sharded))
    assert expected > 1
    torch.testing.assert_close(got.full_tensor(), expected)
    for model in whole, sharded:
        torch.optim.SGD([p for p in model.parameters() if p.requires_grad], 1).step()
    for first, second in zip(sharded, whole, strict=True):
        torch.testing.assert_close(first.bias.full_tensor(), second.bias)


def test_torchs_own_styles_are_refused(mesh, device):
    for style in parallel.ColwiseParallel(), parallel.RowwiseParallel():
        with pytest.raises(TypeError, match=r"0\.weight is quantised.*pytk\.nn\.parallel"):
            parallelize_module(mlp(device, "fp8"), mesh, {"0": style})


@pytest.mark.parametrize(
    ("scheme", "k", "n", "style", "message"),
    [
        ("fp8-block", 128, 384, ColwiseParallel, "out_features is 384, and shards of 192 would cut a scale"),
        ("fp8-block", 384, 128, RowwiseParallel, "in_features is 384, and shards of 192 would cut"),
        ("nvfp4", 48, 16, RowwiseParallel, "nvfp4 needs a multiple of 16"),
        ("fp8", 16, 7, ColwiseParallel, "cannot share evenly"),
    ],
)
def test_shards_that_do_not_fit_are_refused(scheme, k, n, style, message, mesh):
    if mesh.size() == 1:
        pytest.skip("one rank cuts nothing")
    with pytest.raises(ValueError, match=message):
        pair(mesh, scheme, k, n, style())


@pytest.mark.parametrize(("scheme", "style"), [("nvfp4", ColwiseParallel), ("fp8", RowwiseParallel)])
def test_shards_in_format_1_still_load(scheme, style, mesh):
    if mesh.size() == 1:
        pytest.skip("they are two ranks' shards")
    shards, source = (
        load_file(ROOT / f"tests/stored/{name}_v1.safetensors") for name in ("shards", "linear")
    )
    whole = pytk.nn.Linear(*source["weight"].shape[::-1], scheme=scheme)
    sharded = parallelize_module(copy.deepcopy(whole), mesh, style())
    whole.load_state_dict({name: source[name] for name in ("weight", "bias")})
    own = [name for name in shards if name.startswith(scheme) and f"_{mesh.get_rank()}_of_" in name]
    sharded.load_state_dict({name.removeprefix(f"{scheme}."): shards[name] for name in own})
    assert torch.equal(sharded.weight, whole.weight.chunk(2, int(style is RowwiseParallel))[mesh.get_rank()])
    assert torch.equal(sharded.bias.full_tensor(), whole.bias)


@pytest.mark.parametrize(("scheme", "is_quantized"), [*((s, True) for s in SCHEMES), ("fp8", False)])
def test_transformers_tp_plan_loads_runs_and_saves(scheme, is_quantized, mesh, device, folder):
    whole = llama(attention_bias=True, num_hidden_layers=1, vocab_size=256)
    if mesh.get_rank() == 0:
        (quantized(copy.deepcopy(whole), scheme) if is_quantized else whole).save_pretrained(folder / "in")
    dist.barrier()
    config = transformers.distributed.DistributedConfig(tp_size=mesh.size())
    model = pytk.from_pretrained(folder / "in", scheme, distributed_config=config)
    layers = quantized_layers(model)
    down = layers["model.layers.0.mlp.down_proj"]
    # With one rank, transformers shards nothing.
    own = down.weight.to_local() if mesh.size() > 1 else down.weight
    assert len(layers) == 8 and down.in_features == 512 == own.shape[1] * mesh.size()
    assert error(logits(model), logits(quantized(whole, scheme))) < 0.08
    model.save_pretrained(folder / "out")
    dist.barrier()
    assert_same_model(pytk.from_pretrained(folder / "out"), whole)


@pytest.mark.parametrize("packing", [*PACKINGS, "mxfp4"])
def test_transformers_tp_plan_with_4_bit_checkpoints(packing, mesh, device, folder):
    if mesh.get_rank() == 0:
        source = llama(num_hidden_layers=1, vocab_size=256)
        if packing == "mxfp4":
            quantized(source, packing).save_pretrained(folder / "in")
        else:
            write_model(source, folder / "in", packing, 64)
    dist.barrier()
    config = transformers.distributed.DistributedConfig(tp_size=mesh.size())
    model = pytk.from_pretrained(folder / "in", distributed_config=config)
    whole = pytk.from_pretrained(folder / "in", device_map=device)
    assert error(logits(model), logits(whole)) < 0.02
    model.save_pretrained(folder / "out")
    dist.barrier()
    assert_same_model(pytk.from_pretrained(folder / "out"), whole)
