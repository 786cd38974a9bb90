"""Tiny transformers models of many architectures. Run this file to put them all through `check`."""

import copy
import itertools
import sys
import tempfile
import warnings
from pathlib import Path

import torch
import transformers
from layer_oracle import ALL_SCHEMES
from tiny_models import TOKENS, assert_same_model, error, quantized, quantized_weights

import pytk

# Every configuration gets those of these settings that it has.
SIZES = {
    **dict.fromkeys(["hidden_size", "d_model", "n_embd", "embed_dim", "word_embed_proj_dim", "dim"], 128),
    **dict.fromkeys(["intermediate_size", "d_ff", "ffn_dim", "encoder_ffn_dim", "decoder_ffn_dim"], 256),
    **dict.fromkeys(["ffn_hidden_size", "hidden_dim", "n_inner", "shared_expert_intermediate_size"], 256),
    **dict.fromkeys(["num_hidden_layers", "n_layer", "n_layers", "num_layers", "depth"], 2),
    **dict.fromkeys(["num_decoder_layers", "encoder_layers", "decoder_layers"], 2),
    **dict.fromkeys(["num_attention_heads", "num_key_value_heads", "n_head", "n_heads", "num_heads"], 4),
    **dict.fromkeys(["encoder_attention_heads", "decoder_attention_heads"], 4),
    **dict.fromkeys(["head_dim", "d_kv", "moe_intermediate_size", "q_lora_rank", "kv_lora_rank"], 32),
    **dict.fromkeys(["num_experts", "num_local_experts", "n_routed_experts"], 4),
    **dict.fromkeys(["pad_token_id", "bos_token_id", "eos_token_id", "decoder_start_token_id"], 1),
    **{"vocab_size": 96, "max_position_embeddings": 64, "num_experts_per_tok": 2, "rotary_dim": 16},
    **{"n_group": 1, "topk_group": 1, "first_k_dense_replace": 1, "out_hidden_size": 128},
}
PLAIN = """
    apertus arcee bart bert biogpt bloom codegen cohere cohere2 deberta-v2 distilbert electra ernie4_5
    exaone4 falcon falcon_mamba gemma gemma2 gemma3 gemma3_text glm glm4 gpt2 gpt_bigcode gpt_neox gpt_oss
    gptj granite granitemoe helium llama llava mamba mbart mistral mistral3 mixtral modernbert mpt mt5
    nemotron olmo olmo2 olmoe openai-gpt opt persimmon phi phi3 qwen2 qwen2_moe qwen3 qwen3_moe roberta
    smollm3 stablelm starcoder2 t5 xglm
"""
SETTINGS = {name: {} for name in PLAIN.split()} | {
    "deepseek_v3": {"head_dim": 64},
    "gpt_neo": {"attention_types": [[["global", "local"], 1]]},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1, "use_mamba_kernels": False},
    "mamba2": {"num_heads": 8, "n_groups": 1, "chunk_size": 16},
    "qwen2_5_vl": {
        "rope_parameters": {"rope_type": "default", "mrope_section": [4, 6, 6], "rope_theta": 1e4}
    },
}
HEADS = [
    (transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING, transformers.AutoModelForImageTextToText),
    (transformers.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING, transformers.AutoModelForSeq2SeqLM),
    (transformers.MODEL_FOR_MASKED_LM_MAPPING, transformers.AutoModelForMaskedLM),
    (transformers.MODEL_FOR_CAUSAL_LM_MAPPING, transformers.AutoModelForCausalLM),
]


def _settings(default, changes):
    own = {name: value for name, value in (SIZES | changes).items() if name in vars(default)}
    inner = {name: getattr(default, name) for name in default.sub_configs}
    return own | {
        name: type(c)(**_settings(c, {} if name == "vision_config" else changes))
        for name, c in inner.items()
        if c is not None
    }


def build(name):
    kind = transformers.CONFIG_MAPPING[name]
    head = next(head for mapping, head in HEADS if kind in mapping)
    torch.manual_seed(0)
    return head.from_config(kind(**_settings(kind(), SETTINGS[name])), dtype=torch.bfloat16).eval()


@torch.no_grad()
def logits(model):
    names = ["input_ids"] + ["decoder_input_ids"] * getattr(model.config, "is_encoder_decoder", False)
    return model(**dict.fromkeys(names, TOKENS.to(model.device))).logits.float().cpu()


def check(name, scheme, folder, device="cpu"):
    """Quantises, runs, saves and loads. Returns the share of the weights that was quantised."""
    build(name).save_pretrained(folder / "float")
    kind = type(build(name))
    # From a file, so that whatever transformers keeps in fp32 is in fp32.
    model = kind.from_pretrained(folder / "float", device_map=device)
    reference = copy.deepcopy(model)
    with warnings.catch_warnings(record=True) as warned:
        warnings.simplefilter("always")
        weights = quantized_weights(quantized(model, scheme))
    share = sum(weight.numel() for weight in weights.values()) / sum(p.numel() for p in model.parameters())
    assert weights and any("pytk quantised" in str(one.message) for one in warned) == (share < 0.5)

    # The float model with the same rounded weights differs only by the rounding of activations.
    for key, weight in weights.items():
        reference.get_parameter(key).data.copy_(weight)
    expected, bound = logits(model), 0.16
    assert error(expected, logits(reference)) < bound
    assert_same_model(pytk.from_pretrained(folder / "float", scheme, device_map=device), model)

    model.save_pretrained(folder / "saved")
    loaded = pytk.from_pretrained(folder / "saved", device_map=device)
    assert_same_model(loaded, model)
    assert torch.equal(logits(loaded), expected)
    loaded.save_pretrained(folder / "again")
    with torch.device("meta"):
        empty = build(name)
    assert_same_model(pytk.load_checkpoint(empty, folder / "again", device=device, progress=False), model)

    theirs, info = kind.from_pretrained(folder / "again", device_map=device, output_loading_info=True)
    assert not info["missing_keys"] and not quantized_weights(theirs)
    assert error(logits(theirs), logits(reference)) < bound
    return share


def main(names):
    transformers.logging.disable_progress_bar()
    failures = 0
    for name, scheme in itertools.product(names, ALL_SCHEMES):
        with tempfile.TemporaryDirectory() as folder:
            try:
                print(f"{name}, {scheme}: right, {check(name, scheme, Path(folder)):.0%}", flush=True)
            except Exception as problem:
                print(f"{name}, {scheme}: FAILED {problem!r:.250}", flush=True)
                failures += 1
    return failures


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:] or sorted(SETTINGS)))
