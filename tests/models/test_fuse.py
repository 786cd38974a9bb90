"""pytk.fuse. The plain path rounds where the unfused modules do, so on the CPU results are equal."""

import copy
import io
import operator
import os
import runpy

import peft
import pytest
import safetensors.torch
import tokenizers
import torch
import transformers
from inputs import ROOT
from layer_oracle import ALL_SCHEMES
from tiny_models import TOKENS, assert_same_model, error, gpt2, llama, logits, quantized
from transformers.models.llama import modeling_llama

import pytk
from pytk._models.fusion.forwards import Fused

FAMILIES = ["llama", "mistral", "qwen2", "qwen3", "phi3", "mixtral", "qwen3_moe", "qwen2_moe"]


def tiny(name, device="cpu", **changes):
    settings = {
        **dict.fromkeys(
            ["intermediate_size", "moe_intermediate_size", "shared_expert_intermediate_size"], 256
        ),
        **dict.fromkeys(["num_experts", "num_local_experts", "num_attention_heads"], 4),
        **dict.fromkeys(["num_key_value_heads", "num_hidden_layers"], 2),
        **{"hidden_size": 256, "head_dim": 64, "vocab_size": 96, "pad_token_id": 0, "num_experts_per_tok": 4},
    }
    kind = transformers.CONFIG_MAPPING[name]
    config = kind(**{key: value for key, value in settings.items() if hasattr(kind(), key)} | changes)
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    for parameter in model.parameters():
        if parameter.dim() == 1:
            parameter.data.add_(torch.randn_like(parameter) / 4)
    return model.eval().to(device)


def both(model, scheme="fp8"):
    """The model quantised, and a fused copy."""
    return quantized(model, scheme), pytk.fuse(copy.deepcopy(model), report=False)


def assert_alike(got, expected, device):
    """On a GPU, sums in another order flip some codes, which layers then pass on like quantising's noise."""
    assert error(got.float(), expected.float()) <= (0 if device == "cpu" else 0.06)


def fused_names(model):
    return [name.removeprefix("model.layers.") for name, m in model.named_modules() if isinstance(m, Fused)]


def is_joined(module):
    weights = [layer.weight for layer in module._layers()]
    x = torch.empty(4, weights[0].shape[1], dtype=torch.bfloat16, device=weights[0].device)
    launchable, biases = (
        tuple(w._store.launchable() for w in weights),
        tuple(m.bias for m in module._layers()),
    )
    with torch.no_grad():
        return pytk._C._explain_linear(x, launchable, biases) is not None


@pytest.fixture
def quantizings(monkeypatch):
    """The shapes that the plain path has quantised."""
    from pytk._ops import quantize_run

    seen, run = [], quantize_run.quantize
    monkeypatch.setattr(quantize_run, "quantize", lambda t, *rest: seen.append(t.shape) or run(t, *rest))
    return seen


@pytest.mark.parametrize("name", FAMILIES)
def test_each_family_fuses_fully(name, device, capsys):
    model = quantized(tiny(name, device), "fp8")
    expected = logits(model)
    assert pytk.fuse(model) is model
    assert "pytk left alone no block" in capsys.readouterr().err
    mlp = {"mixtral": [], "qwen3_moe": [], "qwen2_moe": ["0.mlp.shared_expert"]}.get(name, ["0.mlp"])
    assert [n for n in fused_names(model) if n[0] == "0"] == ["0", "0.self_attn", *mlp]
    assert is_joined(model.model.layers[1].self_attn)
    assert_alike(logits(model), expected, device)


@pytest.mark.parametrize("scheme", ALL_SCHEMES)
def test_each_scheme_with_biases_and_a_cache(scheme, device):
    model = tiny("llama", device, attention_bias=True, mlp_bias=True, hidden_act="gelu_pytorch_tanh")
    # Each matrix must keep its own scales.
    model.model.layers[0].self_attn.v_proj.weight.data *= 4
    model.model.layers[0].mlp.up_proj.weight.data /= 8
    steps = []
    for each in both(model, scheme):
        with torch.no_grad():
            first = each(TOKENS[:1].to(device), use_cache=True)
            second = each(TOKENS[1:, :1].to(device), past_key_values=first.past_key_values)
        steps.append((first.logits, second.logits))
    assert is_joined(each.model.layers[0].self_attn) and is_joined(each.model.layers[0].mlp)
    for expected, got in zip(*steps, strict=True):
        assert_alike(got, expected, device)


def test_a_block_quantises_four_times_and_not_seven(quantizings):
    for model, count in zip(both(llama(num_hidden_layers=1)), (7, 4), strict=True):
        quantizings.clear()
        logits(model)
        assert len(quantizings) == count + 1


@pytest.mark.parametrize("scheme", ["fp8-block", "nvfp4"])
def test_saving_and_loading_are_unchanged(scheme, tmp_path, device):
    plain, fused = both(tiny("qwen2", device), scheme)
    state, parameters = fused.state_dict(), list(fused.parameters())
    assert list(state) == list(plain.state_dict())
    assert sum(t.untyped_storage().nbytes() for t in state.values()) == sum(t.nbytes for t in state.values())
    safetensors.torch.save_model(fused, tmp_path / "model.safetensors")
    fused.save_pretrained(tmp_path / "folder")
    assert_same_model(pytk.from_pretrained(tmp_path / "folder"), plain)
    torch.save(fused, pickled := io.BytesIO())
    assert b"fusion" not in pickled.getvalue()
    assert_same_model(torch.load(io.BytesIO(pickled.getvalue()), weights_only=False), plain)

    other = quantized(tiny("qwen2", device, initializer_range=0.03), scheme)
    fused.load_state_dict(other.state_dict())
    assert all(map(operator.is_, fused.parameters(), parameters)) and is_joined(
        fused.model.layers[0].self_attn
    )
    assert_alike(logits(fused), logits(other), device)


def test_copies_and_casts_stay_joined_and_a_moved_weight_stays_right(device):
    plain, fused = both(tiny("qwen2"))
    plain, twin = plain.to(device).half(), copy.deepcopy(fused).to(device).half()
    attention = twin.model.layers[0].self_attn
    assert fused_names(twin) == fused_names(fused) and is_joined(attention)
    attention.k_proj, plain.model.layers[0].self_attn.k_proj = [copy.deepcopy(attention.v_proj)] * 2
    assert not is_joined(attention)
    assert_alike(logits(twin), logits(plain), device)
    assert is_joined(pytk.fuse(twin, report=False).model.layers[0].self_attn)


def test_a_hook_anywhere_sees_what_it_did_and_changes_the_result(device):
    models = both(tiny("phi3", device, num_hidden_layers=1)), both(llama(device, num_hidden_layers=1))

    def halve(module, inputs, result):
        assert all(isinstance(t, torch.Tensor) for t in inputs)
        return (result[0] / 2, *result[1:]) if isinstance(result, tuple) else result / 2

    for pair in models:
        before = logits(pair[0])
        for name, _ in pair[0].model.layers[0].named_modules():
            with (
                pair[0].model.layers[0].get_submodule(name).register_forward_hook(halve),
                pair[1].model.layers[0].get_submodule(name).register_forward_hook(halve),
            ):
                expected, got = map(logits, pair)
            assert not torch.equal(expected, before), name
            assert_alike(got, expected, device)


def test_global_hooks_autocast_and_recorded_outputs():
    plain, fused = both(llama(attn_implementation="eager"))
    calls = []
    with torch.nn.modules.module.register_module_forward_hook(lambda module, *_: calls.append(module)):
        logits(fused)
    assert fused.model.layers[0].mlp.act_fn in calls
    with torch.autocast("cpu", torch.float16):
        assert torch.equal(logits(fused), logits(plain))
    with torch.no_grad():
        got, expected = (m(TOKENS, output_hidden_states=True, output_attentions=True) for m in (fused, plain))
    for key in "hidden_states", "attentions":
        torch.testing.assert_close(got[key], expected[key], rtol=0, atol=0)


@pytest.mark.parametrize("targets", [["k_proj"], ["o_proj"], ["down_proj"]])
def test_adapters_train_as_they_did(targets):
    gradients = []
    for model in both(llama()):
        torch.manual_seed(0)
        model.gradient_checkpointing_enable({"use_reentrant": False})
        model = peft.get_peft_model(model, peft.LoraConfig(target_modules=targets, init_lora_weights=False))
        evaluated = logits(model.eval())
        model.train()(TOKENS, labels=TOKENS).loss.backward()
        gradients.append([evaluated, *(p.grad for p in model.parameters() if p.requires_grad)])
    torch.testing.assert_close(*gradients, rtol=0, atol=0)


@pytest.mark.parametrize(
    "trained", ["1.input_layernorm.weight", "0.self_attn.k_proj.bias", "1.mlp.down_proj.bias"]
)
def test_a_gradient_reaches_the_one_parameter_that_wants_it(trained):
    gradients = []
    for model in both(llama(attention_bias=True, mlp_bias=True)):
        parameter = model.requires_grad_(False).model.layers.get_parameter(trained).requires_grad_()
        gradients.append(torch.autograd.grad(model(TOKENS, labels=TOKENS).loss, parameter))
    torch.testing.assert_close(*gradients, rtol=0, atol=0)


def test_dropout_still_drops():
    results = []
    for model in both(tiny("phi3", resid_pdrop=0.5)):
        torch.manual_seed(0)
        results.append(logits(model.train()))
    assert torch.equal(*results) and not torch.equal(results[0], logits(model.eval()))


@pytest.mark.parametrize(("name", "scheme", "steps"), [("qwen2", "fp8-block", 5), ("phi3", "nvfp4", 3)])
def test_compiled_whole_and_exported(name, scheme, steps, device):
    """Three steps are fused. Where they quantise their input, o_proj and the head take that op too."""
    _, fused = both(tiny(name, device, num_hidden_layers=1, use_cache=False), scheme)
    graphs = []
    torch.compiler.reset()
    compiled = torch.compile(fused, fullgraph=True, backend=lambda graph, _: graphs.append(graph) or graph)
    assert_alike(logits(compiled, device), logits(fused), device)
    assert (graphs[0].code.count("pytk.linear_steps("), graphs[0].code.count("pytk.rms_norm(")) == (steps, 2)
    with torch.no_grad():
        program = torch.export.export(fused, (TOKENS.to(device),))
    assert_alike(logits(program.module(), device), logits(fused), device)


@pytest.mark.gpu
@pytest.mark.parametrize("scheme", ["fp8", "nvfp4"])
def test_a_graph_follows_weights_that_are_loaded_later(scheme):
    _, fused = both(tiny("llama", "cuda"), scheme)
    mlp, x = fused.model.layers[0].mlp, torch.randn(3, 256).bfloat16().cuda()
    other = quantized(tiny("llama", "cuda", initializer_range=0.1), scheme)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        out = mlp(x)
    fused.load_state_dict(other.state_dict())
    graph.replay()
    assert_alike(out, other.model.layers[0].mlp(x), "cuda")


@pytest.mark.skipif(os.environ.get("HF_HUB_OFFLINE") == "1", reason="downloads a model")
def test_the_example_generates_sense_from_a_real_model(capsys):
    main = runpy.run_path(ROOT / "examples/fast_generation.py")["main"]
    main(["HuggingFaceTB/SmolLM2-135M-Instruct", "--tokens", "1", "--prompt", "One, two, three,"])
    printed = capsys.readouterr()
    assert printed.out.count("tokens a second") == printed.out.count("three, four") == 3
    assert "LlamaDecoderLayer: norms joined" in printed.err


def test_the_example_generates_what_the_unfused_model_would(device, tmp_path, capsys):
    """On a GPU its steps are compiled and replayed from a graph."""
    model = tiny("llama", device, eos_token_id=None)
    model.save_pretrained(tmp_path)
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({str(i): i for i in range(96)}, "0"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    transformers.PreTrainedTokenizerFast(tokenizer_object=words).save_pretrained(tmp_path)
    main = runpy.run_path(ROOT / "examples/fast_generation.py")["main"]
    main([str(tmp_path), "--tokens", "12", "--prompt", "5 9 7", "--device", device])
    last_line = capsys.readouterr().out.splitlines()[-1]
    tokens = torch.tensor([int(word) for word in last_line.strip(" '").split()], device=device)
    scores = quantized(model, "fp8")(tokens[None]).logits[0, 2:-1].float()
    # Quantising's noise may decide between tokens that are nearly as likely.
    behind = scores.amax(1) - scores[range(12), tokens[3:]]
    assert len(tokens) == 15 and bool((behind < 0.4 * scores.std()).all())


class ScaledMlp(modeling_llama.LlamaMLP):
    def forward(self, x):
        return self.down_proj(self.act_fn(self.gate_proj(x)) * self.up_proj(x)) * 2


class SwappedMlp(modeling_llama.LlamaMLP):
    def forward(self, x):
        return self.down_proj(self.act_fn(self.up_proj(x)) * self.gate_proj(x))


class ClampingMlp(modeling_llama.LlamaMLP):
    def forward(self, x):
        (gate := self.gate_proj(x)).clamp_(max=0.1)
        return self.down_proj(self.act_fn(gate) * self.up_proj(x))


class ShiftedAttention(modeling_llama.LlamaAttention):
    def forward(self, hidden_states, **named):
        return super().forward(hidden_states + 1, **named)


class OffsetNorm(modeling_llama.LlamaRMSNorm):
    def forward(self, x):
        wide = x.to(torch.float32)
        wide = wide * torch.rsqrt(wide.pow(2).mean(-1, keepdim=True) + self.variance_epsilon)
        return (self.weight + 1) * wide.to(x.dtype)


@pytest.mark.parametrize(
    ("path", "kind", "left"),
    [
        *(("mlp", kind, "0.mlp") for kind in (ScaledMlp, SwappedMlp, ClampingMlp)),
        ("mlp.act_fn", torch.nn.Tanh, "0.mlp"),
        ("self_attn", ShiftedAttention, "0.self_attn"),
        ("input_layernorm", OffsetNorm, "0"),
    ],
)
def test_what_computes_something_else_is_left_alone_and_named(path, kind, left, capsys):
    model, fused_first = both(llama(num_hidden_layers=1))
    model.model.layers[0].get_submodule(path).__class__ = kind
    expected = logits(model)
    assert {"0", "0.self_attn", "0.mlp"} - set(fused_names(pytk.fuse(model))) == {left}
    assert f"left alone:\n  model.layers.{left} (" in capsys.readouterr().err
    assert torch.equal(logits(model), expected)
    fused_first.model.layers[0].get_submodule(path).__class__ = kind
    assert torch.equal(logits(fused_first), expected)


@pytest.mark.parametrize("name", ["gemma", "gemma2", "granite", "olmo2", "cohere"])
def test_relatives_that_differ_fuse_only_in_part(name):
    plain, fused = both(tiny(name, tie_word_embeddings=False))
    assert fused_names(fused)[:2] == ["0.self_attn", "0.mlp"]
    assert torch.equal(logits(fused), logits(plain))


def test_it_warns_where_nothing_fuses():
    for model, reason in (llama(), "not quantised"), (quantized(gpt2(), "fp8"), "fused no block"):
        with pytest.warns(UserWarning, match=reason):
            assert fused_names(pytk.fuse(model, report=False)) == []


def test_block_scales_join_only_at_whole_blocks(capsys):
    model = quantized(tiny("llama", num_key_value_heads=1), "fp8-block")
    assert fused_names(pytk.fuse(model))[:2] == ["0", "0.mlp"]
    assert "only at multiples of 128 rows" in capsys.readouterr().err


def test_a_wrong_input_gets_the_layers_own_error(device):
    mlp = both(llama(device))[1].model.layers[0].mlp
    with pytest.raises(ValueError, match=r"input must be \[..., 256\]"):
        mlp(torch.ones(2, 255, device=device))
