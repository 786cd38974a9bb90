"""pytk.train.convert on whole models, from the first step to serving."""

import copy
import io
import math
import runpy

import peft
import pytest
import torch
import transformers
from inputs import ROOT
from tiny_models import MIXTURES, TOKENS, error, experts_of, gpt2, llama, logits, mixture, quantized, routed
from train_oracle import every_recipe

import pytk


def recipes(model):
    return {name: module.recipe for name, module in model.named_modules() if hasattr(module, "recipe")}


def gradients(model):
    tokens = TOKENS.to(model.device)
    model.zero_grad()
    model(tokens, labels=tokens).loss.backward()
    return {name: p.grad.double() for name, p in model.named_parameters() if p.requires_grad}


@every_recipe
@pytest.mark.parametrize("make", [llama, gpt2])
def test_every_gradient_is_near_the_float_models(make, recipe, device):
    plain = make(device, torch.float32, tie_word_embeddings=True)
    model = copy.deepcopy(plain)
    parameters = list(model.parameters())
    assert pytk.train.convert(model, recipe) is model
    assert len(recipes(model)) == (15 if make is llama else 9)
    assert all(a is b for a, b in zip(parameters, model.parameters(), strict=True))
    assert {key: type(t) for key, t in model.state_dict().items()} == dict.fromkeys(
        plain.state_dict(), torch.Tensor
    )
    got, expected = gradients(model), gradients(plain)
    assert all(1e-3 < error(got[name], expected[name]) < 0.22 for name in expected)


@every_recipe
@pytest.mark.parametrize("name", MIXTURES)
def test_experts_against_transformers_own(name, recipe, device):
    plain = experts_of(mixture(name, device))
    ours, wide = pytk.train.convert(copy.deepcopy(plain), recipe), plain.double()
    wide.config._experts_implementation = "eager"
    x, ids, weights = routed(device, 1)
    ids[ids == 2] = 1
    results, gradient = [], torch.randn_like(x)
    for module, dtype in (ours, x.dtype), (wide, torch.float64):
        given = [t.to(dtype).requires_grad_() for t in (x.detach(), weights.detach())]
        out = module(given[0], ids, given[1])
        results.append([out, *torch.autograd.grad(out, [*given, *module.parameters()], gradient.to(dtype))])
    assert results[0][0].dtype == x.dtype
    assert all(1e-3 < error(a.detach(), b.detach()) < 0.13 for a, b in zip(*results, strict=True))
    assert not any(of_weight[2].any() for of_weight in results[0][3:])


def test_ids_that_name_no_expert_add_nothing(device):
    experts, (x, ids, weights) = pytk.train.convert(experts_of(mixture("gpt_oss", device))), routed(device, 1)
    wild = torch.cat([ids, torch.tensor([[-1, 4]], device=device).expand(24, 2)], 1)
    results = [
        [out := experts(x, *routing), *torch.autograd.grad(out.sum(), list(experts.parameters()))]
        for routing in ((ids, weights), (wild, weights.repeat(1, 2)))
    ]
    for got, expected in zip(*results, strict=True):
        torch.testing.assert_close(got, expected)


@pytest.mark.parametrize("make", [llama, gpt2, lambda device: mixture("qwen3_moe", device)])
def test_train_save_load_and_serve(make, device, tmp_path):
    model, tokens = pytk.train.convert(make(device), "block", skip="lm_head").train(), TOKENS.to(device)
    model.gradient_checkpointing_enable()
    optimizer, losses = torch.optim.AdamW(model.parameters(), 2e-3), []
    for _ in range(5):
        (loss := model(tokens, labels=tokens, use_cache=False).loss).backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    assert losses[-1] < 0.7 * losses[0]
    model.gradient_checkpointing_disable()
    model.disable_input_require_grads()
    model.eval().save_pretrained(tmp_path)
    loaded = transformers.AutoModelForCausalLM.from_pretrained(tmp_path).to(device)
    again = pytk.train.convert(copy.deepcopy(loaded), "block", skip="lm_head")
    torch.save(again, file := io.BytesIO())
    for same in again, copy.deepcopy(again), torch.load(io.BytesIO(file.getvalue()), weights_only=False):
        assert recipes(same) == recipes(model) and torch.equal(logits(same), logits(model))
    served = [quantized(trained, "fp8", skip="lm_head") for trained in (model, loaded)]
    assert torch.equal(*map(logits, served))
    assert [type(m) for m in served[0].modules()] == [type(m) for m in served[1].modules()]


def test_a_compiled_model_has_one_graph(device):
    model = pytk.train.convert(mixture("mixtral", device))
    expected = gradients(model)
    torch.compiler.reset()
    model.compile(fullgraph=True, backend="aot_eager")
    for name, got in gradients(model).items():
        assert error(got, expected[name]) < 0.02, name


def test_adapters_stay_in_floats_over_frozen_layers():
    config = peft.LoraConfig(target_modules=["q_proj"], init_lora_weights=False)
    plain = peft.get_peft_model(llama(dtype=torch.float32, num_hidden_layers=1), config)
    model = pytk.train.convert(copy.deepcopy(plain))
    assert len(recipes(model)) == 8 and not any("lora" in name for name in recipes(model))
    got, expected = gradients(model), gradients(plain)
    assert len(got) == 2 and all(error(got[name], expected[name]) < 0.2 for name in expected)


def test_what_computes_something_else_is_left_with_a_warning():
    class Doubling(torch.nn.Linear):
        def forward(self, x):
            return 2 * super().forward(x)

    class Tagged(torch.nn.Linear):
        pass

    patched, normed = (
        torch.nn.Linear(4, 4),
        torch.nn.utils.parametrizations.weight_norm(torch.nn.Linear(4, 4)),
    )
    patched.forward = torch.relu
    model = torch.nn.Sequential(Doubling(4, 4), patched, normed, pytk.nn.Linear(4, 4), Tagged(4, 4))
    with pytest.warns(
        UserWarning, match=r"converted 1 layers, and left 0 \(has its own forward\), 1 .* 1 more"
    ):
        pytk.train.convert(model)
    assert recipes(model) == {"4": "row"} and isinstance(model[4], Tagged)
    assert recipes(pytk.train.convert(model[4], "block")) == {"": "block"}
    assert repr(model[4]).endswith("bias=True, recipe='block')")
    with pytest.warns(UserWarning, match="converted 0 layers$"):
        pytk.train.convert(torch.nn.ReLU())


def test_a_wrong_argument_converts_nothing():
    model = torch.nn.Sequential(torch.nn.Linear(4, 4))
    for message, options in {
        "recipe must be": {"recipe": "fp8"},
        "matches no module": {"skip": "head"},
    }.items():
        with pytest.raises(ValueError, match=message):
            pytk.train.convert(model, **options)
    assert type(model[0]) is torch.nn.Linear


def test_a_stored_model_opens_and_a_later_one_is_refused():
    model, x, expected = torch.load(ROOT / "tests/stored/trained_v1.pt", weights_only=False)
    assert recipes(model) == {"0": "block", "1": "tensor"} and torch.equal(model(x), expected)
    with pytest.raises(ValueError, match="version 2"):
        model[0].__setstate__(model[0].__getstate__() | {"_pytk_train_version": 2})


def test_the_example(tmp_path):
    main = runpy.run_path(ROOT / "examples/train_transformer.py")["main"]
    sizes = "--steps=30", "--batch=16", "--length=16", "--width=64", "--layers=1"
    scores = main([str(ROOT / "LICENSE"), *sizes, f"--plot={tmp_path / 'losses.png'}"])
    assert len(set(scores.values())) == 4 and scores["bf16"] < math.log(256) - 0.3
    assert all(abs(score / scores["bf16"] - 1) < 0.01 for score in scores.values())
    assert (tmp_path / "losses.png").read_bytes().startswith(b"\x89PNG")
