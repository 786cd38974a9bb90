"""INT4 and MXFP4 in compressed-tensors' formats and in gpt-oss's, and what pytk saves of its own."""

import contextlib

import architectures
import pytest
import torch
import transformers
from checkpoint_files import (
    edit_settings,
    edit_tensors,
    matrices_of,
    settings_of,
    write_with_compressed_tensors,
)
from four_bit_oracle import Plain
from inputs import ROOT
from layer_oracle import FOUR_BIT
from safetensors.torch import load_file
from tiny_models import (
    assert_same_model,
    assert_same_weight,
    by_load_checkpoint,
    edit_json,
    either_loader,
    error,
    experts_of,
    gpt2,
    llama,
    logits,
    mixture,
    quantized,
    quantized_weights,
)

import pytk

INT4 = {"type": "int", "num_bits": 4}
EXPERTS = "model.layers.0.mlp.experts"


def small_llama(**settings):
    return llama(num_hidden_layers=1, **{"intermediate_size": 128} | settings)


def assert_same_values(ours, theirs):
    """Other libraries round each product of a code and a scale to bf16."""
    ours, theirs = ({name: w.bfloat16() for name, w in matrices_of(m).items()} for m in (ours, theirs))
    torch.testing.assert_close(ours, theirs, rtol=0, atol=0)


def by_transformers(folder, **options):
    model, info = transformers.AutoModelForCausalLM.from_pretrained(
        folder, device_map="cpu", output_loading_info=True, **options
    )
    assert not info["missing_keys"] and not quantized_weights(model)
    logits(model)  # which unpacks the weights
    return model


def schemes_of(model):
    return {weight.scheme for weight in quantized_weights(model).values()}


# Each token takes every expert, so that rounding cannot tip a near tie in the router.
@pytest.mark.parametrize(
    "make", [small_llama, lambda: mixture("qwen3_moe", top_k=4)], ids=["dense", "experts"]
)
@pytest.mark.parametrize(
    ("preset", "format", "scheme"),
    [
        ("W4A16", None, "int4"),
        ("W4A16_ASYM", None, "int4"),
        ({"weights": INT4 | {"strategy": "channel", "symmetric": False}}, None, "int4"),
        ({"weights": INT4 | {"group_size": 32, "actorder": "weight"}}, None, "int4"),
        ("W4AFP8", "naive-quantized", "int4-fp8"),
        ("W4AFP8", "pack-quantized", "int4-fp8"),
        ("W4A8", None, "int4"),
        ("MXFP4A16", None, "mxfp4"),
        ("MXFP4", None, "mxfp4"),
    ],
)
def test_files_from_compressed_tensors(preset, format, scheme, make, device, tmp_path):
    groups = {preset: ["Linear"]} if isinstance(preset, str) else {"a": preset | {"targets": ["Linear"]}}
    theirs = write_with_compressed_tensors(make(), tmp_path, groups, format)
    lacks_activations = preset in ("W4A8", "MXFP4")
    with (
        pytest.warns(UserWarning, match="leaves in 16 bits")
        if lacks_activations
        else contextlib.nullcontext()
    ):
        model = pytk.from_pretrained(tmp_path, device_map=device)
        assert_same_model(by_load_checkpoint(tmp_path, device), model)
    assert schemes_of(model) == {scheme}
    assert_same_values(model, theirs)
    floats = make()
    for name, parameter in floats.named_parameters():
        own = model.get_parameter(name)
        assert isinstance(own, pytk.QuantizedTensor) == ("proj" in name)
        parameter.data.copy_(own + 0)
    assert error(logits(model), logits(floats)) < (0.16 if "fp8" in scheme else 0.06)
    model.save_pretrained(again := tmp_path / "again")
    assert_same_model(pytk.from_pretrained(again, device_map=device), model)
    assert not settings_of(again)["pytk"]["float_layers"]
    if settings_of(again)["quant_method"] != "awq":
        assert_same_values(by_transformers(again), theirs)


@either_loader
def test_groups_that_only_their_targets_tell_apart(load, tmp_path):
    """With K = 128, the first two have tensors of the same shapes, and so have the last two."""
    groups = {
        "W4A16": ["re:.*[qkv]_proj"],
        "W4AFP8": ["re:.*o_proj"],
        "W8A8": ["model.layers.0.mlp.up_proj"],
        "a": {"targets": ["Linear"], "weights": INT4 | {"strategy": "channel"}},
    }
    theirs = write_with_compressed_tensors(small_llama(hidden_size=128), tmp_path, groups)
    assert_same_values(model := load(tmp_path, "cpu"), theirs)
    schemes = {name.split(".")[-2][:-5]: weight.scheme for name, weight in quantized_weights(model).items()}
    assert schemes == dict.fromkeys(["q", "k", "v", "gate", "down"], "int4") | {"o": "int4-fp8", "up": "int8"}
    model.save_pretrained(again := tmp_path / "again")
    assert_same_model(load(again, "cpu"), model)
    assert_same_values(by_transformers(again), theirs)


@pytest.mark.parametrize(
    ("preset", "message"),
    [("W8A16", "'int 8 group 128' weights"), ("W5A16", "'int 5 group 128' weights"), ("MXFP8A16", "float 8")],
)
def test_other_widths_are_named(preset, message, tmp_path):
    write_with_compressed_tensors(small_llama(), tmp_path, {preset: ["Linear"]})
    with pytest.raises(ValueError, match=message):
        pytk.from_pretrained(tmp_path)


@pytest.mark.parametrize(
    ("preset", "tensors", "message"),
    [
        ("W4A16", {"weight_zero_point": torch.ones(16, 2).int()}, "zero_point is not zero"),
        ("W4A16", {"weight_shape": torch.tensor([128, 250])}, r"weight_shape is \[128, 250\]"),
        ("W4A16", {"weight_scale": torch.ones(128, 4)}, r"weight_scale is torch.float32 \[128, 4\]"),
        ("W4A16", {"weight_global_scale": torch.ones(1)}, "weight_global_scale, which the model's layers"),
        ("W4A16_ASYM", {"weight_zero_point": None}, "no tensor .*up_proj.weight_zero_point"),
        ("W4AFP8", {"weight": torch.full((128, 256), 8).char()}, "values beyond -8 to 7"),
        ("MXFP4A16", {"weight_scale": torch.full((128, 8), 255).byte()}, "NaN"),
        ("MXFP4A16", {"weight_scale": torch.ones(128, 8)}, "weight_scale is torch.float32"),
    ],
)
def test_a_damaged_layer_is_named(preset, tensors, message, tmp_path):
    write_with_compressed_tensors(small_llama(), tmp_path, {preset: ["Linear"]})
    edit_tensors(tmp_path, {f"model.layers.0.mlp.up_proj.{leaf}": t for leaf, t in tensors.items()})
    with pytest.raises(ValueError, match=message):
        pytk.from_pretrained(tmp_path)


def write_gpt_oss(folder):
    """As OpenAI's, its sizes are no multiples of 128. Returns the values, as transformers decodes them."""
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    (model := mixture("gpt_oss", hidden=160, inner=96)).save_pretrained(folder)
    tensors = {}
    for leaf in "gate_up_proj", "down_proj":
        weight = getattr(experts_of(model), leaf)
        parts = Plain.random("mxfp4", *weight.mT.shape).arguments()
        blocks, scales = parts["data"].unflatten(-1, (-1, 16)), parts["scale"] - 3
        tensors |= {
            f"{EXPERTS}.{leaf}{end}": t for end, t in {"": None, "_blocks": blocks, "_scales": scales}.items()
        }
        weight.data.copy_(convert_moe_packed_tensors(blocks, scales))
    edit_tensors(folder, tensors)
    spared = ["model.layers.*.self_attn", "model.layers.*.mlp.router", "model.embed_tokens", "lm_head"]
    settings = {"quant_method": "mxfp4", "modules_to_not_convert": spared}
    edit_json(folder / "config.json", quantization_config=settings)
    return model


@either_loader
def test_gpt_oss_loads_runs_and_is_saved_as_it_came(load, device, tmp_path):
    theirs, model = write_gpt_oss(tmp_path), load(tmp_path, device)
    assert schemes_of(model) == {"mxfp4"} and len(quantized_weights(model)) == 2
    assert_same_values(model, theirs)
    assert error(logits(model), logits(theirs)) < 0.06
    model.save_pretrained(again := tmp_path / "again")
    torch.testing.assert_close(
        *(load_file(f / "model.safetensors") for f in (again, tmp_path)), rtol=0, atol=0
    )
    assert_same_model(load(again, device), model)
    unpacking = transformers.Mxfp4Config(dequantize=True)
    assert_same_values(by_transformers(again, quantization_config=unpacking), theirs)


def test_gpt_oss_with_fp8_activations(device, tmp_path):
    theirs, model = write_gpt_oss(tmp_path), pytk.from_pretrained(tmp_path, "mxfp4-fp8", device_map=device)
    assert schemes_of(model) == {"mxfp4-fp8"} and error(logits(model), logits(theirs)) < 0.1
    assert_same_values(model, theirs)
    model.save_pretrained(tmp_path / "again")
    assert_same_model(pytk.from_pretrained(tmp_path / "again"), model)

    scales = load_file(tmp_path / "model.safetensors")[key := f"{EXPERTS}.down_proj_scales"]
    scales[2, 5, 0] = 90
    edit_tensors(tmp_path, {key: scales})
    with pytest.raises(ValueError, match=r"expert 2 of .*down_proj.*mxfp4"):
        pytk.from_pretrained(tmp_path, "mxfp4-fp8", device_map=device)
    assert experts_of(pytk.from_pretrained(tmp_path)).down_proj.parts()["scale"].equal(scales)


@either_loader
@pytest.mark.parametrize(
    ("tensors", "message"),
    [
        ({"scales": None}, "no tensor .*down_proj_scales"),
        ({"blocks": None}, "neither .*down_proj_blocks"),
        ({"blocks": torch.ones(3, 160, 3, 16).byte()}, "the model has 4 experts"),
        ({"scales": torch.ones(4, 3, 160).byte()}, r"down_proj_scales is torch.uint8 \[3, 160\]"),
        ({"offsets": torch.ones(4)}, "down_proj_offsets, which the model's experts cannot use"),
    ],
)
def test_damaged_gpt_oss_experts_are_named(tensors, message, load, tmp_path):
    write_gpt_oss(tmp_path)
    edit_tensors(tmp_path, {f"{EXPERTS}.down_proj_{end}": tensor for end, tensor in tensors.items()})
    with pytest.raises(ValueError, match=message):
        load(tmp_path, "cpu")


@pytest.mark.parametrize(
    ("make", "scheme", "group_size", "floats"),
    [
        *((small_llama, scheme, None, 0) for scheme in FOUR_BIT),
        (small_llama, "int4", -1, 0),
        (lambda: small_llama(intermediate_size=208), "int4", 64, 0),
        (lambda: small_llama(intermediate_size=204), "int4", 32, 1),
        (lambda: small_llama(intermediate_size=208), "mxfp4", None, 1),
        (gpt2, "int4", 32, 8),
        (lambda: mixture("mixtral", inner=96), "int4", None, 0),
        (lambda: mixture("gpt_oss"), "int4", 64, 2),
    ],
)
def test_pytks_own_weights_are_saved_for_any_library(make, scheme, group_size, floats, device, tmp_path):
    (source := make()).save_pretrained(tmp_path)
    model = pytk.from_pretrained(tmp_path, scheme, group_size=group_size, device_map=device)
    assert_same_model(model, quantized(source, scheme, group_size=group_size))
    model.save_pretrained(saved := tmp_path / "saved")
    assert len(settings_of(saved)["pytk"]["float_layers"]) == floats
    assert_same_model(pytk.from_pretrained(saved, device_map=device), model)
    assert_same_model(by_load_checkpoint(saved, device), model)
    assert_same_values(by_transformers(saved), model)


@either_loader
def test_a_stored_folder_still_opens(load, device):
    """It has repeated scales, FP8 activations, and layers that are stored as values."""
    folder = ROOT / "tests/stored/pretrained_four_bit"
    source, weights = load_file(folder / "../pretrained_four_bit_source.safetensors"), {}
    for key, weight in source.items():
        name, scheme, size = key.split()
        weights[name] = pytk.quantize_weight(weight, scheme, group_size=int(size))
    loaded = quantized_weights(load(folder, device))
    assert loaded.keys() == weights.keys()
    for name, weight in weights.items():
        assert_same_weight(loaded[name].cpu(), weight)


def test_a_wrong_record_of_joined_groups_is_refused(tmp_path):
    quantized(small_llama(), "int4", group_size=32).save_pretrained(tmp_path)
    edit_settings(tmp_path, pytk={"version": 1, "group_sizes": {"group_0": 64}})
    with pytest.raises(ValueError, match="groups of 64, but its scales differ within one"):
        pytk.from_pretrained(tmp_path)


@pytest.mark.parametrize(("name", "scheme"), [("gemma3", "int4"), ("t5", "mxfp4")])
def test_renamed_keys_and_weights_that_are_read_at_loading(name, scheme, device, tmp_path):
    assert architectures.check(name, scheme, tmp_path, device) > 0.5
