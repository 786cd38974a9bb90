"""transformers' modules of experts on pytk.moe, against transformers' own results."""

import copy
import io

import pytest
import torch
import transformers
from inputs import assert_runs
from layer_oracle import SCHEMES
from tiny_models import (
    MIXTURES,
    TOKENS,
    assert_same_model,
    error,
    experts_of,
    logits,
    mixture,
    quantized,
    quantized_weights,
    routed,
)

import pytk

# What rounding the activations twice costs a layer.
BOUNDS = {"fp8": 0.07, "fp8-block": 0.07, "int8": 0.025, "nvfp4": 0.01, None: 0.01}


def in_float64(experts, quantised=None):
    """transformers' own loop over the experts, with the values that `quantised` holds."""
    reference = copy.deepcopy(experts).double()
    reference.config._experts_implementation = "eager"
    for key, weight in quantized_weights(quantised or reference).items():
        reference.get_parameter(key).data.copy_(weight.dequantize(torch.float32))
    return lambda x, ids, weights: reference(x.double(), ids, weights.double())


@pytest.mark.parametrize("scheme", SCHEMES)
@pytest.mark.parametrize("name", MIXTURES)
@torch.no_grad()
def test_a_quantised_module_computes_what_transformers_does(name, scheme, device):
    model = mixture(name, device)
    floats, experts = copy.deepcopy(experts_of(model)), experts_of(quantized(model, scheme))
    assert quantized_weights(experts).keys() == {"gate_up_proj", "down_proj"}
    assert error(experts.down_proj.dequantize(), floats.down_proj) < 0.11
    inputs = routed(device, size=3)
    assert error(experts(*inputs), in_float64(floats, experts)(*inputs)) < BOUNDS[scheme]


@pytest.mark.parametrize("name", MIXTURES)
@torch.no_grad()
def test_a_float_model_can_choose_pytk(name, device, tmp_path):
    mixture(name).save_pretrained(tmp_path)
    load = transformers.AutoModelForCausalLM.from_pretrained
    experts = experts_of(model := load(tmp_path, experts_implementation="pytk", device_map=device))
    inputs = routed(device, size=3)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as seen:
        out = experts(*inputs)
    assert not any("grouped_mm" in event.name for event in seen.events())
    assert error(out, in_float64(experts)(*inputs)) < BOUNDS[None]
    assert error(logits(model), logits(load(tmp_path, device_map=device))) < 0.05


def test_the_choice_exists_whichever_library_is_imported_first():
    registry = "from transformers.integrations.moe import ALL_EXPERTS_FUNCTIONS as known"
    assert_runs(f"import sys, pytk; assert 'transformers' not in sys.modules; {registry}; known['pytk']")
    assert "pytk" in transformers.integrations.moe.ALL_EXPERTS_FUNCTIONS


def test_the_choice_leaves_fp32_to_transformers():
    model = mixture("mixtral").float()
    expected = logits(model)
    model.set_experts_implementation("pytk")
    with pytest.warns(UserWarning, match="runs its own code on torch.float32"):
        torch.testing.assert_close(logits(model), expected)


def with_another_limit(experts):
    experts.limit = 5.0


def with_another_gate(experts):
    experts._apply_gate = lambda both: both[..., ::2].tanh() * both[..., 1::2]


def with_its_own_forward(experts):
    experts.__class__ = type("Twice", (kind := type(experts),), {"forward": lambda *a: 2 * kind.forward(*a)})


def with_a_parameter_more(experts):
    experts.gain = torch.nn.Parameter(torch.ones(4))


@pytest.mark.parametrize(
    "change", [with_another_limit, with_another_gate, with_its_own_forward, with_a_parameter_more]
)
@torch.no_grad()
def test_experts_that_compute_something_else_are_left_alone(change):
    change(experts := experts_of(model := mixture("gpt_oss")))
    expected = experts(*(inputs := routed("cpu", size=30)))
    with pytest.warns(UserWarning, match="mlp.experts"):
        quantized(model, "fp8")
    assert not quantized_weights(experts) and torch.equal(experts(*inputs), expected)


def test_skip_spares_experts():
    with pytest.warns(UserWarning, match="pytk quantised"):
        assert not quantized_weights(experts_of(quantized(mixture("qwen3_moe"), "fp8", skip="experts")))


@pytest.mark.parametrize(
    ("name", "scheme"), [("qwen3_moe", "nvfp4"), ("gpt_oss", "fp8-block"), ("gpt_oss", "mxfp4")]
)
def test_state_dicts_pickles_and_casts(name, scheme, device):
    model = quantized(mixture(name, device), scheme)
    other = quantized(mixture(name, device, seed=1), scheme)
    other.load_state_dict(model.state_dict())
    assert_same_model(other, model)
    empty = quantized(mixture(name, "meta"), scheme)
    empty.load_state_dict(model.state_dict(), assign=True)
    assert_same_model(empty, model)
    other.load_state_dict(mixture(name, seed=2).state_dict())
    assert_same_model(other, quantized(mixture(name, device, seed=2), scheme))

    torch.save(model, file := io.BytesIO())
    for same in torch.load(io.BytesIO(file.getvalue()), weights_only=False), copy.deepcopy(model):
        assert torch.equal(logits(same), logits(model))
    assert torch.equal(
        experts_of(same.float()).down_proj.dequantize(torch.bfloat16), experts_of(model).down_proj
    )
    with pytest.raises(RuntimeError, match=f"was saved as {scheme}"):
        quantized(mixture(name), "int8").load_state_dict(model.state_dict())
    with pytest.raises(RuntimeError, match="size mismatch"):
        mixture(name).load_state_dict(model.state_dict(), strict=False)


@pytest.mark.parametrize("scheme", [None, "fp8-block"])
@torch.no_grad()
def test_a_model_compiles_whole(scheme, device):
    model = mixture("qwen3_moe", device)
    # Otherwise the traced model builds a mask, and so gets another attention kernel on a GPU.
    model.set_attn_implementation("eager")
    quantized(model, scheme) if scheme else model.set_experts_implementation("pytk")
    compiled = torch.compile(model, fullgraph=True, backend="aot_eager")
    assert torch.equal(compiled(TOKENS.to(device), use_cache=False).logits.float().cpu(), logits(model))


def test_an_adapter_and_the_router_train_above_the_experts(device):
    import peft

    model = quantized(mixture("qwen3_moe", device), "fp8")
    config = peft.LoraConfig(target_modules=["q_proj", "v_proj"], modules_to_save=["mlp.gate"])
    model, tokens, losses = peft.get_peft_model(model, config), TOKENS.to(device), []
    trained = [p for p in model.parameters() if p.requires_grad]
    optimizer = torch.optim.Adam(trained, 3e-3)
    for _ in range(4):
        optimizer.zero_grad()
        (loss := model(tokens, labels=tokens).loss).backward()
        optimizer.step()
        losses.append(loss.item())
    assert all(p.grad.any() for p in trained) and losses[-1] < losses[0] - 0.1


@pytest.mark.parametrize("place", ["cpu", "disk"])
def test_offloaded_experts(place, device, tmp_path):
    mixture("qwen3_moe").save_pretrained(tmp_path / "float")
    whole = pytk.from_pretrained(tmp_path / "float", "fp8-block", device_map=device)
    whole.save_pretrained(tmp_path / "saved")
    here = 0 if device == "cuda" else device
    places = dict.fromkeys(["model.embed_tokens", "model.norm", "model.rotary_emb", "lm_head"], here)
    options = {"device_map": places | {"model.layers": place}, "offload_folder": tmp_path / "offload"}
    for folder, scheme in ("float", "fp8-block"), ("saved", None):
        model = pytk.from_pretrained(tmp_path / folder, scheme, **options)
        assert torch.equal(logits(model, device), logits(whole))
    model.save_pretrained(tmp_path / "again")
    assert_same_model(pytk.from_pretrained(tmp_path / "again"), whole)
