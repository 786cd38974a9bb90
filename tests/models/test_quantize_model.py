import copy
import gc
import os
import runpy
import warnings

import pytest
import torch
import transformers
from inputs import ROOT
from layer_oracle import ALL_SCHEMES, SCHEMES

import pytk


def llama(**settings):
    sizes = {"hidden_size": 256, "intermediate_size": 640, "vocab_size": 500, "num_hidden_layers": 2}
    return transformers.LlamaForCausalLM(
        transformers.LlamaConfig(**sizes, num_attention_heads=4, **settings)
    ).eval()


def quantized_names(model):
    return {name for name, module in model.named_modules() if isinstance(module, pytk.nn.Linear)}


def test_skipped_and_tied_layers_are_left_alone(capsys):
    model = llama(tie_word_embeddings=True)
    assert pytk.quantize_model(model, "fp8", skip=["layers.0", "*_attn.[qk]_proj"]) is model
    ends = ["self_attn.v_proj", "self_attn.o_proj", "mlp.gate_proj", "mlp.up_proj", "mlp.down_proj"]
    assert quantized_names(model) == {f"model.layers.1.{end}" for end in ends}
    assert model.lm_head.weight is model.model.embed_tokens.weight
    assert "5/5" in capsys.readouterr().err
    assert len(quantized_names(pytk.quantize_model(model, "fp8", progress=False))) == 14
    assert capsys.readouterr().err == ""


def test_it_reports_the_share_and_warns_under_a_half(capsys):
    def model():
        layers = {"big": torch.nn.Linear(10, 60, False), "small": torch.nn.Linear(10, 10, False)}
        return torch.nn.ModuleDict(layers | {"table": torch.nn.Embedding(30, 10)})

    with warnings.catch_warnings():
        warnings.simplefilter("error")
        pytk.quantize_model(model(), "int8", skip="small")
    assert capsys.readouterr().err.splitlines()[-3:] == [
        "pytk quantised 60.0% of the model's 1,000 weights to int8, and left:",
        "  30.0%  table.weight (Embedding, no linear layer)",
        "  10.0%  small.weight (Linear, skipped)",
    ]
    with pytest.warns(UserWarning, match=r"quantised 10\.0%.*\n.*big\.weight") as warned:
        pytk.quantize_model(model(), "int8", skip="big", progress=False)
    assert warned[0].filename == __file__


class Tagged(torch.nn.Linear):
    def tag(self):
        return "kept"


class Doubled(torch.nn.Linear):
    def forward(self, x):
        return 2 * super().forward(x)


def test_a_subclass_is_converted_unless_it_computes_something_else(capsys):
    model, x = torch.nn.Sequential(Tagged(64, 64), Doubled(64, 8)), torch.randn(3, 64)
    expected = model(x)
    pytk.quantize_model(model, "int8")
    assert quantized_names(model) == {"0"} and isinstance(model[0], Tagged) and model[0].tag() == "kept"
    assert "1.weight (Doubled, has its own forward)" in capsys.readouterr().err
    assert (model(x) - expected).norm() < 0.02 * expected.norm()
    assert torch.equal(copy.deepcopy(model)(x), model(x))


def test_a_forward_that_was_set_on_one_layer_is_respected():
    model, x = torch.nn.Sequential(*(torch.nn.Linear(64, 64) for _ in range(3))), torch.randn(3, 64)
    original = model[0].forward
    model[0].forward = lambda x: 2 * original(x)
    expected = model(x)
    assert (pytk.quantize_model(model, "int8")(x) - expected).norm() < 0.03 * expected.norm()


def test_hooks_and_shared_layers_stay():
    layer, calls = torch.nn.Linear(16, 16), []
    layer.register_forward_hook(lambda *_: calls.append(1))
    model = pytk.quantize_model(torch.nn.Sequential(layer, layer), "int8")
    model(torch.ones(16))
    assert model[0] is model[1] is layer and layer.weight.scheme == "int8" and calls == [1, 1]


def test_an_error_leaves_the_model_as_it_was():
    model = llama()
    with pytest.raises(ValueError, match="skip has 'lm_haed', which matches no"):
        pytk.quantize_model(model, "fp8", skip="lm_haed")
    model.lm_head.weight.data[3, 3] = torch.nan
    with pytest.raises(ValueError, match=r"lm_head\.weight holds a NaN"):
        pytk.quantize_model(model, "fp8")
    assert not quantized_names(model)
    pytk.quantize_model(model, "fp8", skip="lm_head")
    with pytest.raises(ValueError, match="already quantised, as fp8"):
        pytk.quantize_model(model, "int8", skip="lm_head")


def test_torchs_own_encoder_still_calls_its_layers():
    layer = torch.nn.TransformerEncoderLayer(64, 4, 128, batch_first=True)
    model, x = torch.nn.TransformerEncoder(layer, 2).eval(), torch.randn(2, 5, 64)
    with torch.no_grad():
        before = model(x)
        after = pytk.quantize_model(model, "int8")(
            x, src_key_padding_mask=torch.zeros(2, 5, dtype=torch.bool)
        )
    assert 0 < (after - before).norm() / before.norm() < 0.02


def three_layers(device):
    return torch.nn.Sequential(
        *(torch.nn.Linear(1024, 8192, False, device, torch.bfloat16) for _ in range(3))
    )


@pytest.mark.parametrize("scheme", [*SCHEMES, "int4", "mxfp4-fp8"])
def test_conversion_needs_under_one_layer_of_extra_memory(scheme):
    gc.collect()
    # The model is made in here, so that the profiler sees its weights freed.
    with torch.profiler.profile(
        activities=[torch.profiler.ProfilerActivity.CPU], profile_memory=True
    ) as recorded:
        model = three_layers("cpu")
        layer_bytes = model[0].weight.nbytes
        pytk.quantize_model(model, scheme, progress=False)
    events = sorted(
        (e for e in recorded.profiler.kineto_results.events() if e.name() == "[memory]"),
        key=lambda e: e.start_ns(),
    )
    held = torch.tensor([event.nbytes() for event in events]).cumsum(0)
    assert 3 * layer_bytes < held.max() <= 4 * layer_bytes and held[-1] < 1.6 * layer_bytes


@pytest.mark.gpu
@pytest.mark.parametrize("scheme", ALL_SCHEMES)
def test_and_on_the_gpu(scheme):
    gc.collect()
    model = three_layers("cuda")
    layer_bytes, before = model[0].weight.nbytes, torch.cuda.memory_allocated()
    torch.cuda.reset_peak_memory_stats()
    pytk.quantize_model(model, scheme, progress=False)
    assert torch.cuda.max_memory_allocated() <= before + layer_bytes
    assert torch.cuda.memory_allocated() < before - 1.4 * layer_bytes


def test_an_adapter_trains_below_a_quantised_layer():
    adapter, frozen = torch.nn.Linear(32, 32), pytk.nn.Linear(32, 8, scheme="nvfp4").requires_grad_(False)
    x, target = torch.randn(16, 32), torch.randn(16, 8)
    optimizer, losses = torch.optim.Adam(adapter.parameters(), 0.03), []
    for _ in range(60):
        optimizer.zero_grad()
        losses.append(torch.nn.functional.mse_loss(frozen(adapter(x)), target))
        losses[-1].backward()
        optimizer.step()
    assert losses[-1] < losses[0] / 20


@pytest.mark.gpu
@pytest.mark.parametrize("scheme", ALL_SCHEMES)
def test_a_llama_gives_the_cpu_paths_logits(scheme):
    model, tokens = llama().bfloat16(), torch.randint(500, (2, 70))
    on_gpu = pytk.quantize_model(copy.deepcopy(model).cuda(), scheme)
    seen = {}
    for name in quantized_names(pytk.quantize_model(model, scheme)):
        model.get_submodule(name).register_forward_hook(
            lambda _, x, out, name=name: seen.update({name: (*x, out)})
        )
    with torch.no_grad():
        expected, logits = model(tokens).logits.float(), on_gpu(tokens.cuda()).logits.float().cpu()
        # On the same input, each layer is within a rounding.
        for name, (x, out) in seen.items():
            got = on_gpu.get_submodule(name)(x.cuda()).cpu()
            torch.testing.assert_close(got, out, rtol=2**-7, atol=2**-9 * float(out.float().std()))
    # End to end, a last-bit difference can move an activation by a whole 8-bit step.
    error = float((logits - expected).norm() / expected.norm())
    print(f"{scheme}: logits differ by {error:.1e}")
    assert error < {"int8": 0.03, "nvfp4": 0.015, "int4": 0.015, "mxfp4": 0.015}.get(scheme, 0.08)


@pytest.mark.skipif(os.environ.get("HF_HUB_OFFLINE") == "1", reason="downloads a model")
def test_the_example_keeps_8_bit_perplexity_close(capsys):
    """On so few tokens, rounding alone moves the figure by a percent or so from one CPU to another."""
    main = runpy.run_path(ROOT / "examples/quantize_llm.py")["main"]
    scores = main(["--schemes", "fp8", "int8", "--tokens", "1024", "--new-tokens", "4"])
    assert scores["bf16"] < 40 and max(scores.values()) < 1.05 * scores["bf16"]
    assert capsys.readouterr().out.count(" MB") == 3
