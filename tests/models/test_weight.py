"""pytk.QuantizedTensor, by itself and as a layer's weight."""

import copy
import io
import pickle
import random

import numpy as np
import nvfp4_oracle
import oracle
import pytest
import safetensors.torch
import torch
from inputs import E4M3, ROOT
from layer_oracle import ALL_SCHEMES, SCHEMES, assert_output, stored_weight
from tiny_models import assert_same_weight, quantized
from torch.nn import functional
from torch.nn.utils import parametrize, prune

import pytk

every_scheme = pytest.mark.parametrize("scheme", ALL_SCHEMES)
N, K = 200, 272


def drawn(*shape, device="cpu", dtype=torch.float32):
    """Rows differ in size, so a wrong scale shows."""
    return (torch.randn(shape) * 2.0 ** torch.randint(-2, 3, (*shape[:-1], 1))).to(device, dtype)


def named_layer(scheme, device, dtype=torch.float32):
    model = torch.nn.ModuleDict({"proj": torch.nn.Linear(K, N, device=device, dtype=dtype)})
    return quantized(model, scheme)["proj"]


def assert_holds(weight, values, scheme):
    np.testing.assert_allclose(
        oracle.values(weight.dequantize(torch.float32)), stored_weight(values, scheme), rtol=2e-7
    )


@every_scheme
@pytest.mark.parametrize("shape", [(N, K), (5, 75), (3, 130, 144), (2, 2, 256), (0, 32)])
def test_values_and_parts(scheme, shape, device):
    source = drawn(*shape, device=device, dtype=torch.bfloat16)
    weight = pytk.quantize_weight(source, scheme)
    assert (weight.scheme, weight.shape, weight.dtype, weight.device) == (
        scheme,
        shape,
        source.dtype,
        source.device,
    )
    assert type(weight.dequantize()) is torch.Tensor and weight.dequantize().dtype == torch.bfloat16
    for matrix, values in zip(
        *(t.reshape(-1, *shape[-2:]) if t.numel() else [] for t in (weight, source)), strict=True
    ):
        assert_holds(matrix, values, scheme)
    again = pytk.QuantizedTensor.from_parts(**weight.parts())
    assert_same_weight(again, weight)
    assert torch.equal(again, weight)


def test_the_plain_layouts(device):
    operand = nvfp4_oracle.Operand.random(N, K, device=device)
    weight = pytk.QuantizedTensor.from_parts("nvfp4", operand.codes, operand.scale, global_scale=0.25)
    np.testing.assert_array_equal(oracle.values(weight.float()), oracle.values(operand.values()) / 4)
    assert torch.equal(weight.parts()["data"], operand.codes.view(torch.uint8))
    data = torch.randn(N, K, device=device).to(E4M3)
    for scheme, shape in ("fp8", ()), ("fp8", (N,)), ("fp8", (N, 1)), ("fp8-block", (2, 3)):
        scale = torch.rand(shape, device=device).bfloat16()
        weight = pytk.QuantizedTensor.from_parts(scheme, data, scale, dtype=torch.float32)
        full = oracle.full_scale(scale.reshape(-1, 1) if scheme == "fp8" else scale, data)
        np.testing.assert_array_equal(oracle.values(weight), oracle.values(data) * full)


def test_bad_arguments_are_named():
    data, scale, make = torch.ones(4, 32).to(E4M3), torch.ones(4, 1), pytk.QuantizedTensor.from_parts
    for message, call in {
        "scheme must be one of": lambda: make("fp4", data, scale),
        "data's dtype must be torch.int8": lambda: make("int8", data, scale),
        r"scale has shape \[3, 1\]": lambda: make("fp8", data, scale[:3]),
        "scale holds a NaN": lambda: make("fp8", data, scale * torch.nan),
        "zero_point must be None": lambda: make("fp8", data, scale, zero_point=scale),
        "global_scale must be None": lambda: make("fp8", data, scale, global_scale=2.0),
        "in_features is 31": lambda: make("fp8", data, scale, in_features=31),
        "group_size must be None or 16": lambda: pytk.quantize_weight(scale, "nvfp4", group_size=32),
        r"weight must be \[N, K\] or": lambda: pytk.quantize_weight(scale[0], "fp8"),
        "weight holds a NaN": lambda: pytk.quantize_weight(scale / 0, "fp8"),
        "make a QuantizedTensor with": lambda: pytk.QuantizedTensor(scale),
    }.items():
        with pytest.raises((TypeError, ValueError), match=message):
            call()


READS = [
    lambda w: w + 0,
    lambda w: w.T @ w,
    lambda w: w[150:170, 3::5].clone(),
    lambda w: w[-1] * 1,
    lambda w: w.flatten()[1000:40000].sum(),
    lambda w: w.reshape(K, N).contiguous() * 2,
    lambda w: torch.cat(w.chunk(3)[::-1]),
    lambda w: w[torch.tensor([3, 1], device=w.device)],
    lambda w: w.to(torch.float64),
    lambda w: w.half(),
    lambda w: w.norm(dim=1),
    lambda w: functional.linear(torch.ones_like(w), w),
    lambda w: torch.empty_like(w).copy_(w),
    lambda w: torch.tensor(w[:2].tolist()),
    lambda w: torch.from_numpy(w.cpu().numpy().copy()),
    lambda w: w.new_zeros(w.shape).add_(1e-9),
    lambda w: torch.nn.Linear(K, N).load_state_dict({"weight": w}, strict=False) and w.diagonal().cpu(),
]


@every_scheme
@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
def test_every_read_gives_the_values(scheme, mode, device):
    weight = named_layer(scheme, device).weight
    values = weight.dequantize()
    with mode():
        for read in READS:
            torch.testing.assert_close(read(weight) + 0, read(values), rtol=1e-6, atol=1e-6)


def by_state_dict(assign):
    return lambda layer, new: layer.load_state_dict({"weight": new}, strict=False, assign=assign)


def by_quantized_state(assign):
    def load(layer, new):
        other = pytk.nn.Linear(K, N, False, new.device, scheme=layer.scheme)
        other.weight.copy_(new)
        layer.load_state_dict(other.state_dict(), strict=False, assign=assign)

    return load


def by_accelerate(layer, new):
    from accelerate.utils import set_module_tensor_to_device

    set_module_tensor_to_device(layer, "weight", new.device, value=new)


WRITES = {
    "copy_": lambda layer, new: layer.weight.copy_(new),
    "data.copy_": lambda layer, new: layer.weight.data.copy_(new),
    "data =": lambda layer, new: setattr(layer.weight, "data", new),
    "a parameter": lambda layer, new: setattr(layer, "weight", torch.nn.Parameter(new)),
    "a tensor": lambda layer, new: setattr(layer, "weight", new),
    "a quantised tensor": lambda layer, new: setattr(
        layer, "weight", pytk.quantize_weight(new, layer.scheme)
    ),
    "register_parameter": lambda layer, new: layer.register_parameter("weight", torch.nn.Parameter(new)),
    "indexing": lambda layer, new: layer.weight.__setitem__(slice(None), new),
    "a transposed view": lambda layer, new: layer.weight.T.copy_(new.T),
    "arithmetic": lambda layer, new: layer.weight.zero_().add_(new),
    "out=": lambda layer, new: torch.mul(new, 1, out=layer.weight),
    "foreach": lambda layer, new: torch._foreach_copy_([layer.weight], [new]),
    "vector_to_parameters": lambda layer, new: torch.nn.utils.vector_to_parameters(
        new.flatten(), [layer.weight]
    ),
    "load_state_dict": by_state_dict(False),
    "load_state_dict, assign": by_state_dict(True),
    "a quantised state": by_quantized_state(False),
    "a quantised state, assign": by_quantized_state(True),
    "accelerate": by_accelerate,
}


def addresses(layer):
    return [tensor.data_ptr() for name, tensor in layer.state_dict().items() if name != "format"]


@every_scheme
@pytest.mark.parametrize("route", WRITES)
def test_new_values_are_quantised_at_the_old_addresses(scheme, route, device):
    layer, new, x = named_layer(scheme, device), drawn(N, K, device=device), torch.randn(5, K, device=device)
    kept, before = layer.state_dict(), addresses(layer)
    if device == "cuda":
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()), torch.no_grad():
            captured = layer(x)
    with torch.no_grad():
        WRITES[route](layer, new)
    assert isinstance(layer.weight, pytk.QuantizedTensor) and isinstance(layer.weight, torch.nn.Parameter)
    assert kept and addresses(layer) == before
    assert_output(layer(x), x, stored_weight(new, scheme), layer.bias, scheme)
    if device == "cuda":
        graph.replay()
        assert torch.equal(captured, layer(x))


@every_scheme
def test_a_replaced_weight_keeps_its_values_and_can_be_put_back(scheme, device):
    layer = named_layer(scheme, device)
    original = copy.deepcopy(layer.weight)
    for name in "weight", "data":
        owner = layer if name == "weight" else layer.weight
        saved = getattr(owner, name)
        setattr(owner, name, drawn(N, K, device=device))
        assert_same_weight(saved, original)
        setattr(owner, name, saved)
        assert_same_weight(layer.weight, original)


@pytest.mark.parametrize("seed", range(12))
def test_random_writes_through_random_views(seed, device):
    """Written rows are the oracle's rounding of the written values, and the other rows keep their bits."""
    rng = random.Random(seed)
    scheme, n, k = SCHEMES[seed % 4], rng.randint(1, 300), rng.randint(1, 300)
    weight = pytk.quantize_weight(drawn(n, k, device=device), scheme)
    values = weight.dequantize()
    first, turned = rng.randrange(n), rng.random() < 0.5
    index = slice(first, rng.randint(first + 1, n)), slice(rng.randrange(k), None, rng.randint(1, 3))
    expected = values.clone()
    for tensor in weight, expected:
        (tensor.T[index[::-1]] if turned else tensor[index]).mul_(0.5).add_(0.3)
    assert scheme == "nvfp4" or torch.equal(weight[: first // 128 * 128], values[: first // 128 * 128])
    step = {"int8": 1 / 127, "nvfp4": 1 / 2}.get(scheme, 1 / 7) * float(expected.abs().max())
    assert float((weight - expected).abs().max()) <= step
    weight[index] = 0
    assert not weight[index].any()


def test_writing_the_same_values_keeps_a_checkpoints_scales():
    weight = pytk.QuantizedTensor.from_parts("fp8", drawn(N, K).to(E4M3), 0.37)
    before = weight.clone()
    weight.copy_(weight.dequantize())
    weight.data = weight.data.to(torch.float32)
    weight[0] = 1
    assert torch.equal(weight[1:].float(), before[1:].float()) and bool((weight[0] == 1).all())


@every_scheme
def test_what_cannot_be_done_names_the_layer_and_changes_nothing(scheme, device):
    layer = named_layer(scheme, device)
    before, codes = layer.weight.clone(), torch.ones(N, K, device=device).to(E4M3)
    for message, call in {
        "holds a NaN": lambda: layer.weight.mul_(torch.nan),
        "codes without their scales": lambda: layer.weight.copy_(codes),
        "float8_e4m3fn codes": lambda: setattr(layer, "weight", codes),
        "parts": lambda: layer.weight.view(torch.uint8),
        "out-of-place": lambda: layer.weight.t_(),
        "dequantize": lambda: torch.from_dlpack(layer.weight),
    }.items():
        with pytest.raises(
            (TypeError, ValueError, RuntimeError, BufferError), match=rf"proj\.weight.*{message}"
        ):
            call()
    assert_same_weight(layer.weight, before)


@every_scheme
def test_its_codes_load_into_no_float_layer(scheme):
    with pytest.raises(RuntimeError, match="size mismatch for weight"):
        torch.nn.Linear(K, N).load_state_dict(named_layer(scheme, "cpu").state_dict(), strict=False)


@pytest.mark.parametrize(
    "ask",
    [
        lambda layer: layer.requires_grad_(),
        lambda layer: setattr(layer.weight, "requires_grad", True),
        lambda layer: setattr(layer, "weight", torch.nn.Parameter(layer.weight.dequantize())),
    ],
)
def test_a_weight_that_was_asked_to_train_says_that_it_cannot(ask, device):
    layer, x = named_layer("fp8", device), torch.randn(3, K, device=device)
    ask(layer)
    out = layer.bfloat16()(x)
    with pytest.raises(RuntimeError, match=r"proj\.weight requires a gradient.*adapter"):
        out.sum().backward()
    # Its owner may use it with no call of the layer.
    (x.bfloat16() @ layer.weight.T).sum().backward()
    with pytest.raises(RuntimeError, match=r"proj\.weight requires a gradient"):
        torch.optim.AdamW(layer.parameters()).step()


@every_scheme
def test_a_layer_moved_under_inference_mode_can_be_updated_and_trained_through(scheme, device):
    linear = torch.nn.Linear(K, N)
    with torch.inference_mode():
        layer = quantized(linear, scheme).to(device).half().float()
    new, x = drawn(N, K, device=device), torch.randn(3, K, device=device, requires_grad=True)
    layer.load_state_dict({"weight": new, "bias": torch.zeros(N)})
    layer(x).sum().backward()
    np.testing.assert_allclose(oracle.values(x.grad[0]), stored_weight(new, scheme).sum(0), atol=1e-3)


@every_scheme
def test_forward_dispatches_nothing_to_the_subclass(scheme, device, monkeypatch):
    layer, x = named_layer(scheme, device), torch.randn(3, K, device=device, requires_grad=True)
    monkeypatch.setattr(
        pytk.QuantizedTensor, "__torch_dispatch__", classmethod(lambda *_: pytest.fail("dispatched"))
    )
    layer(x).sum().backward()
    with torch.inference_mode():
        layer(x)
    with pytest.raises(pytest.fail.Exception):
        layer.weight + 1


@every_scheme
def test_floats_that_stand_in_for_the_weight(scheme):
    layer, new, x = named_layer(scheme, "cpu"), drawn(N, K), torch.randn(3, K)
    before = layer.weight.clone()
    assert_output(
        torch.func.functional_call(layer, {"weight": new}, x),
        x,
        stored_weight(new, scheme),
        layer.bias,
        scheme,
    )
    assert_same_weight(layer.weight, before)

    prune.l1_unstructured(layer, "weight", 0.5)
    pruned = stored_weight(layer.weight, scheme)
    assert_output(layer(x), x, pruned, layer.bias, scheme)
    prune.remove(layer, "weight")
    assert isinstance(layer.weight, pytk.QuantizedTensor) and float((layer.weight == 0).float().mean()) >= 0.5

    parametrize.register_parametrization(layer, "weight", torch.nn.ReLU())
    assert_output(layer(x), x, stored_weight(layer.weight, scheme), layer.bias, scheme)


@every_scheme
def test_copies_are_exact_and_separate(scheme, device):
    weight = named_layer(scheme, device).weight
    torch.save(weight, saved := io.BytesIO())
    loaded = torch.load(io.BytesIO(saved.getvalue()), weights_only=True)
    before = weight.dequantize()
    for other in (
        weight.clone(),
        copy.deepcopy(weight),
        pickle.loads(pickle.dumps(weight)),
        loaded,
        weight.to("cpu", copy=True),
    ):
        assert_same_weight(other, weight)
        other.zero_()
    assert torch.equal(weight, before)


@pytest.mark.parametrize("scheme", SCHEMES)
def test_stored_pickles_still_open(scheme, device):
    stored = safetensors.torch.load_file(ROOT / "tests/stored/linear_v1.safetensors")
    assert_holds(torch.load(ROOT / "tests/stored/weights_v1.pt", device)[scheme], stored["weight"], scheme)
    x = torch.randn(3, 144, device=device)
    for version in 1, 2:
        layer = torch.load(ROOT / f"tests/stored/model_v{version}.pt", device, weights_only=False)[scheme]
        assert layer.weight.scheme == scheme and [name for name, _ in layer.named_buffers()] == []
        assert_output(layer(x), x, stored_weight(stored["weight"], scheme), stored["bias"], scheme)


@pytest.mark.parametrize("scheme", ["fp8", "fp8-block", "int8"])
def test_a_gemm_takes_the_weight_beside_its_scale(scheme, device):
    layer = named_layer(scheme, device)
    codes, scale = layer.weight.parts()["data"], layer.weight_scale
    x, x_scale = pytk.quantize(torch.randn(32, K, device=device), codes.dtype, "row")
    expected = pytk.gemm(x, codes, x_scale=x_scale, w_scale=scale)

    def call(x):
        return pytk.gemm(x, layer.weight, x_scale=x_scale, w_scale=layer.weight_scale)

    assert torch.equal(call(x), expected)
    assert torch.equal(torch.compile(call, fullgraph=True, backend="aot_eager")(x), expected)
    assert torch.equal(pytk.dequantize(layer.weight, scale), layer.dequantized_weight())
    assert pytk.explain(pytk.gemm, x, layer.weight, w_scale=scale) == pytk.explain(
        pytk.gemm, x, codes, w_scale=scale
    )
    with pytest.raises(TypeError, match=r"w is a pytk\.QuantizedTensor, whose codes mean nothing"):
        pytk.gemm(x, layer.weight)
    if scheme == "int8":
        assert torch.equal(torch._int_mm(x, layer.weight.t()), pytk.gemm(x, codes))
        assert torch.equal(
            pytk.gemm(x, layer.weight[8:40], x_scale=x_scale, w_scale=scale[8:40]), expected[:, 8:40]
        )


def test_an_nvfp4_gemm_takes_the_weight_beside_its_scales(device):
    layer, x = named_layer("nvfp4", device), torch.randn(32, K, device=device).bfloat16()
    options = {"global_scale": layer.global_scale, "bias": layer.bias.detach()}
    packed = pytk.PackedNvfp4(
        {"header": torch.tensor([1, N, K]), "codes": layer.weight, "scales": layer.weight_scale}
    )
    assert torch.equal(pytk.nvfp4_gemm(x, packed, **options), layer(x))
    assert torch.equal(pytk.nvfp4_gemm(x, layer.weight, w_scale=layer.weight_scale, **options), layer(x))
