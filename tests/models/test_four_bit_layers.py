"""Layers and models in INT4 and MXFP4: group sizes, g_idx, and what is saved of them."""

import copy
import io
import pickle

import numpy as np
import oracle
import pytest
import safetensors.torch
import torch
from four_bit_oracle import Plain
from inputs import ROOT
from layer_oracle import FOUR_BIT, assert_output, stored_weight
from tiny_models import (
    assert_same_model,
    assert_same_weight,
    gpt2,
    llama,
    logits,
    mixture,
    quantized,
    quantized_weights,
)

import pytk

# In the order of their places in a state dict's header, from 4.
STORED = [(scheme, None, False) for scheme in FOUR_BIT] + [
    (scheme, group_size, scattered)
    for scheme in ("int4", "int4-fp8")
    for scattered, sizes in ((False, (32, 64, -1)), (True, (32, 64, 128)))
    for group_size in sizes
]


def layer_of(plain, device="cpu"):
    n, k = plain.codes.shape
    layer = pytk.nn.Linear(k, n, False, device, scheme=plain.scheme, group_size=plain.group_size)
    layer.weight = plain.weight(device, dtype=torch.float32)
    return layer


def stored_plain(scheme, group_size, scattered):
    """What tests/stored/four_bit_* were made from. It draws no random number, so it never changes."""
    count = 5 if "mxfp4" in scheme else 1 if group_size == -1 else -(-150 // (group_size or 128))
    codes, each = (np.arange(18 * k).reshape(18, k) ** 2 % 251 for k in (150, count))
    if "mxfp4" in scheme:
        return Plain(scheme, codes % 16, 118 + each % 8)
    g_idx = np.arange(150) * 7 % 150 // group_size if scattered else None
    return Plain(scheme, codes % 16, (each % 29 - 14) / 256, each % 16, group_size, g_idx)


@pytest.mark.parametrize("place", range(4, 4 + len(STORED)))
def test_stored_state_dicts_and_pickles_still_open(place, device):
    plain, x = stored_plain(*STORED[place - 4]), torch.randn(3, 150, device=device)
    stored = safetensors.torch.load_file(ROOT / "tests/stored/four_bit_v2.safetensors")
    layer = pytk.nn.Linear(150, 18, False, device, scheme=plain.scheme, group_size=plain.group_size)
    layer.load_state_dict({key.split(".")[1]: t for key, t in stored.items() if key.startswith(f"{place}.")})
    pickled = torch.load(ROOT / "tests/stored/four_bit_v1.pt", device, weights_only=True)[place - 4]
    assert layer.format[1] == place
    for weight in layer.weight, pickled:
        assert_same_weight(weight, plain.weight(device, dtype=torch.float32))
    assert_output(layer(x), x, plain.values(), None, plain.scheme)


@pytest.mark.parametrize(
    ("make", "scheme", "group_size"),
    [
        (llama, "int4", 32),
        (gpt2, "int4-fp8", 4096),
        (lambda device: mixture("qwen3_moe", device), "int4", 64),
        (lambda device: mixture("gpt_oss", device), "mxfp4-fp8", None),
    ],
    ids=["llama", "gpt2", "qwen3_moe", "gpt_oss"],
)
def test_a_model_is_quantised_saved_and_loaded(make, scheme, group_size, device, tmp_path):
    floats = make(device)
    model, reference = quantized(copy.deepcopy(floats), scheme, group_size=group_size), copy.deepcopy(floats)
    for name, weight in quantized_weights(model).items():
        own, is_turned = floats.get_parameter(name), "transposed" in weight.parts()
        values = stored_weight(own.mT if is_turned else own, scheme, -1 if group_size == 4096 else group_size)
        np.testing.assert_array_equal(oracle.values(weight.mT if is_turned else weight), values)
        reference.get_parameter(name).data.copy_(weight)
    expected = logits(model)
    # The median, since rounding can send a token to another expert.
    errors = (expected - logits(reference)).norm(dim=-1) / expected.norm(dim=-1)
    assert errors.median() < (0.1 if "fp8" in scheme else 0.03)

    safetensors.torch.save_model(model, tmp_path / "model.safetensors")
    fresh = quantized(floats, scheme, group_size=group_size)
    for weight in quantized_weights(fresh).values():
        weight.zero_()
    safetensors.torch.load_model(fresh, tmp_path / "model.safetensors")
    assert_same_model(fresh, model)
    assert torch.equal(logits(fresh), expected)


def test_a_layer_keeps_its_group_size():
    linear, x = torch.nn.Linear(200, 24), torch.randn(3, 200)
    layer = pickle.loads(pickle.dumps(pytk.nn.Linear.from_linear(linear, "int4", group_size=32)))
    assert "scheme='int4', group_size=32" in repr(layer)
    assert_output(layer(x), x, stored_weight(linear.weight, "int4", 32), linear.bias, "int4")
    values = stored_weight(new := torch.randn(24, 200), "int4", 32)
    assert_output(torch.func.functional_call(layer, {"weight": new}, x), x, values, linear.bias, "int4")
    layer.load_state_dict({"weight": new}, strict=False)
    assert_output(layer(x), x, values, linear.bias, "int4")


@pytest.mark.parametrize("k", [32, 100, 128])
def test_a_whole_rows_scale_stays_one_through_its_parts(k):
    layer, fresh = (pytk.nn.Linear(k, 8, scheme="int4", group_size=-1) for _ in range(2))
    layer.weight = pytk.QuantizedTensor.from_parts(**layer.weight.parts())
    fresh.load_state_dict(layer.state_dict())
    assert_same_weight(fresh.weight, layer.weight)


@pytest.mark.parametrize("scheme", ["int4", "mxfp4"])
def test_the_stored_scales_are_out_of_reach(scheme):
    layer = layer_of(plain := Plain.random(scheme, 16, 128))
    with pytest.raises(TypeError):
        layer.weight_scale *= 2
    with pytest.raises(TypeError, match=r"no weight_scale to set.*weight\.parts\(\)"):
        layer.weight_scale = torch.tensor(2.0)
    np.testing.assert_array_equal(oracle.values(layer.weight), plain.values())


def test_a_g_idx_that_was_never_loaded_takes_no_values():
    layer = layer_of(Plain.random("int4", 16, 256, scattered=True)).to_empty(device="cpu")
    layer.weight_order.zero_()
    with pytest.raises(ValueError, match="g_idx is unset"):
        layer.reset_parameters()


def test_another_group_size_is_refused():
    with pytest.raises(RuntimeError, match=r"saved as int4 \[8, 256\]; the layer is int4, group_size=-1"):
        pytk.nn.Linear(256, 8, scheme="int4", group_size=-1).load_state_dict(
            pytk.nn.Linear(256, 8, scheme="int4").state_dict()
        )
    model = torch.nn.Sequential(torch.nn.Linear(256, 512), torch.nn.Linear(512, 8))
    with pytest.raises(ValueError, match="at least K = 512 for a whole row; got 256"):
        quantized(model, "int4", group_size=256)
    assert not quantized_weights(model)
    with pytest.raises(ValueError, match="already quantised, as int4, group_size=64"):
        quantized(quantized(model, "int4", group_size=64), "int4", group_size=32)


@pytest.mark.parametrize("scheme", ["int4", "int4-fp8"])
def test_g_idx_survives_copies_and_state_dicts(scheme, device):
    plain, x = Plain.random(scheme, 40, 200, group_size=64, scattered=True), torch.randn(3, 200).to(device)
    layer = layer_of(plain).to(device)
    state = safetensors.torch.load(safetensors.torch.save(layer.state_dict()))
    copies = [copy.deepcopy(layer).half().float(), pickle.loads(pickle.dumps(layer))]
    for given in state, layer.state_dict(keep_vars=True):
        for place, assign in (device, False), ("meta", True):
            copies.append(pytk.nn.Linear(200, 40, False, place, scheme=scheme, group_size=64))
            copies[-1].load_state_dict(given, assign=assign)
    for same in copies:
        assert_same_weight(same.to(device).weight, plain.weight(device, dtype=torch.float32))
        assert_output(same(x), x, plain.values(), None, scheme)

    with pytest.raises(RuntimeError, match=r"weight_order must be a torch\.Tensor"):
        layer.load_state_dict({key: entry for key, entry in state.items() if key != "weight_order"})
    for scattered in True, False:
        other = Plain.random(scheme, 40, 200, group_size=64, scattered=scattered)
        layer.load_state_dict(layer_of(other).state_dict())
        assert_output(layer(x), x, other.values(), None, scheme)


def test_g_idx_is_traced_and_passes_gradients(device):
    plain, x = Plain.random("int4", 40, 200, scattered=True), torch.randn(3, 200, device=device)
    layer = layer_of(plain, device)
    torch.export.save(torch.export.export(layer, (x,)), saved := io.BytesIO())
    assert torch.equal(torch.export.load(io.BytesIO(saved.getvalue())).module()(x), layer(x))
    torch.compiler.reset()
    for run in layer, torch.compile(layer, fullgraph=True, backend="aot_eager"):
        assert_output(out := run(x.requires_grad_()), x, plain.values(), None, "int4")
        (of_x,) = torch.autograd.grad(out.sum(), x)
        np.testing.assert_allclose(oracle.values(of_x[0]), plain.values().sum(0), atol=1e-5)
