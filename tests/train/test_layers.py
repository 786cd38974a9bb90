"""pytk.train.Linear and grouped_linear against the oracle."""

import copy

import oracle
import pytest
import torch
import train_oracle
from torch.utils.checkpoint import checkpoint
from train_oracle import assert_product, every_recipe, layer_of, uneven

import pytk


def offsets_of(ends, device):
    return torch.tensor(ends, dtype=torch.int32, device=device)


def all_three(out, x, w, gradient):
    return [out, *torch.autograd.grad(out, [x, w], gradient)]


@every_recipe
@pytest.mark.parametrize(
    ("tokens", "n", "k"),
    [(1, 16, 16), (17, 16, 16), (300, 264, 392), (131, 2, 201), (257, 1, 1), (0, 8, 8), (5, 0, 8), (5, 8, 0)],
)
def test_any_number_of_tokens_and_any_size(recipe, tokens, n, k, device):
    x, w, gradient = (uneven(*shape, device=device) for shape in ((tokens, k), (n, k), (tokens, n)))
    layer = layer_of(w, recipe, bias := torch.randn(n).to(w))
    (out := layer(x.requires_grad_())).backward(gradient)
    expected = train_oracle.linear(x, w, gradient, recipe)
    assert_product(out, expected[0], oracle.values(bias))
    assert_product(x.grad, expected[1])
    assert_product(layer.weight.grad, expected[2])
    torch.testing.assert_close(layer.bias.grad, gradient.double().sum(0).to(w))
    unrounded = gradient.double().T @ x.double()
    assert (layer.weight.grad - unrounded).norm() <= 0.08 * unrounded.norm() or n * k == 1


@every_recipe
def test_rows_of_zeros_leave_everything_finite(recipe, device):
    layer, x, gradient = layer_of(uneven(16, 16, device=device), recipe), *uneven(2, 130, 16, device=device)
    x[3], x[:, 5], x[128:], gradient[4], gradient[:, 6] = 0, 0, 0, 0, 0
    out, of_x, of_w = all_three(layer(x := x.clone().requires_grad_()), x, layer.weight, gradient)
    assert all(t.isfinite().all() and t.any() for t in (out, of_x, of_w))
    assert not (out[3].any() or of_x[4].any() or of_w[6].any() or of_w[:, 5].any())


@every_recipe
def test_an_overflow_reaches_the_gradients_for_a_scaler_to_see(recipe, device):
    layer, x, gradient = layer_of(uneven(16, 16, device=device), recipe), *uneven(2, 9, 16, device=device)
    gradient[2, 3] = torch.inf
    _, of_x, of_w = all_three(layer(x := x.clone().requires_grad_()), x, layer.weight, gradient)
    assert of_x[2].isnan().all() and of_w[3].isnan().all()


@every_recipe
@pytest.mark.parametrize(
    ("rows", "ends"),
    [(5, [3, 3, 5]), (900, [130, 130, 700]), (40, [-4, 30, 10, 99]), (9, [9]), (0, [0, 0]), (4, [])],
)
def test_groups(recipe, rows, ends, device):
    x, w, gradient = (
        uneven(*shape, device=device) for shape in ((rows, 136), (len(ends), 24, 136), (rows, 24))
    )
    x[max(ends, default=0) :], gradient[max(ends, default=0) :] = torch.nan, torch.nan
    # The allocator hands this memory out again.
    freed = [torch.full((2**power,), torch.nan, device=device) for power in range(4, 19) for _ in range(4)]
    del freed
    out = pytk.train.grouped_linear(x.requires_grad_(), w.requires_grad_(), offsets_of(ends, device), recipe)
    expected = train_oracle.grouped_linear(x, w, gradient, ends, recipe)
    for got, product in zip(all_three(out, x, w, gradient), expected, strict=True):
        assert_product(got, product)


@every_recipe
def test_only_the_gradients_that_are_needed(recipe, device):
    layer, x = layer_of(uneven(24, 40, device=device), recipe), uneven(2, 3, 40, device=device)
    both = torch.autograd.grad(layer(x.requires_grad_()).sum(), [x, layer.weight])
    assert torch.equal(torch.autograd.grad(layer(x.detach()).sum(), layer.weight)[0], both[1])
    assert torch.equal(torch.autograd.grad(layer.requires_grad_(False)(x).sum(), x)[0], both[0])
    with torch.inference_mode():
        assert layer(x[0, 0]).shape == (24,)


@every_recipe
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_autocast_keeps_fp32_weights_and_gradients(recipe, dtype, device):
    layer = layer_of(w := uneven(24, 40, device=device, dtype=torch.float32), recipe)
    x, gradient = (
        uneven(33, 40, device=device, dtype=torch.float32),
        uneven(33, 24, device=device, dtype=dtype),
    )
    with torch.autocast(device, dtype):
        out = layer(x.requires_grad_())
    got = all_three(out, x, layer.weight, gradient)
    assert [t.dtype for t in got] == [dtype, torch.float32, torch.float32]
    got[1] = got[1].to(dtype)
    for own, product in zip(got, train_oracle.linear(x.to(dtype), w, gradient, recipe), strict=True):
        assert_product(own, product)


def saved_bytes(run):
    storages = {}

    def pack(tensor):
        storages[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor):
        out = run()
    assert out.requires_grad
    return sum(storages.values())


@every_recipe
@pytest.mark.parametrize("tokens", [1, 100, 2000])
def test_no_more_is_saved_than_in_bf16(recipe, tokens, device):
    plain = torch.nn.ModuleList(torch.nn.Linear(128, 128, dtype=torch.bfloat16) for _ in range(4)).to(device)
    ours, x = (
        pytk.train.convert(copy.deepcopy(plain), recipe),
        uneven(tokens, 128, device=device).requires_grad_(),
    )

    def run(layers):
        return layers[3](sum(layer(x) for layer in layers[:3]).relu())

    assert saved_bytes(lambda: run(ours)) <= saved_bytes(lambda: run(plain))
    w, offsets = uneven(3, 8, 128, device=device).requires_grad_(), offsets_of([0, 1, tokens], device)
    in_bf16 = x.nbytes + w.nbytes + offsets.nbytes
    saved = saved_bytes(lambda: pytk.train.grouped_linear(x, w, offsets, recipe))
    assert saved <= in_bf16 and (saved < in_bf16) == (tokens == 2000)


@every_recipe
@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_changes_no_bit(recipe, reentrant, device):
    layer, x = layer_of(uneven(24, 40, device=device), recipe), uneven(33, 40, device=device).requires_grad_()
    expected = torch.autograd.grad(layer(x).square().sum(), [x, layer.weight])
    checkpoint(lambda x: layer(x).square(), x, use_reentrant=reentrant).sum().backward()
    assert torch.equal(x.grad, expected[0]) and torch.equal(layer.weight.grad, expected[1])


@every_recipe
def test_compiled_for_any_number_of_tokens(recipe, device):
    layer = layer_of(uneven(136, 40, device=device), recipe, torch.randn(136, device=device))
    w = uneven(2, 24, 136, device=device).requires_grad_()

    def run(x, offsets):
        return pytk.train.grouped_linear(layer(x), w, offsets, recipe)

    torch.compiler.reset()
    backend = "inductor" if device == "cuda" else "aot_eager"
    compiled = torch.compile(run, fullgraph=True, dynamic=True, backend=backend)
    for tokens in 700, 1100, 7:
        x, offsets = uneven(tokens, 40, device=device).requires_grad_(), offsets_of([3, tokens - 1], device)
        results = [
            [out := call(x, offsets), *torch.autograd.grad(out, [x, layer.weight, w], out.detach())]
            for call in (compiled, run)
        ]
        assert all(torch.equal(*pair) for pair in zip(*results, strict=True))


@pytest.mark.gpu
@every_recipe
def test_a_captured_step_follows_new_offsets(recipe):
    x, w = (uneven(*shape, device="cuda").requires_grad_() for shape in ((700, 136), (3, 24, 136)))
    offsets, gradient = offsets_of([1, 2, 3], "cuda"), uneven(700, 24, device="cuda")
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        results = all_three(pytk.train.grouped_linear(x, w, offsets, recipe), x, w, gradient)
    for ends in [300, 300, 690], [129, 500, 700]:
        offsets.copy_(offsets_of(ends, "cuda"))
        graph.replay()
        for got, product in zip(
            results, train_oracle.grouped_linear(x, w, gradient, ends, recipe), strict=True
        ):
            assert_product(got, product)


def test_a_second_derivative_is_refused(device):
    layer, x = layer_of(uneven(8, 8, device=device), "row"), uneven(3, 8, device=device).requires_grad_()
    (of_x,) = torch.autograd.grad(layer(x).square().sum(), x, create_graph=True)
    with pytest.raises(RuntimeError, match="differentiate twice"):
        of_x.sum().backward()


def test_misuse_is_named(device):
    x, w, offsets = uneven(5, 8, device=device), uneven(2, 4, 8, device=device), offsets_of([2, 5], device)
    for message, changes in {
        "recipe must be one of tensor, row, block; got 'rowwise'": {"recipe": "rowwise"},
        r"x must be \[rows, 8\]": {"x": x[None]},
        r"w must be \[G, N, K\]": {"w": w[0]},
        "x's dtype must be": {"x": x.double()},
        "w is on meta": {"w": w.to("meta")},
        "w is quantised": {"w": pytk.quantize_weight(w, "fp8")},
        "offsets's dtype must be torch.int32": {"offsets": offsets.long()},
        "offsets must be a torch.Tensor": {"offsets": None},
        r"offsets must have shape \[2\]": {"offsets": offsets[:1]},
    }.items():
        with pytest.raises((TypeError, ValueError), match=message):
            pytk.train.grouped_linear(**{"x": x, "w": w, "offsets": offsets} | changes)
    with pytest.raises(ValueError, match=r"the input must be \[..., 8\]"):
        layer_of(w[0], "row")(x.T)
    with pytest.raises(ValueError, match="recipe must be"):
        pytk.train.Linear(2, 2, recipe="fp8")
