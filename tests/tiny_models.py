"""Small transformers models with random weights, and ways to compare them."""

import json

import pytest
import torch
import transformers
from inputs import bits

import pytk

TOKENS = torch.arange(3, 43).reshape(2, 20) * 7 % 90 + 3


def llama(device="cpu", dtype=torch.bfloat16, **settings):
    sizes = {"hidden_size": 256, "intermediate_size": 512, "vocab_size": 96, "num_hidden_layers": 2}
    with torch.device(device):
        config = transformers.LlamaConfig(**sizes | {"num_attention_heads": 4} | settings)
        return transformers.AutoModelForCausalLM.from_config(config, dtype=dtype).eval()


def gpt2(device="cpu", dtype=torch.bfloat16, **settings):
    config = transformers.GPT2Config(
        n_embd=128,
        n_layer=2,
        n_head=4,
        vocab_size=96,
        n_positions=32,
        bos_token_id=1,
        eos_token_id=2,
        **settings,
    )
    with torch.device(device):
        return transformers.AutoModelForCausalLM.from_config(config, dtype=dtype).eval()


def by_load_checkpoint(folder, device):
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.from_pretrained(folder))
    return pytk.load_checkpoint(model.eval(), folder, device=device, progress=False)


def by_from_pretrained(folder, device):
    return pytk.from_pretrained(folder, device_map=device)


either_loader = pytest.mark.parametrize("load", [by_from_pretrained, by_load_checkpoint])


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


MIXTURES = ["qwen3_moe", "mixtral", "deepseek_v3", "gpt_oss"]


def mixture(name, device="cpu", seed=0, experts=4, inner=128, layers=1, hidden=256, top_k=2):
    settings = {
        **dict.fromkeys(["num_experts", "num_local_experts", "n_routed_experts"], experts),
        **dict.fromkeys(["intermediate_size", "moe_intermediate_size"], inner),
        **dict.fromkeys(["num_attention_heads", "num_key_value_heads"], 2),
        **dict.fromkeys(["head_dim", "q_lora_rank", "kv_lora_rank"], 64),
        **{"hidden_size": hidden, "vocab_size": 96, "num_hidden_layers": layers},
        **{"n_group": 1, "topk_group": 1, "first_k_dense_replace": 0, "num_experts_per_tok": top_k},
    }
    kind = transformers.CONFIG_MAPPING[name]
    config = kind(**{key: value for key, value in settings.items() if hasattr(kind(), key)})
    torch.manual_seed(seed)
    with torch.device("meta" if device == "meta" else "cpu"):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    for key, bias in model.named_parameters():
        if key.endswith("proj_bias"):
            bias.data.normal_(std=0.1)
    return model.eval().to(device)


def experts_of(model):
    return model.model.layers[0].mlp.experts


def routed(device, size):
    """Tokens of this size for a mixture's experts, with their ids and weights."""
    x = (size * torch.randn(24, 256)).to(device, torch.bfloat16)
    return x, torch.rand(24, 4).argsort(1)[:, :2].to(device), torch.rand(24, 2).to(x)


def quantized(model, scheme, **options):
    return pytk.quantize_model(model, scheme, progress=False, **options)


@torch.no_grad()
def logits(model, device=None):
    return model(TOKENS.to(device or model.device)).logits.float().cpu()


def error(got, expected):
    return float((got - expected).norm() / expected.norm())


def quantized_layers(model):
    return {name: module for name, module in model.named_modules() if isinstance(module, pytk.nn.Linear)}


def quantized_weights(model):
    return {name: p for name, p in model.named_parameters() if isinstance(p, pytk.QuantizedTensor)}


def assert_same_weight(first, second):
    first, second = first.parts(), second.parts()
    assert first.keys() == second.keys()
    for name, part in first.items():
        if isinstance(part, torch.Tensor):
            assert (part.dtype, part.shape) == (second[name].dtype, second[name].shape), name
            assert torch.equal(bits(part.reshape(-1)), bits(second[name].reshape(-1))), name
        else:
            assert part == second[name], name


def assert_same_model(first, second):
    """Every parameter, bit for bit."""
    first, second = dict(first.named_parameters()), dict(second.named_parameters())
    assert first.keys() == second.keys()
    for name, parameter in first.items():
        assert type(parameter) is type(second[name]), name
        if isinstance(parameter, pytk.QuantizedTensor):
            assert_same_weight(parameter, second[name])
        else:
            torch.testing.assert_close(parameter.cpu(), second[name].cpu(), rtol=0, atol=0, msg=name)
