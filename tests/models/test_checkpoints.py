import copy
import json

import numpy as np
import nvfp4_oracle
import oracle
import pytest
import torch
import transformers
from checkpoint_files import write_with_compressed_tensors
from inputs import E4M3
from layer_oracle import assert_output
from safetensors.torch import load_file, save_file

import pytk

CONFIG = {
    "hidden_size": 256,
    "intermediate_size": 384,
    "vocab_size": 96,
    "num_hidden_layers": 1,
    "num_attention_heads": 4,
}


def llama(device="cpu", **settings):
    with torch.device(device):
        config = transformers.LlamaConfig(**CONFIG, attention_bias=True, **settings)
        return transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()


@pytest.mark.parametrize("tied", [False, True], ids=["single", "sharded and tied"])
@pytest.mark.parametrize(
    ("preset", "scheme"),
    [
        ("FP8", "fp8"),
        ("FP8_DYNAMIC", "fp8"),
        ("FP8_BLOCK", "fp8-block"),
        ("W8A8", "int8"),
        ("NVFP4", "nvfp4"),
        ("NVFP4A16", "nvfp4"),
    ],
)
def test_files_from_compressed_tensors(preset, scheme, tied, tmp_path, device):
    theirs = write_with_compressed_tensors(
        llama(tie_word_embeddings=tied),
        tmp_path,
        {preset: ["Linear"]},
        max_shard_size="150KB" if tied else "1GB",
    )
    assert (tmp_path / "model.safetensors.index.json").exists() == tied
    model = pytk.load_checkpoint(llama("meta", tie_word_embeddings=tied), tmp_path, device=device)
    assert (model.lm_head.weight is model.model.embed_tokens.weight) == tied
    reference, layers = llama(tie_word_embeddings=tied), 0
    for name, parameter in reference.named_parameters():
        parameter.data = theirs.get_parameter(name).data
        layer = model.get_submodule(name.rpartition(".")[0])
        if isinstance(layer, pytk.nn.Linear) and name.endswith("weight"):
            layers += layer.scheme == scheme
            # The library decompresses in bf16.
            torch.testing.assert_close(
                layer.dequantized_weight().cpu(), parameter.float(), rtol=2**-7, atol=0
            )
        else:
            assert torch.equal(model.get_parameter(name).cpu(), parameter)
    assert layers == 7
    assert torch.equal(model.model.rotary_emb.inv_freq.cpu(), reference.model.rotary_emb.inv_freq)
    tokens = torch.randint(96, (1, 20))
    with torch.no_grad():
        logits, expected = model(tokens.to(device)).logits.float().cpu(), reference(tokens).logits.float()
    assert (logits - expected).norm() / expected.norm() < (0.02 if scheme == "nvfp4" else 0.15)


N, K = 200, 272
BLOCK = {
    "quant_method": "fp8",
    "fmt": "e4m3",
    "activation_scheme": "dynamic",
    "weight_block_size": [128, 128],
}


def ct_config(**weights):
    fields = {"type": "float", "num_bits": 8, "strategy": "channel", "symmetric": True} | weights
    group = {"targets": ["Linear"], "weights": fields, "input_activations": {"dynamic": True}}
    return {"quant_method": "compressed-tensors", "config_groups": {"group_0": group}}


def two_layers(device="cpu"):
    return torch.nn.Sequential(torch.nn.Linear(K, N, device=device), torch.nn.Linear(N, 8, False, device))


def write(folder, tensors, config=BLOCK):
    plain = {"0.bias": torch.randn(N), "1.weight": torch.randn(8, N).half()}
    save_file(
        {name: t for name, t in (plain | tensors).items() if t is not None}, folder / "model.safetensors"
    )
    if "quantization" in config:
        (folder / "hf_quant_config.json").write_text(json.dumps(config))
    else:
        (folder / "config.json").write_text(json.dumps({"quantization_config": config}))


def block_tensors(dtype=torch.float32):
    return {"0.weight": torch.randn(N, K).to(E4M3), "0.weight_scale_inv": (torch.rand(2, 3) + 0.1).to(dtype)}


def assert_loads(folder, weight, scheme, device):
    model = pytk.load_checkpoint(two_layers(device), folder)
    stored = load_file(folder / "model.safetensors")
    x = torch.randn(7, K, device=device).bfloat16()
    assert_output(model[0](x), x, weight, stored["0.bias"], scheme)
    assert torch.equal(model[1].weight.cpu(), stored["1.weight"].float())


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_fp8_blocks_with_partial_edges(dtype, tmp_path, device):
    write(tmp_path, tensors := block_tensors(dtype))
    data, scale = tensors.values()
    assert_loads(tmp_path, oracle.values(data) * oracle.full_scale(scale, data), "fp8-block", device)


@pytest.mark.parametrize(("algorithm", "shape"), [("FP8", ()), ("FP8_PER_CHANNEL_PER_TOKEN", (N,))])
def test_modelopt_fp8(algorithm, shape, tmp_path, device):
    data, scale = torch.randn(N, K).to(E4M3), torch.rand(shape) + 0.1
    tensors = {
        "0.weight": data,
        "0.weight_scale": scale,
        "0.input_scale": torch.ones(()),
        "0.k_scale": torch.ones(()),
    }
    write(tmp_path, tensors, {"quant_method": "modelopt", "quant_algo": algorithm})
    assert_loads(tmp_path, oracle.values(data) * oracle.values(scale).reshape(-1, 1), "fp8", device)


@pytest.mark.parametrize("library", ["modelopt", "mixed modelopt", "compressed-tensors"])
def test_nvfp4_global_scales_multiply_or_divide(library, tmp_path, device):
    w = nvfp4_oracle.Operand.random(N, K, device="cpu")
    tensors = {"0.weight": w.codes, "0.weight_scale_2": torch.tensor(0.125)}
    config = {"quantization": {"quant_algo": "NVFP4", "group_size": 16}}
    if library == "mixed modelopt":
        config = {
            "quantization": {
                "quant_algo": "MIXED_PRECISION",
                "quantized_layers": {"0": config["quantization"]},
            }
        }
    if library == "compressed-tensors":
        tensors = {"0.weight_packed": w.codes, "0.weight_global_scale": torch.tensor([8.0])}
        config = ct_config(num_bits=4, strategy="tensor_group", group_size=16)
    write(tmp_path, tensors | {"0.weight_scale": w.scale}, config)
    assert_loads(tmp_path, oracle.values(w.values()) / 8, "nvfp4", device)


def assert_refused(folder, message):
    for model in two_layers(), two_layers("meta"):
        before = copy.deepcopy(model.state_dict())
        with pytest.raises((ValueError, FileNotFoundError), match=message):
            pytk.load_checkpoint(model, folder)
        assert type(model[0]) is torch.nn.Linear
        torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("changes", "config", "message"),
    [
        ({}, {"quant_method": "hqq"}, "quant_method 'hqq'"),
        ({}, {}, "no quantization_config"),
        ({}, ["fp8"], "quantization_config must be a JSON object"),
        ({}, BLOCK | {"weight_block_size": [64, 64]}, r"weight_block_size \[64, 64\]"),
        ({}, {"quantization": {"quant_algo": "NVFP4_AWQ"}}, "NVFP4_AWQ"),
        ({}, ct_config(type="int", num_bits=3, strategy="group", group_size=128), "int 3 group 128"),
        ({}, {"quantization": {"quant_algo": "NVFP4", "swap_weight_nibbles": True}}, "swap_weight_nibbles"),
        ({}, {"quant_algo": "NVFP4", "checkpoint_weight_scale_layout": "swizzled"}, "layout 'swizzled'"),
        ({}, ct_config(symmetric=False), "asymmetric"),
        ({}, ct_config() | {"transform_config": {"config_groups": 1}}, "transform_config"),
        ({}, ct_config() | {"format": "pack-quantized"}, "pack-quantized"),
        ({}, ct_config(type="int"), "0.weight is torch.float8_e4m3fn, but the configuration describes int8"),
        ({"1.weight": None}, BLOCK, "no tensor 1.weight"),
        ({"0.weight": None}, BLOCK, "no tensor 0.weight"),
        ({"0.weight_scale_inv": None}, BLOCK, "no 0.weight_scale or 0.weight_scale_inv"),
        ({"0.weight_scale_inv": torch.ones(3, 2)}, BLOCK, r"0.weight_scale_inv is .* \[3, 2\]"),
        ({"0.weight_scale_inv": torch.full((2, 3), torch.nan)}, BLOCK, "NaN"),
        ({"1.weight": torch.ones(9, N)}, BLOCK, "1.weight has shape"),
        ({"0.pre_quant_scale": torch.ones(K)}, BLOCK, "0.pre_quant_scale"),
        ({"0.weight_zero_point": torch.ones(1)}, BLOCK, "0.weight_zero_point is not zero"),
        ({"1.bias": torch.ones(8)}, BLOCK, "1.bias"),
    ],
)
def test_a_bad_checkpoint_is_named_and_changes_nothing(changes, config, message, tmp_path):
    write(tmp_path, block_tensors() | changes, config)
    assert_refused(tmp_path, message)


def test_damaged_and_misplaced_files(tmp_path):
    (folder := tmp_path / "model").mkdir()
    write(folder, block_tensors())
    outside = (folder / "model.safetensors").rename(tmp_path / "outside.safetensors")
    assert_refused(folder, "no .safetensors file")
    (folder / "link.safetensors").symlink_to(outside)
    (folder / "cut.safetensors").write_bytes(outside.read_bytes()[:-10])
    index = folder / "model.safetensors.index.json"
    for shard, message in {
        "../outside.safetensors": "is outside",
        str(outside): "is outside",
        "link.safetensors": "is a link to .*outside",
        "gone.safetensors": "gone.safetensors is missing",
        "cut.safetensors": "cut.safetensors is truncated",
    }.items():
        index.write_text(json.dumps({"weight_map": {"0.weight": shard}}))
        assert_refused(folder, message)
    index.write_text('{"weight_map": {')
    assert_refused(folder, "index.json is not valid JSON")
    assert_refused(tmp_path / "nowhere", "is not a folder")


def test_a_hub_snapshot_of_links_loads_and_needs_its_files_no_longer(tmp_path):
    blobs, snapshot = tmp_path / "models--a--b/blobs", tmp_path / "models--a--b/snapshots/1"
    blobs.mkdir(parents=True), snapshot.mkdir(parents=True)
    write(blobs, (tensors := block_tensors()) | {"spare.weight": torch.ones(1)})
    for blob in blobs.iterdir():
        (snapshot / blob.name).symlink_to(f"../../blobs/{blob.name}")
    with pytest.warns(UserWarning, match="no place for spare"):
        model = pytk.load_checkpoint(two_layers("meta"), snapshot)
    (blobs / "model.safetensors").write_bytes(b"")
    np.testing.assert_array_equal(
        oracle.values(model[0].weight.parts()["data"]), oracle.values(tensors["0.weight"])
    )
    assert bool(model[0].bias.any())


def test_a_meta_buffer_that_nothing_can_fill_is_an_error(tmp_path):
    write(tmp_path, block_tensors())
    model = two_layers("meta")
    model.register_buffer("table", torch.ones(3, device="meta"), persistent=False)
    with pytest.raises(ValueError, match="table is a buffer on the meta device"):
        pytk.load_checkpoint(model, tmp_path)
