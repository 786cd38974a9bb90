"""Adapters on quantised models, with the real peft."""

import copy

import numpy as np
import oracle
import peft
import pytest
import torch
import transformers
from layer_oracle import SCHEMES, stored_weight
from tiny_models import TOKENS, assert_same_model, error, gpt2, llama, logits, quantized, quantized_layers

import pytk

TARGETS = ["q_proj", "v_proj", "down_proj"]
# What rounding the merged weights and the activations again may cost.
ALLOWED = {"int8": 0.04, "nvfp4": 0.2}


def lora(**settings):
    return peft.LoraConfig(**{"target_modules": TARGETS, "r": 8, "lora_alpha": 16} | settings)


def train(model, steps=8, rate=0.01):
    tokens, losses = TOKENS.to(model.device), []
    optimizer = torch.optim.Adam([p for p in model.parameters() if p.requires_grad], rate)
    for _ in range(steps):
        losses.append(model.train()(tokens, labels=tokens).loss)
        losses[-1].backward()
        optimizer.step()
        optimizer.zero_grad()
    model.eval()
    return losses[0].item(), losses[-1].item()


@pytest.mark.parametrize("scheme", SCHEMES)
@pytest.mark.parametrize("safe_merge", [False, True])
def test_train_save_load_merge_and_save(scheme, safe_merge, device, tmp_path):
    base = quantized(llama(device, torch.float32), scheme)
    untuned, model = logits(base), peft.get_peft_model(copy.deepcopy(base), lora())
    first, last = train(model)
    tuned = logits(model)
    assert last < first - 0.5 and error(untuned, tuned) > 0.5

    model.save_pretrained(tmp_path / "adapter")
    model = peft.PeftModel.from_pretrained(base, tmp_path / "adapter", torch_device=device)
    assert torch.equal(logits(model), tuned)

    wrapped = model.base_model.model.model.layers[1].mlp.down_proj
    expected = stored_weight(
        wrapped.weight.dequantize() + wrapped.get_delta_weight("default").detach(), scheme
    )
    merged = model.merge_and_unload(safe_merge=safe_merge)
    np.testing.assert_allclose(
        oracle.values(merged.model.layers[1].mlp.down_proj.weight), expected, rtol=2e-7
    )
    assert error(logits(merged), tuned) < ALLOWED.get(scheme, 0.1)
    merged.save_pretrained(tmp_path / "merged")
    assert_same_model(pytk.from_pretrained(tmp_path / "merged"), merged)


VARIANTS = {
    "dora": lambda: lora(use_dora=True),
    "rslora": lambda: lora(use_rslora=True),
    "pissa": lambda: lora(init_lora_weights="pissa"),
    "olora": lambda: lora(init_lora_weights="olora"),
    "all-linear": lambda: lora(target_modules="all-linear"),
    "ia3": lambda: peft.IA3Config(target_modules=TARGETS, feedforward_modules=["down_proj"]),
    "loha": lambda: peft.LoHaConfig(target_modules=TARGETS),
    "lokr": lambda: peft.LoKrConfig(target_modules=TARGETS),
    "oft": lambda: peft.OFTConfig(target_modules=TARGETS, oft_block_size=32),
    "vera": lambda: peft.VeraConfig(target_modules=TARGETS, r=32),
    "hra": lambda: peft.HRAConfig(target_modules=TARGETS),
}


@pytest.mark.parametrize("variant", VARIANTS)
def test_variants_train_and_merge(variant, device):
    base = quantized(llama(device, num_hidden_layers=1), "int8")
    untuned = logits(base)
    model = peft.get_peft_model(base, VARIANTS[variant]())
    assert error(logits(model), untuned) < 0.04
    first, last = train(model, 6, 0.1 if variant in ("ia3", "vera") else 0.02)
    tuned = logits(model)
    merged = model.merge_and_unload()
    assert last < first and len(quantized_layers(merged)) == 8
    assert all(isinstance(layer.weight, pytk.QuantizedTensor) for layer in quantized_layers(merged).values())
    assert error(logits(merged), tuned) < min(0.05, error(untuned, tuned) / 3)


def test_conv1d_keeps_its_orientation(device):
    model = peft.get_peft_model(
        quantized(gpt2(device), "int8"), lora(target_modules=["c_proj"], fan_in_fan_out=True)
    )
    untuned = logits(model)
    train(model)
    tuned = logits(model)
    assert error(logits(model.merge_and_unload()), tuned) < min(0.05, error(untuned, tuned) / 5)


@pytest.mark.parametrize("is_frozen", [False, True])
def test_adapters_that_came_first_stay_float(is_frozen, device):
    model = peft.get_peft_model(llama(device), lora(modules_to_save=["lm_head"], inference_mode=is_frozen))
    trainable = {name for name, parameter in model.named_parameters() if parameter.requires_grad}
    names = quantized_layers(quantized(model, "fp8"))
    assert len(names) == 15 and not any("lora_" in name or "modules_to_save" in name for name in names)
    assert trainable == {name for name, parameter in model.named_parameters() if parameter.requires_grad}
    if not is_frozen:
        first, last = train(model)
        assert last < first - 0.5


def test_a_trainable_layer_beside_frozen_ones_stays_float():
    model = torch.nn.Sequential(torch.nn.Linear(64, 64).requires_grad_(False), torch.nn.Linear(64, 4))
    assert list(quantized_layers(quantized(model, "fp8"))) == ["0"] and model[1].weight.requires_grad


def test_training_a_copy_of_a_quantised_layer_is_refused(device):
    model = peft.get_peft_model(quantized(llama(device), "fp8"), lora(modules_to_save=["lm_head"]))
    with pytest.raises(RuntimeError, match=r"lm_head\.weight requires a gradient.*skip"):
        train(model)


def test_preparing_for_training_keeps_the_codes(device):
    model = quantized(llama(device), "nvfp4")
    before = model.lm_head.dequantized_weight()
    model = peft.get_peft_model(peft.prepare_model_for_kbit_training(model), lora())
    model.gradient_checkpointing_enable()
    first, last = train(model)
    assert last < first and torch.equal(model.lm_head.weight.dequantize(), before)


def test_transformers_own_adapter_calls(device, tmp_path):
    quantized(llama(), "fp8").save_pretrained(tmp_path / "base")
    model = pytk.from_pretrained(tmp_path / "base", device_map=device)
    model.add_adapter(lora())
    assert {p.dtype for name, p in model.named_parameters() if "lora_" in name} == {torch.bfloat16}
    train(model)
    model.save_pretrained(tmp_path / "adapter")
    again = pytk.from_pretrained(tmp_path / "base", device_map=device)
    again.load_adapter(tmp_path / "adapter")
    for other in again, pytk.from_pretrained(tmp_path / "adapter", device_map=device):
        assert torch.equal(logits(other), logits(model))


def test_the_trainer_resumes_from_its_checkpoint(device, tmp_path):
    def trained(resume):
        torch.manual_seed(0)
        model = peft.get_peft_model(quantized(llama(device), "fp8"), lora())
        settings = transformers.TrainingArguments(
            tmp_path,
            max_steps=4,
            save_steps=2,
            learning_rate=0.01,
            use_cpu=device == "cpu",
            disable_tqdm=True,
        )
        rows = [{"input_ids": row, "labels": row} for row in TOKENS]
        transformers.Trainer(model, settings, train_dataset=rows).train(resume)
        return logits(model.eval())

    assert error(trained(None), trained(str(tmp_path / "checkpoint-2"))) < 0.02
