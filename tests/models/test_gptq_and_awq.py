"""GPTQ and AWQ checkpoints: auto-round's own files, and those built from the published layouts."""

import json
import shutil
import warnings

import numpy as np
import oracle
import pytest
import torch
import transformers
from checkpoint_files import (
    GPTQ,
    PACKINGS,
    edit_settings,
    edit_tensors,
    matrices_of,
    settings_of,
    write_model,
)
from four_bit_oracle import Plain
from layer_oracle import assert_output
from safetensors.torch import load_file, save_file
from tiny_models import (
    assert_same_model,
    either_loader,
    error,
    llama,
    logits,
    mixture,
    quantized_weights,
)
from write_auto_round_files import CASES, FOLDER, digest

import pytk

UP = "model.layers.0.mlp.up_proj"


def copy_of(case, tmp_path):
    return shutil.copytree(FOLDER / case, tmp_path / case, copy_function=shutil.copyfile)


def with_float_weights(model):
    floats = transformers.AutoModelForCausalLM.from_config(model.config, dtype=model.dtype).eval()
    for name, parameter in floats.named_parameters():
        parameter.data.copy_(model.get_parameter(name) + 0)
    return floats


@either_loader
@pytest.mark.parametrize("case", CASES)
def test_files_from_auto_round(case, load, device, tmp_path):
    with warnings.catch_warnings():
        warnings.simplefilter("error", UserWarning)
        model = load(FOLDER / case, device)
    expected, matrices = json.loads((FOLDER / case / "values.json").read_text()), matrices_of(model)
    assert {name: digest(matrices[name]) for name in expected} == expected
    weights = quantized_weights(model).values()
    assert {weight.scheme for weight in weights} == {"int4"}
    assert sum(weight.numel() for weight in weights) == sum(matrices[name].numel() for name in expected)
    assert error(logits(model), logits(with_float_weights(model))) < 0.005
    model.save_pretrained(tmp_path)
    assert_same_model(again := load(tmp_path, device), model)
    assert torch.equal(logits(again), logits(model))


@pytest.mark.parametrize("case", ["gptq", "gptq_rows", "gptq_conv1d", "gptq_experts", "awq"])
def test_transformers_reads_them_once_saved(case, tmp_path):
    (model := pytk.from_pretrained(FOLDER / case)).save_pretrained(tmp_path)
    theirs = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, device_map="cpu")
    assert error(logits(theirs), logits(model)) < 0.005
    expected, matrices = json.loads((FOLDER / case / "values.json").read_text()), matrices_of(theirs)
    assert {name: digest(matrices[name]) for name in expected} == expected


def assert_same_tensors(first, second):
    torch.testing.assert_close(*(load_file(f / "model.safetensors") for f in (first, second)), rtol=0, atol=0)


def test_experts_with_zero_points_are_saved_as_auto_round_saved_them(tmp_path):
    """It stored the float weights in fp32."""
    pytk.from_pretrained(FOLDER / "awq_experts", dtype=torch.float32).save_pretrained(tmp_path)
    assert_same_tensors(tmp_path, FOLDER / "awq_experts")
    saved, source = settings_of(tmp_path), settings_of(FOLDER / "awq_experts")
    assert all(saved[key] == source[key] for key in ("quant_method", "version", "bits", "group_size"))
    assert set(saved["modules_to_not_convert"]) == set(source["modules_to_not_convert"])


def assert_values(model, values):
    matrices = matrices_of(model)
    for name, expected in values.items():
        np.testing.assert_array_equal(oracle.values(matrices[name]), expected, name)


@either_loader
@pytest.mark.parametrize(("packing", "lowest"), [("gptq", 1), ("gptq_v2", 0)])
def test_desc_act_loads_runs_and_is_saved_as_it_came(packing, lowest, load, device, tmp_path):
    source = llama(num_hidden_layers=1, intermediate_size=288)
    values = write_model(source, tmp_path, packing, 64, lambda name: "o_" not in name, lowest, desc_act=True)
    assert_values(model := load(tmp_path, device), values)
    assert error(logits(model), logits(with_float_weights(model))) < 0.02
    model.save_pretrained(again := tmp_path / "again")
    assert_same_tensors(again, tmp_path)
    wanted = GPTQ | {"group_size": 64, "desc_act": True, "checkpoint_format": packing}
    assert settings_of(again).items() >= wanted.items()
    assert_same_model(load(again, device), model)


@pytest.mark.parametrize(
    ("size", "inner", "scattered"),
    [(64, 128, lambda name: "attn" in name), (64, 96, lambda name: False)],
    ids=["desc_act beside them", "partial groups"],
)
def test_experts_that_awq_cannot_hold_are_saved_as_gptq(size, inner, scattered, tmp_path):
    values = write_model(mixture("qwen3_moe", inner=inner), tmp_path, "gptq_v2", size, scattered)
    assert_values(model := pytk.from_pretrained(tmp_path), values)
    model.save_pretrained(again := tmp_path / "again")
    assert_same_tensors(again, tmp_path)
    assert settings_of(again)["desc_act"] == scattered("attn")
    assert_same_model(pytk.from_pretrained(again), model)


@either_loader
@pytest.mark.parametrize("packing", ["gptq", "awq"])
def test_experts_whose_tensors_are_spread_over_shards(packing, load, tmp_path):
    """AutoGPTQ gives experts biases of zero too."""
    values = write_model(mixture("qwen3_moe"), tmp_path, packing, 64)
    tensors = load_file(tmp_path / "model.safetensors")
    tensors |= {f"{name}.bias": torch.zeros(len(weight)).half() for name, weight in values.items()}
    (tmp_path / "model.safetensors").unlink()
    files = {key: f"{index % 3}.safetensors" for index, key in enumerate(sorted(tensors))}
    for file in set(files.values()):
        save_file({key: tensor for key, tensor in tensors.items() if files[key] == file}, tmp_path / file)
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": files}))
    assert_values(load(tmp_path, "cpu"), values)


@either_loader
def test_desc_act_in_experts_is_refused(load, tmp_path):
    write_model(mixture("qwen3_moe"), tmp_path, "gptq", 64, lambda name: "2.down" in name, desc_act=True)
    with pytest.raises(ValueError, match=r"experts\.2\.down_proj has .*desc_act"):
        load(tmp_path, "cpu")


def load_layer(plain, packing, folder, device="cpu", **settings):
    (n, k), (pack, described) = plain.codes.shape, PACKINGS[packing]
    save_file({f"0.{leaf}": tensor for leaf, tensor in pack(plain).items()}, folder / "model.safetensors")
    config = {"quantization_config": described(plain.group_size) | settings}
    (folder / "config.json").write_text(json.dumps(config))
    model = torch.nn.Sequential(torch.nn.Linear(k, n, False, "meta", torch.bfloat16))
    return pytk.load_checkpoint(model, folder, device=device, progress=False)[0]


def assert_layer(layer, values):
    np.testing.assert_array_equal(layer.weight.dequantize(torch.float64).cpu().numpy(), values)
    x = torch.randn(3, layer.in_features, device=layer.weight.device).bfloat16()
    assert_output(layer(x), x, values, None, "int4")


@pytest.mark.parametrize("packing", PACKINGS)
def test_every_code_meets_every_zero_point(packing, device, tmp_path):
    """A zero point of 0 is among them, which GPTQ v1 stores as 15, and so are scales of both signs."""
    codes, zero_point = np.tile(np.arange(16), (16, 4)), np.stack([np.arange(16), np.arange(16) * 5 % 16], 1)
    plain = Plain("int4", codes, np.tile([1.0, -0.5], (16, 1)), zero_point, 32)
    assert_layer(layer := load_layer(plain, packing, tmp_path, device), plain.values())
    assert layer.weight.dequantize()[:2, 2:5].tolist() == [[2, 3, 4], [1, 2, 3]]


@pytest.mark.parametrize("packing", ["gptq", "pack-quantized"])
def test_alternating_groups(packing, device, tmp_path):
    codes, g_idx = torch.randint(16, (8, 256)).numpy(), np.arange(256) % 2
    plain = Plain("int4", codes, np.tile([1.0, 2.0], (8, 1)), np.full((8, 2), 8), 128, g_idx)
    assert_layer(load_layer(plain, packing, tmp_path, device), (codes - 8) * (1.0 + g_idx))


@pytest.mark.parametrize(
    ("packing", "n", "k", "size", "held"),
    [
        *((packing, 24, 4304, 32, 135) for packing in PACKINGS),
        *((packing, 13, 77, 64, 2) for packing in PACKINGS),
        ("gptq", 2880, 2880, 128, 23),
        ("awq", 8, 640, 256, 5),
        ("gptq", 8, 288, 96, 9),
        ("gptq", 8, 200, 1024, 1),
    ],
)
def test_partial_and_unusual_groups(packing, n, k, size, held, device, tmp_path):
    plain = Plain.random("int4", n, k, group_size=size)
    assert_layer(layer := load_layer(plain, packing, tmp_path, device), plain.values())
    assert layer.weight.parts()["scale"].shape == (n, held)


def test_a_wider_weight_is_not_taken_for_a_padded_one(tmp_path):
    load_layer(Plain.random("int4", 8, 128, group_size=64), "gptq", tmp_path)
    edit_tensors(tmp_path, {"0.g_idx": None})
    with pytest.raises(ValueError, match="qweight has 128 inputs; the model needs 96"):
        pytk.load_checkpoint(torch.nn.Sequential(torch.nn.Linear(96, 8, False)), tmp_path)


def test_large_groups_with_desc_act(tmp_path):
    plain = Plain.random("int4", 8, 640, group_size=256, scattered=True)
    assert_layer(load_layer(plain, "gptq", tmp_path, desc_act=True), plain.values())


def test_gptqmodels_ambiguous_zero_points_give_a_warning(tmp_path):
    plain = Plain.random("int4", 64, 128, group_size=32)
    with pytest.warns(UserWarning, match="zero points of 0.*gptq_v2"):
        load_layer(plain, "gptq", tmp_path, meta={"quantizer": ["gptqmodel:2.2.0"]})


@either_loader
def test_autogptqs_own_folder(load, tmp_path):
    """Its settings are in a file of their own, its tensors under another name, and every layer has a bias."""
    folder, settings = copy_of("gptq_rows", tmp_path), {"bits": 4, "group_size": -1, "desc_act": True}
    edit_tensors(folder, {f"{UP}.bias": torch.zeros(96).half()})
    (folder / "model.safetensors").rename(folder / "gptq_model-4bit--1g.safetensors")
    (folder / "quantize_config.json").write_text(json.dumps(settings))
    config = json.loads((folder / "config.json").read_text())
    del config["quantization_config"]
    (folder / "config.json").write_text(json.dumps(config))
    assert_same_model(load(folder, "cpu"), load(FOLDER / "gptq_rows", "cpu"))


def test_files_that_disagree_on_gptqs_version_are_refused(tmp_path):
    edit_settings(folder := copy_of("gptq_rows", tmp_path), checkpoint_format="gptq")
    (folder / "quantize_config.json").write_text('{"bits": 4, "checkpoint_format": "gptq_v2"}')
    with pytest.raises(ValueError, match=r"'gptq' in config\.json and 'gptq_v2' in quantize_config\.json"):
        pytk.from_pretrained(folder)


def test_another_tools_file_does_not_make_a_model_quantised(tmp_path):
    llama(num_hidden_layers=1).save_pretrained(tmp_path)
    (tmp_path / "quant_config.json").write_text('{"mode": "measure"}')
    assert pytk.from_pretrained(tmp_path, "int4").lm_head.scheme == "int4"


@pytest.mark.parametrize("case", ["gptq", "awq_experts"])
def test_fp8_activations_on_request(case, device, tmp_path):
    stored = pytk.from_pretrained(FOLDER / case, device_map=device)
    model = pytk.from_pretrained(FOLDER / case, "int4-fp8", device_map=device)
    assert {weight.scheme for weight in quantized_weights(model).values()} == {"int4-fp8"}
    torch.testing.assert_close(matrices_of(model), matrices_of(stored), rtol=0, atol=0)
    assert 0 < error(logits(model), logits(stored)) < 0.08
    model.save_pretrained(tmp_path)
    assert_same_model(pytk.from_pretrained(tmp_path), model)
    assert_same_model(pytk.load_checkpoint(with_float_weights(stored), tmp_path, scheme="int4"), stored)
    for options in {"scheme": "mxfp4"}, {"group_size": 128}:
        with pytest.raises(ValueError, match="already quantised, as int4"):
            pytk.from_pretrained(FOLDER / case, **options)


def test_fp16_scales_are_kept_in_a_bf16_model(tmp_path):
    model = pytk.from_pretrained(FOLDER / "gptq", dtype=torch.bfloat16)
    scales = load_file(FOLDER / "gptq/model.safetensors")[f"{UP}.scales"]
    assert (scales < 0).any() and not scales.bfloat16().half().equal(scales)
    assert model.get_submodule(UP).weight.parts()["scale"].equal(scales.T.float())
    model.save_pretrained(tmp_path)
    assert_same_model(pytk.from_pretrained(tmp_path), model)


@pytest.mark.parametrize("case", ["gptq", "awq_experts"])
def test_layers_offloaded_to_disk(case, tmp_path):
    places = {"model.layers.0": "disk"} | dict.fromkeys(
        ["model.embed_tokens", "model.norm", "model.rotary_emb", "lm_head"], "cpu"
    )
    model = pytk.from_pretrained(FOLDER / case, device_map=places, offload_folder=tmp_path)
    assert model.model.layers[0].self_attn.q_proj.weight.is_meta
    assert torch.equal(logits(model, "cpu"), logits(pytk.from_pretrained(FOLDER / case)))


@pytest.mark.parametrize(
    ("case", "changes", "message"),
    [
        ("gptq", {"bits": 8}, "uses 8 bits"),
        ("awq", {"bits": 3}, "uses 3 bits"),
        ("own_v1", {"extra_config": {"up_proj": {"bits": 2}}}, "2 bits in up_proj"),
        ("gptq", {"dynamic": {"+:.*up_proj": {"bits": 8}}}, r"8 bits in \+:"),
        ("own_v1", {"data_type": "mx_fp"}, "data_type 'mx_fp'"),
        ("own_v1", {"packing_format": "auto_round:fp8"}, "packing_format 'auto_round:fp8'"),
        ("own_v1", {"rotation_config": {"block_size": 32}}, "rotation_config"),
        ("gptq", {"group_size": 16}, "group_size 16"),
        ("awq", {"group_size": 64}, r"scales is torch.float16 \[3, 64\].* of shape \[2, 64\]"),
        ("gptq", {"checkpoint_format": "marlin"}, "packing 'marlin'"),
        ("gptq", {"checkpoint_format": "gptq", "format": "gptq_v2"}, "more than one packing"),
        ("gptq", {"checkpoint_format": "gptq_v2"}, "zero points of GPTQ v1, but the configuration says v2"),
        ("gptq", {"pack_dtype": "int16"}, "pack_dtype 'int16'"),
        ("awq", {"version": "gemv"}, "packing 'gemv'"),
        ("awq", {"quant_method": "gptq"}, r"qweight is torch.int32 \[96, 8\]"),
        ("awq", {"pytk": {"version": 2}}, "upgrade pytk"),
        ("awq", {"pytk": {"version": "1"}}, "must be an integer; got '1'"),
    ],
)
def test_a_wrong_configuration_is_named(case, changes, message, tmp_path):
    edit_settings(folder := copy_of(case, tmp_path), **changes)
    with pytest.raises(ValueError, match=message):
        pytk.from_pretrained(folder)


@either_loader
@pytest.mark.parametrize(
    ("tensors", "message"),
    [
        *(({leaf: None}, f"no tensor {UP}.{leaf}") for leaf in ("qweight", "qzeros", "scales")),
        ({"qweight": torch.zeros(16, 96, dtype=torch.int32)}, r"qweight is torch.int32 \[16, 96\]"),
        ({"qweight": torch.zeros(8, 96)}, "qweight is torch.float32"),
        ({"scales": torch.full((2, 96), torch.nan)}, "scales gives a scale that is NaN"),
        ({"g_idx": torch.zeros(64, dtype=torch.int32)}, "g_idx does not put 32 columns in each"),
        ({"g_idx": None}, "columns are reordered, but no .*g_idx"),
        ({"bias": torch.ones(96)}, "bias, which the model's layers cannot use"),
        ({"weight": torch.ones(96, 64)}, "weight, which the model's layers cannot use"),
        ({"act.scales": torch.ones(96)}, "act.scales, which scales an activation"),
    ],
)
def test_a_damaged_layer_is_named(tensors, message, load, tmp_path):
    edit_settings(folder := copy_of("gptq", tmp_path), desc_act=True)
    edit_tensors(folder, {f"{UP}.{leaf}": tensor for leaf, tensor in tensors.items()})
    with pytest.raises(ValueError, match=message):
        load(folder, "cpu")
