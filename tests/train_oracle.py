"""What each recipe's three GEMMs should give, in float64 NumPy, and seeded random calls of them."""

import itertools

import numpy as np
import oracle
import pytest
import torch
from inputs import E4M3, E5M2
from random_calls import restride, size

import pytk

# The scales of inputs and gradients, those of weights, and the gradients' type.
RECIPES = {
    "tensor": ("tensor", "tensor", E5M2),
    "row": ("row", "row", E4M3),
    "block": ("group", "block", E4M3),
}
every_recipe = pytest.mark.parametrize("recipe", RECIPES)
WIDE_TYPES = [torch.bfloat16, torch.float16, torch.float32]


def _seen(t, dtype, granularity):
    if t.numel() == 0:
        return oracle.values(t)
    data, scale = oracle.quantize(t, dtype, granularity)
    return data * oracle.full_scale(torch.from_numpy(scale), t)


def _product(left, right):
    """Stacked: the exact values, and the sums of their terms' sizes."""
    return np.stack([left @ right.T, np.abs(left) @ np.abs(right).T])


def linear(x, w, gradient, recipe):
    """The result, x's gradient and w's."""
    tokens, weights, gradient_type = RECIPES[recipe]
    return (
        _product(_seen(x, E4M3, tokens), _seen(w, E4M3, weights)),
        _product(_seen(gradient, gradient_type, tokens), _seen(w.T, E4M3, weights)),
        _product(_seen(gradient.T, gradient_type, tokens), _seen(x.T, E4M3, tokens)),
    )


def grouped_linear(x, w, gradient, offsets, recipe):
    """Each group is a layer of its own."""
    out, of_x, of_w = (np.zeros((2, *t.shape)) for t in (gradient, x, w))
    ends = list(itertools.accumulate([0, *(min(offset, len(x)) for offset in offsets)], max))
    for group, (begin, end) in enumerate(itertools.pairwise(ends)):
        rows = slice(begin, end)
        out[:, rows], of_x[:, rows], of_w[:, group] = linear(x[rows], w[group], gradient[rows], recipe)
    return out, of_x, of_w


def assert_product(got, product, added=0):
    """The bound is oracle.assert_close's. A sum of no terms must be exact."""
    exact, slack = product[0] + added, 2.0**-10 * (product[1] + np.abs(product[0])) + 2.0**-23 * np.abs(added)
    assert got.shape == exact.shape
    allowed = slack + (slack > 0) * oracle.spacing(np.abs(exact) + slack, got.dtype) / 2
    wrong = ~(np.abs(oracle.values(got) - exact) <= allowed)
    assert not wrong.any(), f"{wrong.sum()} of {wrong.size} are wrong, first at {np.argwhere(wrong)[0]}"


def uneven(*shape, device, dtype=torch.bfloat16):
    """Rows and columns of unlike sizes show a scale that has gone to the wrong one."""
    factors = [2.0 ** torch.randint(-3, 2, part) for part in ((*shape[:-1], 1), shape[-1:])]
    return (torch.randn(shape) * factors[0] * factors[1]).to(device, dtype)


def layer_of(w, recipe, bias=None):
    layer = pytk.train.Linear(1, 1, False, recipe=recipe)
    layer.weight, layer.bias = (t if t is None else torch.nn.Parameter(t) for t in (w, bias))
    return layer


def check_training(rng, device, limit):
    recipe, (x_type, w_type) = rng.choice(list(RECIPES)), rng.choices(WIDE_TYPES, k=2)
    rows, n, k = size(rng, limit), size(rng, limit // 2), size(rng, limit // 2)
    n, k = (extent + -extent % rng.choice([1, 8, 128]) for extent in (n, k))
    offsets = rng.choice([None, [rng.randint(-3, rows + 3) for _ in range(rng.randint(1, 5))]])
    if offsets and rng.random() < 0.8:
        offsets.sort()
    x, gradient = (restride(rng, uneven(rows, cols, device=device, dtype=x_type)) for cols in (k, n))
    w = restride(rng, uneven(*([len(offsets)] if offsets else []), n, k, device=device, dtype=w_type))
    x = x.detach().requires_grad_()
    if offsets:
        w, expected = w.detach().requires_grad_(), grouped_linear(x, w, gradient, offsets, recipe)
        out = pytk.train.grouped_linear(x, w, torch.tensor(offsets, dtype=torch.int32, device=device), recipe)
    else:
        layer, expected = layer_of(w, recipe), linear(x, w, gradient, recipe)
        out, w = layer(x), layer.weight
    for got, product in zip([out, *torch.autograd.grad(out, [x, w], gradient)], expected, strict=True):
        assert_product(got, product)
