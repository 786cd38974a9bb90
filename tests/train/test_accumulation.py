"""Adding a weight's gradient to the one that it holds, wherever autograd would and nothing can tell."""

import oracle
import pytest
import torch
import train_oracle
from train_oracle import WIDE_TYPES, assert_product, every_recipe, layer_of, uneven

import pytk
from pytk.train import _weight_gradient


@pytest.fixture(autouse=True)
def added(monkeypatch):
    """The calls that added to their output. Small layers do so too."""
    calls, launch = [], _weight_gradient.launch_gemm
    monkeypatch.setattr(_weight_gradient, "_LEAST_TO_ADD", 1)
    monkeypatch.setattr(
        _weight_gradient,
        "launch_gemm",
        lambda call: (calls.extend([1] * ("accumulate" in call)), launch(call))[1],
    )
    return calls


@every_recipe
@pytest.mark.parametrize("dtype", WIDE_TYPES)
@pytest.mark.parametrize("ends", [None, [130, 130, 290]])
def test_the_sum_is_rounded_once(recipe, dtype, ends, device, added):
    x, gradient = uneven(300, 264, device=device), uneven(300, 131, device=device)
    w = uneven(*([3] if ends else []), 131, 264, device=device, dtype=dtype)
    if ends:
        offsets, expected = (
            torch.tensor(ends).int().to(device),
            train_oracle.grouped_linear(x, w, gradient, ends, recipe),
        )
        out = pytk.train.grouped_linear(x, w.requires_grad_(), offsets, recipe)
    else:
        layer, expected = layer_of(w, recipe), train_oracle.linear(x, w, gradient, recipe)
        out, w = layer(x), layer.weight
    w.grad = held = 10 * torch.randn_like(w)
    before = oracle.values(held)
    out.backward(gradient)
    assert added and w.grad is held
    assert_product(held, expected[2], before)


def test_an_fp32_gradient_of_a_bf16_weight_is_never_rounded_to_bf16(device, added):
    layer, (x, gradient) = layer_of(uneven(16, 16, device=device), "row"), uneven(2, 9, 16, device=device)
    layer.weight.grad_dtype = torch.float32
    for count in 1, 2:
        layer(x).backward(gradient)
        assert len(added) == count - 1 and layer.weight.grad.dtype == torch.float32
        assert_product(layer.weight.grad, count * train_oracle.linear(x, layer.weight, gradient, "row")[2])


def test_whatever_could_tell_gets_an_ordinary_gradient(device, added):
    layer, x = (
        layer_of(uneven(16, 16, device=device, dtype=torch.float32), "row"),
        uneven(9, 16, device=device),
    )
    weight, seen = layer.weight, []
    layer(x.requires_grad_()).sum().backward()
    once = weight.grad.clone()
    assert torch.equal(torch.autograd.grad(layer(x).sum(), weight)[0], once)
    torch.autograd.grad(layer(x).sum(), x)
    layer(x).sum().backward(inputs=[x])
    assert torch.equal(weight.grad, once)
    with weight.register_hook(lambda gradient: -gradient):
        layer(x).sum().backward()
    assert not weight.grad.any()
    with weight.register_post_accumulate_grad_hook(lambda weight: seen.append(weight.grad.clone())):
        layer(x).sum().backward()
    assert torch.equal(seen[0], once)
    weight.grad = torch.zeros(1 + once.numel(), device=device)[1:].view_as(once)
    layer(x).sum().backward()
    assert torch.equal(weight.grad, once) and not added


def test_a_weight_with_several_uses_gets_them_all(device, added):
    layer, x = (
        layer_of(uneven(16, 16, device=device, dtype=torch.float32), "row"),
        uneven(9, 16, device=device),
    )
    loss = layer(layer(x)).sum() + layer.weight.square().sum()
    loss.backward(retain_graph=True)
    once = layer.weight.grad.clone()
    loss.backward()
    assert len(added) == 2
    torch.testing.assert_close(layer.weight.grad, 2 * once, rtol=1e-5, atol=1e-4)
