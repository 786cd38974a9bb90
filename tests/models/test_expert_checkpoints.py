"""Checkpoints with quantised experts: other libraries', and those that pytk saves."""

import json

import pytest
import torch
import transformers
from inputs import E4M3, ROOT
from layer_oracle import SCHEMES
from safetensors.torch import load_file, save_file
from tiny_models import (
    assert_same_model,
    edit_json,
    either_loader,
    error,
    experts_of,
    logits,
    mixture,
    quantized,
    quantized_weights,
)

import pytk

STORED = ROOT / "tests/stored"
E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6], dtype=torch.float64)
BLOCKS = {"quant_method": "fp8", "weight_block_size": [128, 128]}
MODELOPT = {"quant_method": "modelopt", "quant_algo": "NVFP4"}


def block_codes(*shape):
    """Random codes and scales, and their values."""
    data = torch.randn(shape).mul(50).to(E4M3)
    scale = torch.rand(*shape[:-2], -(-shape[-2] // 128), -(-shape[-1] // 128)) / 1000
    spread = scale.repeat_interleave(128, -2)[..., : shape[-2], :].repeat_interleave(128, -1)
    return {"": data, "_scale_inv": scale}, data.double() * spread[..., : shape[-1]]


def nvfp4_codes(n, k):
    """Each matrix has a global scale of its own."""
    codes, scale, factor = (
        torch.randint(16, (n, k)),
        torch.rand(n, k // 16).mul(99).to(E4M3),
        torch.rand(()) / 999,
    )
    data = (codes[:, ::2] + 16 * codes[:, 1::2]).byte()
    values = E2M1[codes] * scale.double().repeat_interleave(16, 1) * factor
    return {"": data, "_scale": scale, "_scale_2": factor}, values


def write(name, folder, codes, settings, **options):
    """Gives the experts codes, under the names that transformers saves. Returns each stack's values."""
    mixture(name, **options).save_pretrained(folder)
    tensors, values = load_file(folder / "model.safetensors"), {}
    for key in [key for key in tensors if ".experts." in key and not key.endswith("bias")]:
        parts, values[key] = codes(*tensors[key].shape)
        tensors |= {key + end: part for end, part in parts.items()}
    save_file(tensors, folder / "model.safetensors")
    edit_json(folder / "config.json", quantization_config=settings)

    def stacked(*ends):
        return torch.stack([value for key, value in sorted(values.items()) if key.endswith(ends)])

    if len(values) == 2:
        return {leaf: stacked(leaf)[0] for leaf in ("gate_up_proj", "down_proj")}
    halves = stacked("gate_proj.weight", "w1.weight"), stacked("up_proj.weight", "w3.weight")
    return {"gate_up_proj": torch.cat(halves, 1), "down_proj": stacked("down_proj.weight", "w2.weight")}


def assert_values(model, values):
    found = quantized_weights(experts_of(model))
    assert found.keys() == values.keys()
    for leaf, weight in found.items():
        torch.testing.assert_close(
            weight.dequantize(torch.float32).cpu(), values[leaf].float(), rtol=3e-7, atol=0
        )


@either_loader
@pytest.mark.parametrize(
    ("name", "codes", "settings"),
    [
        ("qwen3_moe", block_codes, BLOCKS),
        ("deepseek_v3", block_codes, BLOCKS),
        ("mixtral", nvfp4_codes, MODELOPT),
        ("gpt_oss", block_codes, BLOCKS),
    ],
)
def test_other_libraries_codes_are_kept(name, codes, settings, load, device, tmp_path):
    values = write(name, tmp_path, codes, settings)
    assert_values(model := load(tmp_path, device), values)
    reference = mixture(name, device)
    for leaf, value in values.items():
        getattr(experts_of(reference), leaf).data.copy_(value)
    assert error(logits(model), logits(reference)) < 0.08
    model.save_pretrained(tmp_path / "again")
    assert_same_model(load(tmp_path / "again", device), model)


def test_a_gate_that_ends_inside_a_block_is_quantised_again(tmp_path):
    values = write("qwen3_moe", tmp_path, block_codes, BLOCKS, inner=96)
    with pytest.warns(UserWarning, match="quantised again"):
        experts = experts_of(pytk.from_pretrained(tmp_path))
    assert error(experts.gate_up_proj.dequantize(torch.float32), values["gate_up_proj"]) < 0.03


@either_loader
@pytest.mark.parametrize(
    ("key", "tensor", "message"),
    [
        ("2.up_proj.weight_scale_inv", None, "lacks a quantised matrix for expert 2"),
        ("2.up_proj.weight_scale_inv", torch.ones(3, 3), r"experts\.2\.up_proj\.weight_scale_inv is"),
        ("1.down_proj.weight_scale_inv", torch.full((2, 1), torch.nan), "NaN or infinite"),
        ("1.down_proj.weight", torch.ones(256, 128), r"experts\.1\.down_proj\.weight is torch\.float32"),
        ("1.down_proj.pre_quant_scale", torch.ones(128), "pre_quant_scale"),
        ("4.down_proj.weight_scale_inv", torch.ones(2, 1), "a matrix too many for expert 4"),
    ],
)
def test_a_damaged_expert_is_named(key, tensor, message, load, tmp_path):
    write("qwen3_moe", tmp_path, block_codes, BLOCKS)
    tensors = load_file(file := tmp_path / "model.safetensors") | {
        f"model.layers.0.mlp.experts.{key}": tensor
    }
    save_file({name: t for name, t in tensors.items() if t is not None}, file)
    with pytest.raises(ValueError, match=message):
        load(tmp_path, "cpu")


@pytest.mark.parametrize("scheme", SCHEMES)
def test_saved_experts_are_codes_that_transformers_reads(scheme, tmp_path):
    model = quantized(mixture("qwen3_moe"), scheme)
    model.save_pretrained(tmp_path)
    stored = sum(
        t.nbytes for key, t in load_file(tmp_path / "model.safetensors").items() if ".experts." in key
    )
    assert stored < 1.05 * sum(p.numel() for p in experts_of(model).parameters())
    assert_same_model(pytk.from_pretrained(tmp_path), model)
    theirs = experts_of(transformers.AutoModelForCausalLM.from_pretrained(tmp_path, device_map="cpu"))
    for leaf, weight in quantized_weights(experts_of(model)).items():
        # transformers unpacks integers to their scales' type, which is fp32.
        torch.testing.assert_close(getattr(theirs, leaf).bfloat16(), weight + 0, rtol=2**-6, atol=0)


@pytest.mark.parametrize(
    "schemes", [("int8", "fp8", "fp8"), ("nvfp4", "fp8-block", "int8"), ("fp8", "nvfp4", None)], ids=str
)
def test_a_mix_of_schemes_is_saved_right(schemes, tmp_path):
    """Of the attention, and of each layer's experts."""
    model = mixture("qwen3_moe", layers=2)
    first, second = model.model.layers
    for module, scheme in zip((first.self_attn, first.mlp, second.mlp), schemes, strict=True):
        scheme and quantized(module, scheme)
    quantized(model, schemes[0], skip="mlp").save_pretrained(tmp_path)
    assert_same_model(pytk.from_pretrained(tmp_path), model)
    theirs = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, device_map="cpu")
    for key, weight in model.named_parameters():
        if ".experts." in key:
            torch.testing.assert_close(theirs.get_parameter(key), weight + 0, rtol=2**-6, atol=0)


@pytest.mark.parametrize("scheme", SCHEMES)
def test_stored_experts_still_open(scheme, device):
    """Each file has a tiny Qwen3-MoE, and the folder for fp8-block has DeepSeek's format."""
    folder = STORED / "experts_v1" / scheme
    assert json.loads((folder / "config.json").read_text())["quantization_config"]["pytk"]["version"] == 1
    model, source = (
        pytk.from_pretrained(folder, device_map=device),
        load_file(folder / "../source.safetensors"),
    )
    for leaf, weight in quantized_weights(experts := experts_of(model)).items():
        assert torch.equal(weight.dequantize().cpu(), pytk.quantize_weight(source[leaf], scheme).dequantize())
    assert error(logits(model), source["logits"]) < 0.2
    if scheme == "nvfp4":
        pickled = torch.load(folder / "../pickled.pt", weights_only=False)
        assert_same_model(pickled, experts)
        pickled.down_proj.zero_()
        pickled.load_state_dict(load_file(folder / "../state.safetensors"))
        assert_same_model(pickled, experts)
