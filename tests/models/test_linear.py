import copy
import io

import numpy as np
import oracle
import pytest
import safetensors.torch
import torch
import torch.distributed.checkpoint as dcp
from inputs import ROOT, bits
from layer_oracle import ALL_SCHEMES, SCHEMES, assert_output, stored_weight
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save

import pytk

every_scheme = pytest.mark.parametrize("scheme", ALL_SCHEMES)


def made(scheme, device, k=272, n=136, dtype=torch.bfloat16, bias=True):
    """A layer, and the weight that it should hold. Rows differ in size, so a wrong scale shows."""
    linear = torch.nn.Linear(k, n, bias, dtype=dtype)
    linear.weight.data *= 2.0 ** torch.randint(-2, 3, (n, 1))
    return pytk.nn.Linear.from_linear(linear.to(device), scheme), stored_weight(linear.weight, scheme)


def assert_same_bits(first, second):
    first, second = first.state_dict(), second.state_dict()
    assert list(first) == list(second)
    for name in set(first) - {"bias"}:
        assert first[name].dtype == second[name].dtype
        assert torch.equal(bits(first[name].reshape(-1)), bits(second[name].reshape(-1))), name


@every_scheme
@pytest.mark.parametrize(("k", "n"), [(272, 136), (1, 1), (75, 300), (256, 2), (4096, 32), (640, 2100)])
def test_values(scheme, k, n, device):
    for dtype, leading in (torch.bfloat16, (2, 9)), (torch.float16, ()), (torch.float32, (130,)):
        layer, weight = made(scheme, device, k, n, dtype, bias=dtype != torch.float16)
        np.testing.assert_allclose(oracle.values(layer.dequantized_weight()), weight, rtol=2e-7)
        x = torch.randn(*leading, 2 * k, dtype=dtype).to(device)[..., ::2]
        with torch.no_grad():
            assert_output(layer(x), x, weight, layer.bias, scheme)
            assert layer(x.new_empty(3, 0, k)).shape == (3, 0, n)


@every_scheme
def test_it_survives_copies_moves_and_casts(scheme, device, tmp_path):
    layer, weight = made(scheme, "cpu")
    changed = copy.deepcopy(layer).to(device).half().double().type(torch.float32).to("cpu", torch.float16)
    assert changed.bias.dtype == torch.float16
    assert_same_bits(layer, changed)

    saved = io.BytesIO()
    torch.save(layer, saved)
    assert_same_bits(layer, torch.load(io.BytesIO(saved.getvalue()), weights_only=False))

    safetensors.torch.save_model(torch.nn.Sequential(layer.to(device)), tmp_path / "model.safetensors")
    for place, assign in (device, False), ("meta", True), ("meta", False):
        fresh = torch.nn.Sequential(
            pytk.nn.Linear(272, 136, device=place, dtype=torch.bfloat16, scheme=scheme)
        )
        fresh = fresh if assign else fresh.to_empty(device=device)
        fresh.load_state_dict(
            safetensors.torch.load_file(tmp_path / "model.safetensors", device), assign=assign
        )
        x = torch.randn(5, 272, device=device).bfloat16()
        assert_output(fresh(x), x, weight, layer.bias, scheme)


@pytest.mark.parametrize("scheme", SCHEMES)
@pytest.mark.parametrize("version", [1, 2])
def test_a_stored_state_dict_still_loads(scheme, version, device):
    stored = safetensors.torch.load_file(ROOT / f"tests/stored/linear_v{version}.safetensors")
    layer = pytk.nn.Linear(144, 20, device=device, scheme=scheme)
    layer.load_state_dict(
        {name.split(".")[1]: t for name, t in stored.items() if name.startswith(f"{scheme}.")}
    )
    x = torch.randn(3, 144, device=device)
    assert_output(layer(x), x, stored_weight(stored["weight"], scheme), stored["bias"], scheme)


def test_a_distributed_checkpoint_of_version_1_loads_once_converted(tmp_path):
    stored = safetensors.torch.load_file(ROOT / "tests/stored/linear_v1.safetensors")
    state = {key.removeprefix("fp8."): t for key, t in stored.items() if key.startswith("fp8.")}
    state = {key: t for key, t in state.items() if key in ("format", "weight", "weight_scale", "bias")}
    dcp.save(state, checkpoint_id=tmp_path / "folder")
    dcp_to_torch_save(tmp_path / "folder", tmp_path / "state.pt")
    layer = pytk.nn.Linear(*state["weight"].shape[::-1], bias="bias" in state)
    layer.load_state_dict(torch.load(tmp_path / "state.pt"))
    assert torch.equal(layer.weight.float(), state["weight"].float() * state["weight_scale"])


@every_scheme
def test_a_float_layers_state_is_quantised_as_it_loads(scheme):
    linear, layer = torch.nn.Linear(48, 20), pytk.nn.Linear(48, 20, scheme=scheme)
    layer.load_state_dict(linear.state_dict())
    assert_same_bits(layer, pytk.nn.Linear.from_linear(linear, scheme))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"format": torch.tensor([3, 0, 136, 272, 0])}, "version 3"),
        ({"format": torch.tensor([2, 0, 136, 272])}, "no header of version 2"),
        ({"format": torch.tensor([2, 99, 136, 272, 0])}, "a scheme that this pytk does not know"),
        (
            {"format": torch.tensor([1, 0, 136, 272]), "weight": torch.ones(136, 272)},
            "weight's dtype must be",
        ),
        ({"format": None}, "version none"),
        ({"format": torch.tensor([1, 2, 136, 272])}, r"saved as int8 \[136, 272\]; the layer is fp8"),
        ({"weight": torch.ones(136, 272, dtype=torch.int8)}, "weight's dtype must be torch.uint8"),
        ({"weight_scale": None}, "weight_scale must be a torch.Tensor"),
        ({"weight_scale": torch.ones(3)}, "weight_scale has shape"),
    ],
)
def test_a_wrong_state_dict_changes_nothing(changes, message):
    layer = made("fp8", "cpu")[0]
    before = copy.deepcopy(layer)
    state = {name: t for name, t in (made("fp8", "cpu")[0].state_dict() | changes).items() if t is not None}
    with pytest.raises(RuntimeError, match=message):
        layer.load_state_dict(state, strict=False)
    assert_same_bits(layer, before)


@every_scheme
@pytest.mark.parametrize("compiled", [False, True])
def test_gradients_and_autocast(scheme, compiled, device):
    torch.compiler.reset()
    layer, weight = made(scheme, device, dtype=torch.float32)
    backend = "inductor" if device == "cuda" else "aot_eager"
    run = torch.compile(layer, fullgraph=True, backend=backend) if compiled else layer
    for rows, casts in (3, False), (17, False), (40, True):
        x, gradient = torch.randn(2, rows, 272, device=device, requires_grad=True), torch.randn(2, rows, 136)
        with torch.autocast(device, torch.bfloat16, enabled=casts):
            out = run(x)
            with torch.no_grad():
                assert torch.equal(run(x), out)
        assert_output(out, x.bfloat16() if casts else x, weight, layer.bias, scheme)
        of_x, of_bias = torch.autograd.grad(out, (x, layer.bias), gradient.to(out))
        tolerance = 0.05 if casts else 1e-4
        np.testing.assert_allclose(oracle.values(of_x), oracle.values(gradient) @ weight, atol=tolerance)
        np.testing.assert_allclose(
            oracle.values(of_bias), oracle.values(gradient).sum((0, 1)), atol=2 * tolerance
        )


@every_scheme
def test_its_output_can_be_changed_in_place(scheme):
    layer, x = made(scheme, "cpu")[0], torch.randn(2, 3, 272, requires_grad=True)
    layer(x).relu_().sum().backward()
    assert bool(x.grad.any())


@pytest.mark.gpu
@every_scheme
def test_a_graph_follows_its_input(scheme):
    (layer, weight), x = made(scheme, "cuda"), torch.zeros(16, 272, device="cuda").bfloat16()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph), torch.inference_mode():
        out = layer(x)
    x.normal_()
    graph.replay()
    assert_output(out, x, weight, layer.bias, scheme)


def test_misuse_is_named():
    layer = made("fp8", "cpu")[0]
    for x, error, message in [
        (torch.ones(3, 271), ValueError, r"input must be \[..., 272\]"),
        (torch.ones(3, 272).double(), TypeError, "input's dtype"),
        (torch.ones(3, 272, device="meta"), ValueError, "input is on meta"),
    ]:
        with pytest.raises(error, match=message):
            layer(x)
    schemes = "fp8, fp8-block, int8, nvfp4, int4, mxfp4, int4-fp8, mxfp4-fp8"
    with pytest.raises(ValueError, match=f"scheme must be one of {schemes}; got 'fp4'"):
        pytk.nn.Linear(16, 16, scheme="fp4")
