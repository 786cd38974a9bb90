"""Every GEMM that has a layer's steps in its epilogue, and the layers' one call into the binding."""

import sys

import pytest
import torch
from every_kernel import FUSED_CALLS
from inputs import Guarded, bits
from layer_oracle import ALL_SCHEMES
from random_layer_calls import assert_quantized, assert_rounded, finished

import pytk

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("fused", FUSED_CALLS, ids=str)
def test_every_fused_epilogue(fused):
    x, w, bias, options = fused.arguments("cuda")
    assert pytk.explain(pytk.linear, x, w, bias, **options).kernel.endswith(fused.kind)
    # The oracle takes the rows at both edges, and enough between them to meet every place in a tile.
    rows = sorted({*range(0, len(x), 13), *range(len(x))[-9:]})
    granularity, residual = options.get("out_granularity"), options.get("residual")
    if granularity:
        exact, bound = finished(x[rows], w, bias, options["activation"])
        data, scale = pytk.linear(x, w, bias, **options)
        return assert_quantized((bits(data)[rows].view(data.dtype), scale[rows]), granularity, exact, bound)
    others = ["geglu", "swiglu_clamped"] if residual is None else [None, "relu", "relu2", "gelu_tanh", "silu"]
    for activation in options["activation"], *others:
        guarded = Guarded(len(x), len(w) // (1 + (residual is None)), device="cuda", dtype=x.dtype)
        pytk.linear(x, w, bias, out=guarded.out, **options | {"activation": activation})
        added = None if residual is None else residual[rows]
        assert_rounded(guarded.out[rows], *finished(x[rows], w, bias, activation, added))
        guarded.assert_untouched_outside()
    if residual is not None:
        pytk.linear(x, w, bias, activation=activation, residual=residual, out=residual)
        assert torch.equal(residual, guarded.out)


@pytest.mark.parametrize("scheme", ALL_SCHEMES)
def test_a_warm_call_enters_the_binding_once(scheme):
    def drawn(*shape):
        return torch.randn(shape, device="cuda", dtype=torch.bfloat16)

    x, ids, weights = drawn(2, 3, 256), torch.randint(4, (2, 3, 2), device="cuda"), drawn(2, 3, 2)
    layer = pytk.nn.Linear(256, 512, device="cuda", dtype=torch.bfloat16, scheme=scheme).requires_grad_(False)
    gate_up, down = (pytk.quantize_weight(drawn(4, n, 256), scheme) for n in (512, 256))
    for call in (
        lambda: layer(x),
        lambda: pytk.linear(x, layer.weight, layer.bias, activation="swiglu", residual=x),
        lambda: pytk.moe(x, gate_up, down, ids, weights),
    ):
        call()
        called = []
        sys.setprofile(
            lambda _, event, function, called=called: event == "c_call" and called.append(function)
        )
        try:
            call()
        finally:
            sys.setprofile(None)
        assert sum(getattr(function, "__module__", None) == "pytk._C" for function in called) == 1
