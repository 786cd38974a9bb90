"""Writes tests/stored/auto_round with auto-round 0.16.1, which the tests themselves do not need.

Each folder is a tiny checkpoint as that library saved it. Beside it, values.json has a digest of each weight
as the library's own layers dequantise it, in fp16.
"""

import hashlib
import json
import shutil
import tempfile
from pathlib import Path

import torch
import transformers
from safetensors.torch import load_file

FOLDER = Path(__file__).parent / "stored/auto_round"
MIXED = {"o_proj": {"bits": 16}, "down_proj": {"group_size": 64}}
# The architecture, auto-round's format, and its options. Symmetric files have scales of either sign.
CASES = {
    "gptq": ("llama", "auto_gptq", {"layer_config": MIXED}),
    "gptq_rows": ("llama", "auto_gptq", {"group_size": -1, "sym": False}),
    "gptq_conv1d": ("gpt2", "auto_gptq", {}),
    "gptq_experts": ("qwen3_moe", "auto_gptq", {}),
    "awq": ("llama", "auto_awq", {"sym": False}),
    "awq_experts": ("qwen3_moe", "auto_awq", {"sym": False}),
    "own_v1": ("llama", "auto_round", {"layer_config": MIXED}),
    "own_v2": ("llama", "auto_round:gptqmodel", {"sym": False}),
    "own_awq": ("llama", "auto_round:auto_awq", {"sym": False}),
}
SIZES = {
    **dict.fromkeys(["hidden_size", "n_embd", "moe_intermediate_size"], 64),
    **dict.fromkeys(["intermediate_size", "n_inner", "vocab_size"], 96),
    **dict.fromkeys(["num_hidden_layers", "n_layer", "num_key_value_heads", "bos_token_id"], 1),
    **dict.fromkeys(["num_attention_heads", "n_head", "num_experts", "num_experts_per_tok"], 2),
    **{"head_dim": 32, "n_positions": 32, "eos_token_id": 2, "tie_word_embeddings": True},
}


def digest(weight):
    """Of an [N, K] matrix in fp16. Adding zero takes the sign off a zero."""
    return hashlib.sha256((weight.half() + 0).contiguous().cpu().numpy().tobytes()).hexdigest()[:16]


def dequantized(case, own):
    from auto_round.export.export_to_awq.utils import dequantize_gemm
    from auto_round_extension.torch import qlinear_torch, qlinear_torch_zp

    groups, n = own["scales"].shape
    if "awq" in case:
        return dequantize_gemm(
            own["qweight"], own["qzeros"], own["scales"], 4, len(own["qweight"]) // groups
        ).T
    k = 8 * len(own["qweight"])
    library = qlinear_torch if case == "own_v2" else qlinear_torch_zp
    size = next(size for size in (32, 64, k) if -(-k // size) == groups)
    # With a g_idx it reads only K of the outputs, and without one only whole groups.
    layer = library.QuantLinear(4, size, k, n, False, g_idx=k % size > 0)
    layer.qweight, layer.qzeros, layer.scales = own["qweight"], own["qzeros"], own["scales"]
    # It may have padded the widest layer to whole groups.
    return layer(torch.eye(k)).T[:, : SIZES["intermediate_size"]]


def write(case, scratch):
    from auto_round import AutoRound

    name, format, options = CASES[case]
    kind = transformers.CONFIG_MAPPING[name]
    torch.manual_seed(0)
    config = kind(**{key: size for key, size in SIZES.items() if hasattr(kind(), key)})
    transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float16).save_pretrained(scratch / "in")
    # It wants a tokenizer, though it reads no text.
    transformers.AutoTokenizer.from_pretrained("openai-community/gpt2").save_pretrained(scratch / "in")
    options = {"bits": 4, "group_size": 32, "iters": 0, "disable_opt_rtn": True} | options
    AutoRound(str(scratch / "in"), **options).quantize_and_save(str(scratch / "out"), format=format)
    (weights,) = (scratch / "out").rglob("model.safetensors")
    (FOLDER / case).mkdir(parents=True, exist_ok=True)
    for file in weights, weights.with_name("config.json"):
        shutil.copyfile(file, FOLDER / case / file.name)
    layers = {}
    for key, tensor in load_file(weights).items():
        layer, _, leaf = key.rpartition(".")
        layers.setdefault(layer, {})[leaf] = tensor
    values = {layer: digest(dequantized(case, own)) for layer, own in layers.items() if "qweight" in own}
    (FOLDER / case / "values.json").write_text(json.dumps(values, indent=1) + "\n")


if __name__ == "__main__":
    for case in CASES:
        with tempfile.TemporaryDirectory() as scratch:
            write(case, Path(scratch))
