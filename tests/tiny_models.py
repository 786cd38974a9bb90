"""Small transformers models with random weights, and ways to compare them."""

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


def quantized(model, scheme, **options):
    return pytk.quantize_model(model, scheme, progress=False, **options)


@torch.no_grad()
def logits(model, device=None):
    return model(TOKENS.to(device or model.device)).logits.float().cpu()


def error(got, expected):
    return float((got - expected).norm() / expected.norm())


def quantized_layers(model):
    return {name: module for name, module in model.named_modules() if isinstance(module, pytk.nn.Linear)}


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
