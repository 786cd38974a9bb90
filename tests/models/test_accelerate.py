"""Placing and offloading quantised models, with the real accelerate."""

import copy

import accelerate
import pytest
import torch
import transformers
from layer_oracle import SCHEMES
from tiny_models import assert_same_model, gpt2, llama, logits, quantized

import pytk

every_scheme = pytest.mark.parametrize("scheme", SCHEMES)


def device_map(device, offloaded):
    names = "model.embed_tokens", "model.layers.0", "model.norm", "model.rotary_emb", "lm_head"
    return dict.fromkeys(names, 0 if device == "cuda" else device) | {"model.layers.1": offloaded}


@every_scheme
@pytest.mark.parametrize("how", ["cpu_offload", "disk_offload", "dispatch_model"])
def test_offloading_gives_the_same_logits(scheme, how, device, tmp_path):
    model = quantized(llama(device), scheme)
    expected, original = logits(model), copy.deepcopy(model)
    if how == "cpu_offload":
        accelerate.cpu_offload(model, device)
    elif how == "disk_offload":
        accelerate.disk_offload(model, tmp_path, device)
    else:
        accelerate.dispatch_model(model, device_map(device, "disk"), offload_dir=tmp_path)
    assert model.model.layers[1].mlp.up_proj.weight.is_meta
    assert torch.equal(logits(model, device), expected) and torch.equal(logits(model, device), expected)
    accelerate.hooks.remove_hook_from_module(model, recurse=True)
    assert_same_model(model, original)


@every_scheme
@pytest.mark.parametrize("start", ["real", "empty", "empty, offloaded"])
def test_float_weights_are_quantised_as_they_load(scheme, start, device, tmp_path):
    (source := llama(device)).save_pretrained(tmp_path / "float")
    if start == "real":
        model = llama(device)
    else:
        with accelerate.init_empty_weights():
            model = llama()
    places = device_map(device, "disk" if "offloaded" in start else 0 if device == "cuda" else device)
    accelerate.load_checkpoint_and_dispatch(
        quantized(model, scheme), str(tmp_path / "float"), places, offload_folder=tmp_path / "offload"
    )
    assert torch.equal(logits(model, device), logits(quantized(source, scheme)))


def test_conv1d_layers_load_and_offload(device, tmp_path):
    (source := gpt2(device, tie_word_embeddings=False)).save_pretrained(tmp_path)
    model = quantized(gpt2(tie_word_embeddings=False), "fp8")
    accelerate.load_checkpoint_and_dispatch(model, str(tmp_path), {"": device})
    assert torch.equal(
        logits(accelerate.cpu_offload(model, device), device), logits(quantized(source, "fp8"))
    )


@pytest.mark.parametrize("scheme", ["fp8", "nvfp4"])
@pytest.mark.parametrize("when", ["after loading", "as it loads", "before saving"])
def test_a_block_on_disk(scheme, when, device, tmp_path):
    source = llama(device)
    (quantized(source, scheme) if when == "before saving" else source).save_pretrained(tmp_path / "in")
    options = {"device_map": device_map(device, "disk"), "offload_folder": tmp_path / "offload"}
    if when == "after loading":
        model = quantized(
            transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "in", **options), scheme
        )
    else:
        model = pytk.from_pretrained(tmp_path / "in", scheme, **options)
    assert model.model.layers[1].mlp.up_proj.weight.is_meta
    assert torch.equal(logits(model, device), logits(quantized(source, scheme)))
    model.save_pretrained(tmp_path / "out")
    assert torch.equal(logits(pytk.from_pretrained(tmp_path / "out", device_map=device)), logits(source))


def test_a_layer_that_stands_in_two_places_is_not_taken_for_the_others(tmp_path):
    shared = torch.nn.Linear(32, 32)
    model = quantized(
        torch.nn.Sequential(shared, torch.nn.Linear(32, 32), shared, torch.nn.Linear(32, 32)), "fp8"
    )
    expected = model(x := torch.randn(3, 32))
    accelerate.dispatch_model(model, {"0": "cpu", "1": "cpu", "2": "cpu", "3": "disk"}, offload_dir=tmp_path)
    assert torch.equal(model(x), expected)


def test_an_accelerators_saved_state(device, tmp_path):
    accelerate.state.AcceleratorState._reset_state(True)
    accelerator = accelerate.Accelerator(cpu=device == "cpu")
    model = accelerator.prepare(quantized(llama(), "nvfp4"))
    original = copy.deepcopy(model)
    accelerator.save_state(tmp_path)
    model.load_state_dict(llama().state_dict())
    accelerator.load_state(tmp_path)
    accelerate.state.AcceleratorState._reset_state(True)
    assert_same_model(model, original)
