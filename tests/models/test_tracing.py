"""Quantised models under torch.compile and torch.export."""

import io

import pytest
import torch
from layer_oracle import ALL_SCHEMES
from tiny_models import TOKENS, error, gpt2, llama, logits, quantized

every_scheme = pytest.mark.parametrize("scheme", ALL_SCHEMES)


class Owner(torch.nn.Module):
    """It calls one layer, and reads the other's weight as Mamba does."""

    def __init__(self):
        super().__init__()
        self.called, self.read = torch.nn.Linear(144, 48), torch.nn.Linear(48, 20)

    def forward(self, x):
        return self.called(x).to(self.read.weight.dtype) @ self.read.weight[2:].T


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()


@every_scheme
def test_compiled_code_follows_new_weights_and_passes_gradients(scheme, device):
    model, x = quantized(Owner().to(device), scheme), torch.randn(5, 144, device=device, requires_grad=True)
    compiled = torch.compile(model, fullgraph=True, backend="inductor" if device == "cuda" else "aot_eager")
    for _ in range(2):
        got, expected = ((out := run(x), *torch.autograd.grad(out.sum(), x)) for run in (compiled, model))
        torch.testing.assert_close(got, expected)
        model.load_state_dict(Owner().state_dict(), assign=device == "cpu")
    assert model.half().called.weight.dtype == torch.float16


@every_scheme
@pytest.mark.parametrize("strict", [False, True])
def test_an_exported_program_saves_and_loads(scheme, strict, device):
    model, x = quantized(Owner().to(device), scheme), torch.randn(5, 144, device=device)
    program = torch.export.export(
        model, (x,), dynamic_shapes=[{0: torch.export.Dim("rows", min=2)}], strict=strict
    )
    torch.export.save(program, saved := io.BytesIO())
    x = torch.randn(9, 144, device=device)
    for other in program, torch.export.load(io.BytesIO(saved.getvalue())), program.run_decompositions():
        torch.testing.assert_close(other.module()(x), model(x))


@pytest.mark.parametrize("scheme", ["fp8", "fp8-block", "int4-fp8"])
def test_a_small_layer_has_its_eager_bits_when_traced_or_recorded(scheme, device):
    """Its GEMM quantises x itself, so each route must hand the binding the floats."""
    model = quantized(torch.nn.Sequential(torch.nn.Linear(1024, 48, True, device, torch.bfloat16)), scheme)
    x = torch.randn(5, 1024).to(device, torch.bfloat16)
    program = torch.export.export(model, (x,), dynamic_shapes=[{0: torch.export.Dim("rows", min=2)}])
    assert "pytk.linear_steps" in str(program.graph)
    with torch.no_grad():
        expected = model(x)
    compiled = torch.compile(model, fullgraph=True, backend="aot_eager")
    assert all(torch.equal(run(x), expected) for run in (model, compiled, program.module()))
    x.requires_grad_()
    assert torch.equal(*(torch.autograd.grad(run(x).sum(), x)[0] for run in (model, compiled)))


@pytest.mark.parametrize(("make", "scheme"), [(llama, "fp8-block"), (gpt2, "nvfp4")])
def test_whole_models(make, scheme, device):
    model, tokens = quantized(make(device), scheme), TOKENS.to(device)
    expected = logits(model)
    with torch.no_grad():
        program = torch.export.export(model, (tokens,), {"use_cache": False})
        for run in program.module(), torch.compile(model, fullgraph=True, backend="aot_eager"):
            assert error(run(tokens, use_cache=False).logits.float().cpu(), expected) < 1e-2


@pytest.mark.gpu
@every_scheme
def test_compiled_graphs_read_the_weights_where_they_are(scheme):
    """If inductor took them for inputs, it would copy every weight before each replay."""
    model = quantized(torch.nn.Sequential(torch.nn.Linear(1024, 4096, False, "cuda", torch.bfloat16)), scheme)
    compiled, x = (
        torch.compile(model, mode="reduce-overhead", fullgraph=True),
        torch.randn(4, 1024).cuda().bfloat16(),
    )
    before = torch.cuda.memory_allocated()
    with torch.no_grad():
        for _ in range(4):
            model[0].weight.normal_()
            assert torch.equal(compiled(x), model(x))
    assert torch.cuda.memory_allocated() - before < model[0].weight.nbytes / 2
