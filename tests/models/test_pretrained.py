"""pytk.from_pretrained and save_pretrained."""

import copy
import gc
import io
import json
import os
import warnings
import weakref

import architectures
import numpy as np
import oracle
import pytest
import torch
import transformers
from checkpoint_files import edit_tensors
from inputs import E4M3, ROOT, assert_runs
from layer_oracle import SCHEMES, stored_weight
from safetensors.torch import load_file, save_file
from tiny_models import (
    TOKENS,
    assert_same_model,
    by_load_checkpoint,
    edit_json,
    either_loader,
    error,
    gpt2,
    llama,
    logits,
    quantized,
    quantized_layers,
)

import pytk

every_scheme = pytest.mark.parametrize("scheme", SCHEMES)
STORED = ROOT / "tests/stored"


def write_fp8(model, folder, scale_type=torch.float32, blocks=True):
    """As DeepSeek and Mistral publish theirs. Returns each weight's values."""
    model.save_pretrained(folder)
    tensors, values = load_file(folder / "model.safetensors"), {}
    for name in [name for name in tensors if name.endswith("_proj.weight") and ".experts." not in name]:
        data, scale = pytk.quantize(tensors[name], E4M3, "block" if blocks else "tensor")
        scale = (
            scale.log2().ceil().exp2().to(scale_type) if scale_type.itemsize == 1 else scale.to(scale_type)
        )
        tensors |= {name: data, f"{name}_scale_inv": scale}
        values[name] = oracle.values(data) * oracle.full_scale(scale.float(), data)
    save_file(tensors, folder / "model.safetensors")
    settings = {"quant_method": "fp8", "weight_block_size": [128, 128] if blocks else None}
    edit_json(folder / "config.json", quantization_config=settings)
    return values


def assert_weights(model, values):
    assert {f"{name}.weight" for name in quantized_layers(model)} == values.keys()
    for name, expected in values.items():
        np.testing.assert_allclose(oracle.values(model.get_parameter(name).float()), expected, rtol=2e-7)


@every_scheme
@either_loader
@pytest.mark.parametrize("make", [llama, gpt2])
def test_a_saved_model_loads_bit_for_bit(scheme, load, make, device, tmp_path):
    model = quantized(make(device), scheme)
    # These values are no 16-bit numbers, so the scales cannot be found again from saved floats.
    next(iter(quantized_layers(model).values())).weight.mul_(0).copy_(torch.randn(()) * 0.02)
    model.save_pretrained(tmp_path, max_shard_size="200KB")
    assert (
        json.loads((tmp_path / "config.json").read_text())["quantization_config"]["quant_method"]
        == "compressed-tensors"
    )
    loaded = load(tmp_path, device)
    assert_same_model(loaded, model)
    assert torch.equal(logits(loaded), logits(model))


def test_transformers_loads_them_with_no_pytk(device, tmp_path):
    models = {scheme: quantized(llama(), scheme, skip="lm_head") for scheme in SCHEMES}
    models |= {
        f"ragged {s}": quantized(llama(hidden_size=136, intermediate_size=208), s)
        for s in ("fp8-block", "nvfp4")
    }
    models |= {
        f"fp32 {s}": quantized(llama(dtype=torch.float32, tie_word_embeddings=True), s)
        for s in ("int8", "nvfp4")
    }
    models["gpt2"] = quantized(gpt2(), "fp8")
    models["mixed"] = mixed = llama()
    for block, scheme in zip(
        [m for layer in mixed.model.layers for m in (layer.mlp, layer.self_attn)], SCHEMES, strict=True
    ):
        pytk.quantize_model(block, scheme)
    write_fp8(llama(), tmp_path / "source")
    models["loaded"] = by_load_checkpoint(tmp_path / "source", "cpu")
    quantized(mixed, "fp8", skip="layers")
    for name, model in models.items():
        model.save_pretrained(tmp_path / name)
        assert_same_model(pytk.from_pretrained(tmp_path / name), model)
    assert_runs(
        f"""
        import torch, transformers
        for name in {list(models)!r}:
            folder = {str(tmp_path)!r} + "/" + name
            model, info = transformers.AutoModelForCausalLM.from_pretrained(
                folder, device_map={device!r}, output_loading_info=True,
                dtype=torch.bfloat16 if name == "fp32 nvfp4" else "auto",
            )
            info["unexpected_keys"] = [key for key in info["unexpected_keys"] if ".pytk_" not in key]
            assert not any(info.values()), (name, info)
            with torch.no_grad():
                logits = model(torch.tensor({TOKENS.tolist()}, device={device!r})).logits
            torch.save({{"logits": logits, **model.state_dict()}}, folder + "/result.pt")
        assert "pytk" not in sys.modules
        """
    )
    for name, model in models.items():
        theirs = torch.load(tmp_path / name / "result.pt", "cpu")
        for layer_name, layer in quantized_layers(model).items():
            # That library multiplies codes by scales in 16 bits.
            torch.testing.assert_close(
                theirs[f"{layer_name}.weight"].float(), layer.weight.float(), rtol=2**-6, atol=0
            )
        assert error(theirs["logits"].float(), logits(model)) < 0.08, name


@every_scheme
@pytest.mark.parametrize("make", [llama, gpt2])
def test_quantising_as_it_loads_is_quantize_model(scheme, make, device, tmp_path, capsys):
    (model := make(device)).save_pretrained(tmp_path)
    loaded = pytk.from_pretrained(tmp_path, scheme, skip="0.mlp", device_map=device)
    assert "pytk quantised" in capsys.readouterr().err
    assert_same_model(loaded, quantized(model, scheme, skip="0.mlp"))
    assert not hasattr(loaded.config, "quantization_config") and not loaded.training


def test_it_holds_one_layer_of_floats_at_a_time(device, tmp_path):
    llama(hidden_size=2048, intermediate_size=2048).save_pretrained(tmp_path)
    gc.collect()
    activities = [torch.profiler.ProfilerActivity.CPU]
    with torch.profiler.profile(activities=activities, profile_memory=True) as recorded:
        # In another type, so that the floats are copies and not the mapped file.
        model = pytk.from_pretrained(tmp_path, "fp8", device_map=device, dtype=torch.float16)
    events = sorted(recorded.profiler.kineto_results.events(), key=lambda event: event.start_ns())
    sizes = [e.nbytes() for e in events if e.name() == "[memory]" and e.device_type().name.lower() == device]
    final, layer = sum(parameter.nbytes for parameter in model.parameters()), 2048 * 2048 * 2
    # The profiler counts the mapped file too.
    held = torch.tensor([size for size in sizes if abs(size) < final]).cumsum(0)
    assert final < held.max() < final + 2 * layer


def test_transformers_options_reach_it(tmp_path):
    (model := llama()).save_pretrained(tmp_path / "inner")
    options = {
        "subfolder": "inner",
        "dtype": torch.float32,
        "attn_implementation": "eager",
        "use_cache": False,
    }
    loaded, info = pytk.from_pretrained(tmp_path, "int8", output_loading_info=True, **options)
    assert (loaded.lm_head.weight.dtype, loaded.config._attn_implementation, loaded.config.use_cache) == (
        torch.float32,
        "eager",
        False,
    )
    assert not any(info.values()) and error(logits(loaded), logits(model)) < 0.04


@pytest.mark.parametrize("is_quantized", [False, True])
def test_another_head_stays_float_and_trainable(is_quantized, tmp_path):
    (quantized(llama(), "fp8") if is_quantized else llama()).save_pretrained(tmp_path)
    model = pytk.from_pretrained(
        tmp_path, "fp8", model_class=transformers.AutoModelForSequenceClassification, num_labels=3
    )
    assert (
        type(model.score) is torch.nn.Linear
        and model.score.weight.requires_grad
        and model.score.out_features == 3
    )
    assert len(quantized_layers(model)) == 14
    assert (
        len(quantized_layers(pytk.from_pretrained(tmp_path, "fp8", model_class=transformers.LlamaModel)))
        == 14
    )


@either_loader
@pytest.mark.parametrize("kind", ["blocks", "e8m0", "mistral"])
def test_published_fp8_layouts_load_and_save(kind, load, device, tmp_path):
    values = write_fp8(
        llama(), tmp_path, torch.float8_e8m0fnu if kind == "e8m0" else torch.bfloat16, kind != "mistral"
    )
    extra = {
        "mlp.up_proj.activation_scale": (),
        "self_attn.k_proj.k_bias": (256,),
        "self_attn.v_proj.v_scale": (),
    }
    edit_tensors(tmp_path, {f"model.layers.0.{name}": torch.ones(shape) for name, shape in extra.items()})
    edit_json(tmp_path / "generation_config.json", eos_token_id=[2, 9, 11])
    (tmp_path / "model.safetensors.index.json").write_text(
        json.dumps({"weight_map": {"lm_head.weight": "stale.safetensors"}})
    )
    model = load(tmp_path, device)
    assert_weights(model, values)
    assert model.generation_config.eos_token_id == [2, 9, 11]
    model.save_pretrained(tmp_path / "again")
    assert_same_model(load(tmp_path / "again", device), model)


@either_loader
def test_deepseeks_router_bias_stays_fp32(load, device, tmp_path):
    sizes = {"hidden_size": 128, "intermediate_size": 128, "moe_intermediate_size": 16, "vocab_size": 96}
    experts = {
        "n_routed_experts": 12,
        "n_group": 2,
        "topk_group": 1,
        "num_experts_per_tok": 2,
        "first_k_dense_replace": 0,
    }
    config = transformers.DeepseekV3Config(
        **sizes,
        **experts,
        num_hidden_layers=1,
        num_attention_heads=2,
        num_key_value_heads=2,
        q_lora_rank=32,
        kv_lora_rank=32,
    )
    source = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    write_fp8(source, tmp_path)
    edit_tensors(tmp_path, {"model.layers.0.mlp.gate.e_score_correction_bias": (bias := 5 + torch.rand(12))})
    mlp = load(tmp_path, device).model.layers[0].mlp
    assert torch.equal(mlp.gate.e_score_correction_bias.cpu(), bias)
    assert torch.equal(mlp.experts.gate_up_proj.cpu(), source.model.layers[0].mlp.experts.gate_up_proj)

    name = "model.layers.0.mlp.experts.3.up_proj.weight"
    edit_tensors(tmp_path, {name: torch.ones(16, 128).to(E4M3), f"{name}_scale_inv": torch.ones(1, 1)})
    with pytest.raises(ValueError, match="lacks a quantised matrix for expert 0"):
        load(tmp_path, device)


@either_loader
@pytest.mark.parametrize("version", [1, 2])
def test_stored_folders_still_open(version, load, device):
    source = load_file(STORED / "pretrained_v1_source.safetensors")
    model, expected = load(STORED / f"pretrained_v{version}", device), source.pop("logits").float()
    assert_weights(
        model,
        {
            f"{key.rpartition('.')[0]}.weight": stored_weight(w, key.rpartition(".")[2])
            for key, w in source.items()
        },
    )
    with torch.no_grad():
        assert error(model(torch.arange(24, device=device)[None]).logits.float().cpu(), expected) < 0.05
    assert model.generation_config.eos_token_id == [2, 9, 11]


@either_loader
@pytest.mark.parametrize(
    ("tensors", "message"),
    [
        ({"weight_scale_inv": None}, "no model.layers.0.mlp.up_proj.weight_scale"),
        ({"weight": None}, "no tensor model.layers.0.mlp.up_proj.weight"),
        ({"weight": torch.ones(256, 512).to(E4M3)}, r"up_proj.weight is torch.float8_e4m3fn \[256, 512\]"),
        ({"weight_scale_inv": torch.full((4, 2), torch.inf)}, "NaN or infinite"),
        ({"pre_quant_scale": torch.ones(256)}, "pre_quant_scale, which the model's layers cannot use"),
        ({"bias": torch.ones(512)}, "up_proj.bias, which the model's layers cannot use"),
    ],
)
def test_a_damaged_checkpoint_is_named(tensors, message, load, tmp_path):
    write_fp8(llama(), tmp_path)
    edit_tensors(tmp_path, {f"model.layers.0.mlp.up_proj.{name}": tensor for name, tensor in tensors.items()})
    with pytest.raises(ValueError, match=message):
        load(tmp_path, "cpu")


def test_saving_warns_where_transformers_cannot_take_packed_layers(tmp_path):
    with pytest.warns(UserWarning, match="give transformers dtype"):
        quantized(llama(dtype=torch.float16), "nvfp4").save_pretrained(tmp_path / "half")
    with pytest.warns(UserWarning, match=r"reads the weight of .*query_key_value.*saved as floats"):
        quantized(architectures.build("falcon"), "nvfp4").save_pretrained(tmp_path / "falcon")
    with warnings.catch_warnings():
        warnings.simplefilter("error", UserWarning)
        quantized(llama(), "nvfp4").save_pretrained(tmp_path / "llama")
    assert "lm_head.weight_packed" in load_file(tmp_path / "llama/model.safetensors")


def test_misuse_is_named(tmp_path):
    llama().save_pretrained(floats := tmp_path / "float")
    quantized(llama(), "int8").save_pretrained(tmp_path / "int8")
    for message, call in {
        "has no quantised layer; pass a scheme": lambda: pytk.from_pretrained(floats),
        "scheme must be one of": lambda: pytk.from_pretrained(floats, "fp4"),
        "matches no module": lambda: pytk.from_pretrained(floats, "fp8", skip="lm_haed"),
        "already quantised, as int8": lambda: pytk.from_pretrained(tmp_path / "int8", "fp8"),
        "takes no quantization_config": lambda: pytk.from_pretrained(floats, quantization_config={}),
        "is not a folder": lambda: pytk.from_pretrained(tmp_path / "nowhere"),
        "shape|mismatch": lambda: pytk.from_pretrained(floats, "fp8", skip="lm_head", vocab_size=90),
        "meta device": lambda: quantized(llama("meta"), "fp8").save_pretrained(tmp_path / "meta"),
    }.items():
        with pytest.raises((TypeError, ValueError, OSError, RuntimeError), match=message):
            call()
    os.truncate(floats / "config.json", 250 << 20)
    for load in pytk.from_pretrained, lambda folder: pytk.load_checkpoint(llama("meta"), folder):
        with pytest.raises(ValueError, match="json is larger than the limit of 32 MB"):
            load(floats)


def test_other_models_in_the_process_are_left_as_they_were(tmp_path):
    from transformers.quantizers.auto import AUTO_QUANTIZER_MAPPING

    before = dict(AUTO_QUANTIZER_MAPPING)
    first = llama()
    second = transformers.LlamaForCausalLM(first.config).eval()
    quantized(first, "fp8").save_pretrained(tmp_path / "first")
    pytk.from_pretrained(tmp_path / "first")
    second.save_pretrained(tmp_path / "second")
    assert "quantization_config" not in json.loads((tmp_path / "second/config.json").read_text())
    assert first.model.layers[0].self_attn.config is first.config
    assert all(AUTO_QUANTIZER_MAPPING[name] is quantizer for name, quantizer in before.items())
    assert not quantized_layers(transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "first"))


def test_a_loaded_model_copies_pickles_casts_generates_and_frees_itself(device, tmp_path):
    quantized(llama(), "nvfp4").save_pretrained(tmp_path / "a")
    model = pytk.from_pretrained(tmp_path / "a", device_map=device)
    torch.save(copy.deepcopy(model), saved := io.BytesIO())
    torch.load(io.BytesIO(saved.getvalue()), weights_only=False).save_pretrained(tmp_path / "b")
    assert_same_model(pytk.from_pretrained(tmp_path / "b"), model)
    assert model.half().generate(TOKENS.to(device), max_new_tokens=3, min_new_tokens=3).shape == (2, 23)
    layer = weakref.ref(model.lm_head)
    del model
    gc.collect()
    assert layer() is None


def test_a_model_that_was_quantised_by_hand_is_refused_by_transformers_and_read_by_pytk(tmp_path):
    model = llama()
    model.lm_head = pytk.nn.Linear.from_linear(model.lm_head, "int8")
    model.save_pretrained(tmp_path)
    with pytest.raises(RuntimeError, match="mismatch"):
        transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
    assert_same_model(pytk.from_pretrained(tmp_path), model)


@every_scheme
def test_a_meta_model_runs_after_assigning_a_state_dict(scheme, device):
    source, model = quantized(llama(device), scheme), quantized(llama("meta"), scheme)
    model.load_state_dict(source.state_dict(), assign=True)
    assert error(logits(model), logits(source)) < 0.02


def test_loading_again_keeps_every_address(device, tmp_path):
    (source := quantized(llama(device), "nvfp4")).save_pretrained(tmp_path)
    model = quantized(llama(device), "nvfp4")
    before = model.state_dict()
    assert_same_model(pytk.load_checkpoint(model, tmp_path), source)
    assert all(
        name.endswith("format") or t.data_ptr() == before[name].data_ptr()
        for name, t in model.state_dict().items()
    )


@pytest.mark.skipif(os.environ.get("HF_HUB_OFFLINE") == "1", reason="downloads a model")
def test_a_hub_name():
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    model, tokenizer = pytk.from_pretrained(name, "int8"), transformers.AutoTokenizer.from_pretrained(name)
    with torch.no_grad():
        scores = model(**tokenizer("The capital of France is", return_tensors="pt")).logits[0, -1]
    assert len(quantized_layers(model)) == 210 and tokenizer.decode(scores.argmax()) == " Paris"
