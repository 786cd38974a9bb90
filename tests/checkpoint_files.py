"""Checkpoints for the tests: written by compressed-tensors, or built from the published 4-bit layouts."""

import json

import numpy as np
import pytest
import torch
from four_bit_oracle import Plain
from safetensors.torch import load_file, save_file
from tiny_models import edit_json


def edit_tensors(folder, tensors):
    """None removes a tensor."""
    path = folder / "model.safetensors"
    save_file({name: t.clone() for name, t in (load_file(path) | tensors).items() if t is not None}, path)


def settings_of(folder):
    return json.loads((folder / "config.json").read_text())["quantization_config"]


def edit_settings(folder, **changes):
    edit_json(folder / "config.json", quantization_config=settings_of(folder) | changes)


def matrices_of(model):
    """Each [N, K] matrix by its layer's name in a checkpoint, where experts stand one by one."""
    found = {}
    for key, weight in model.named_parameters():
        owner, _, leaf = key.rpartition(".")
        values = weight.dequantize(torch.float32) if hasattr(weight, "scheme") else weight.detach()
        if weight.dim() == 2:
            found[owner] = values.cpu().T if hasattr(model.get_submodule(owner), "nf") else values.cpu()
        names = ["gate_proj", "up_proj"] if leaf == "gate_up_proj" else [leaf]
        for expert, matrix in enumerate(values.cpu() if weight.dim() == 3 else ()):
            found |= zip(
                (f"{owner}.{expert}.{name}" for name in names), matrix.chunk(len(names)), strict=True
            )
    return found


def _split_experts(model):
    """As llm-compressor does, since compressed-tensors quantises only linear layers."""
    matrices = matrices_of(model)
    for owner in [name for name, _ in model.named_modules() if name.endswith(".experts")]:
        experts = torch.nn.ModuleList(torch.nn.Module() for _ in model.get_submodule(owner).down_proj)
        model.set_submodule(owner, experts)
        for name in (name for name in matrices if name.startswith(f"{owner}.")):
            model.set_submodule(name, layer := torch.nn.Linear(*matrices[name].shape[::-1], bias=False))
            layer.weight.data = matrices[name].clone()


def write_with_compressed_tensors(model, folder, groups, format=None, **saving):
    """Leaves the model as that library decompresses it."""
    ct = pytest.importorskip("compressed_tensors")
    from compressed_tensors.quantization import QuantizationConfig, apply_quantization_config, utils

    _split_experts(model)
    apply_quantization_config(model, QuantizationConfig(config_groups=groups, ignore=["lm_head"]))
    for layer in model.modules():
        if (scheme := getattr(layer, "quantization_scheme", None)) is None:
            continue
        layer.weight.data *= 2.0 ** torch.randint(-2, 3, (len(layer.weight), 1))
        rows, cols = (*layer.weight_scale.shape, 1)[:2]
        parts = layer.weight.detach().unflatten(1, (cols, -1)).unflatten(0, (rows, -1))
        low, high, factor = parts.amin((1, 3)), parts.amax((1, 3)), None
        if hasattr(layer, "weight_global_scale"):
            layer.weight_global_scale.data = factor = utils.generate_gparam(low.min(), high.max())
        scale, zero_point = utils.calculate_qparams(low, high, scheme.weights, factor)
        layer.weight_scale.data.copy_(scale.view_as(layer.weight_scale))
        if not scheme.weights.symmetric:
            layer.weight_zero_point.data.copy_(zero_point)
        for name in "input_scale", "input_global_scale":
            getattr(layer, name, torch.empty(1)).data.fill_(1)
    compressor = ct.ModelCompressor.from_pretrained_model(model, quantization_format=format)
    compressor.compress_model(model)
    model.save_pretrained(folder, save_original_format=False, **saving)
    compressor.update_config(folder)
    compressor.decompress_model(model)
    return model


def _words(nibbles, order=range(8)):
    """Eight to an int32 along the last dimension. The j-th nibble holds element `order[j]` of the eight."""
    padded = np.pad(nibbles, [(0, 0), (0, -nibbles.shape[1] % 8)]).astype(np.uint32)
    words = sum(padded[:, column::8] << 4 * place for place, column in enumerate(order))
    return torch.from_numpy(words.view(np.int32))


def _contiguous(tensors):
    return {leaf: tensor.contiguous() for leaf, tensor in tensors.items()}


def as_gptq(plain, version=1):
    """Of a `four_bit_oracle.Plain`."""
    k = plain.codes.shape[1]
    in_order = np.arange(k) // (plain.group_size if plain.group_size > 0 else k)
    tensors = {
        "qweight": _words(plain.codes).T,
        "qzeros": _words((plain.zero_point.T - (version == 1)) % 16),
        "scales": torch.tensor(plain.scale.T).half(),
        "g_idx": torch.tensor(in_order if plain.g_idx is None else plain.g_idx).int(),
    }
    return _contiguous(tensors)


def as_awq(plain):
    order = 0, 2, 4, 6, 1, 3, 5, 7
    tensors = {"qweight": _words(plain.codes.T, order), "qzeros": _words(plain.zero_point.T, order)}
    return _contiguous(tensors | {"scales": torch.tensor(plain.scale.T).half()})


def as_pack_quantized(plain):
    tensors = {
        "weight_packed": _words(plain.codes),
        "weight_scale": torch.tensor(plain.scale).bfloat16(),
        "weight_zero_point": _words(plain.zero_point.T).T,
        "weight_shape": torch.tensor(plain.codes.shape),
    }
    return _contiguous(tensors | ({} if plain.g_idx is None else {"weight_g_idx": torch.tensor(plain.g_idx)}))


GPTQ = {"quant_method": "gptq", "bits": 4, "sym": False}
ASYMMETRIC = {"type": "int", "num_bits": 4, "strategy": "group", "symmetric": False}
PACKINGS = {
    "gptq": (as_gptq, lambda size: GPTQ | {"group_size": size}),
    "gptq_v2": (
        lambda plain: as_gptq(plain, 2),
        lambda size: GPTQ | {"group_size": size, "checkpoint_format": "gptq_v2"},
    ),
    "awq": (as_awq, lambda size: {"quant_method": "awq", "bits": 4, "group_size": size, "version": "GEMM"}),
    "pack-quantized": (
        as_pack_quantized,
        lambda size: {
            "quant_method": "compressed-tensors",
            "format": "pack-quantized",
            "config_groups": {"a": {"targets": ["Linear"], "weights": ASYMMETRIC | {"group_size": size}}},
        },
    ),
}


def write_model(model, folder, packing, size, scattered=lambda name: False, lowest_zero_point=0, **settings):
    """Gives every projection random codes, and returns their values."""
    model.save_pretrained(folder)
    (pack, described), values, tensors = PACKINGS[packing], {}, {}
    for key, weight in load_file(folder / "model.safetensors").items():
        if key.endswith("_proj.weight"):
            name = key.removesuffix(".weight")
            plain = Plain.random("int4", *weight.shape, group_size=size, scattered=scattered(name))
            plain.zero_point, plain.scale = plain.zero_point.clip(lowest_zero_point), plain.scale / 16
            tensors |= {key: None} | {f"{name}.{leaf}": tensor for leaf, tensor in pack(plain).items()}
            values[name] = plain.values()
    edit_tensors(folder, tensors)
    edit_json(folder / "config.json", quantization_config=described(size) | settings)
    return values
