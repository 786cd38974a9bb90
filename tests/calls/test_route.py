"""pytk.route against the oracle and against transformers' routers."""

import math
import random

import pytest
import torch
from moe_oracle import assert_routed
from random_moe_calls import check_route

import pytk

DEEPSEEK = {"scoring": "sigmoid", "groups": 8, "top_groups": 4, "scale": 2.5}


def inputs(tokens, experts, device, hidden=256):
    x, weight = torch.randn(tokens, hidden), 2 * torch.randn(experts, hidden) / hidden**0.5
    return x.to(device, torch.bfloat16), weight.to(device, torch.bfloat16)


@pytest.mark.parametrize("seed", range(40))
def test_random_calls(seed, device):
    torch.manual_seed(seed)
    check_route(random.Random(seed), device, 1100)


@pytest.mark.parametrize("experts", [1, 1024, 5000, 16384])
def test_any_number_of_experts(experts, device):
    x, weight = inputs(5, experts, device, 64)
    options = {"groups": experts, "top_groups": min(experts, 9)}
    for chosen in {}, options:
        assert_routed(*pytk.route(x, weight, min(experts, 8), **chosen), x, weight, min(experts, 8), **chosen)


def test_it_is_deepseeks_router(device):
    from transformers import DeepseekV3Config
    from transformers.models.deepseek_v3.modeling_deepseek_v3 import DeepseekV3TopkRouter

    x, weight = inputs(50, 256, device)
    router = DeepseekV3TopkRouter(DeepseekV3Config(hidden_size=256)).to(device)
    router.weight.data, router.e_score_correction_bias = weight, torch.randn(256, device=device) / 10
    _, weights, ids = router(x)
    own_ids, own_weights = pytk.route(x, weight, 8, choice_bias=router.e_score_correction_bias, **DEEPSEEK)
    dense = torch.zeros(50, 256, device=device)
    torch.testing.assert_close(dense.scatter(1, own_ids.long(), own_weights), dense.scatter(1, ids, weights))


@pytest.mark.parametrize("options", [{}, DEEPSEEK], ids=["softmax", "deepseek"])
@pytest.mark.parametrize("value", [math.nan, math.inf, 0])
def test_a_row_with_no_order_still_gets_distinct_ids(value, options, device):
    x, weight = inputs(2, 64, device)
    x[0] = value
    ids, weights = pytk.route(x, weight, 8, **options)
    assert ids[0].tolist() == list(range(8))
    assert weights[0].isnan().all() == (value != 0)
    assert_routed(ids[1:], weights[1:], x[1:], weight, 8, **options)


def test_logits_decide_where_scores_have_rounded_to_one_value(device):
    x, weight = torch.ones(1, 8, device=device).bfloat16(), torch.zeros(5, 8, device=device).bfloat16()
    bias = torch.tensor([30, 50, -math.inf, 40, 300], device=device)
    for scoring in "softmax", "sigmoid":
        assert pytk.route(x, weight, 5, scoring=scoring, logit_bias=bias)[0].tolist() == [[4, 1, 3, 0, 2]]


def test_no_tokens_and_leading_dimensions(device):
    x, weight = inputs(6, 16, device)
    assert [t.shape for t in pytk.route(x[:0], weight, 3)] == [(0, 3)] * 2
    for own, flat in zip(pytk.route(x.view(2, 3, -1), weight, 3), pytk.route(x, weight, 3), strict=True):
        assert torch.equal(own, flat.view(2, 3, 3))


@pytest.mark.parametrize("options", [{"normalize": False}, DEEPSEEK], ids=["softmax", "deepseek"])
def test_gradients_reach_x_and_the_weight(options, device):
    given = [t.requires_grad_() for t in inputs(7, 64, device)]
    exact, upstream = [t.detach().double().requires_grad_() for t in given], torch.randn(7, 4, device=device)
    ids, weights = pytk.route(*given, 4, **options)
    assert torch.equal(weights, pytk.route(*(t.detach() for t in given), 4, **options)[1])
    logits = exact[0] @ exact[1].T
    scores = (logits.sigmoid() if "groups" in options else logits.softmax(1)).gather(1, ids.long())
    wanted = 2.5 * scores / scores.sum(1, keepdim=True) if "groups" in options else scores
    torch.testing.assert_close(
        torch.autograd.grad(weights, given, upstream),
        [gradient.bfloat16() for gradient in torch.autograd.grad(wanted, exact, upstream.double())],
    )


def test_explain_names_both_launches():
    explained = pytk.explain(pytk.route, *inputs(16, 256, "meta", 7168), 8, **DEEPSEEK)
    assert explained.launches == (explained.kernel, "choose_top_k") and explained.workspace == 16 * 256 * 4


@pytest.mark.parametrize(
    ("options", "kind", "message"),
    [
        ({"top_k": 17}, ValueError, "top_k must be from 1 to 16"),
        ({"top_k": 2.0}, TypeError, "top_k must be an int"),
        ({"scoring": "tanh"}, ValueError, "scoring must be one of"),
        ({"groups": 4}, TypeError, "give both"),
        ({"groups": 3, "top_groups": 1}, ValueError, "groups must divide the 16 experts"),
        ({"groups": 4, "top_groups": 5}, ValueError, "top_groups must be from 1 to 4"),
        ({"groups": 8, "top_groups": 1, "top_k": 3}, ValueError, "experts in the top groups"),
        ({"choice_bias": torch.zeros(15)}, ValueError, r"choice_bias must have shape \[16\]"),
        ({"scale": 1e300}, ValueError, "outside float32's range"),
        ({"weight": torch.zeros(256, 16)}, ValueError, r"weight \[E, H\]"),
    ],
)
def test_a_bad_argument_is_named(options, kind, message):
    x, weight = inputs(3, 16, "cpu")
    with pytest.raises(kind, match=message):
        pytk.route(**{"x": x, "weight": weight, "top_k": 2} | options)
