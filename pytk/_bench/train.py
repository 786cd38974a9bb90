"""Forward and backward passes in FP8, and the weight gradient alone."""

import copy
import importlib
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch.nn import functional

import pytk
from pytk._bench import peers
from pytk._bench.contest import OURS, Contest, Shape, relative_error
from pytk._bench.dense import E4M3, Entrant, called, dense_contest
from pytk._bench.grouped import uneven_sizes
from pytk._ops.gemm import run_call
from pytk._ops.plain import GROUP, spread

# Each e4m3 operand leaves 2.7% and an e5m2 one twice that, and an MLP's gradients pass through several.
_ALLOWED_ERRORS = {"tensor": 0.13, "row": 0.09, "block": 0.09}


def _drawn(*shape: int) -> torch.Tensor:
    return torch.randn(shape, device="cuda", dtype=torch.bfloat16)


def _step(
    forward: Callable[..., torch.Tensor],
    x: torch.Tensor,
    weights: Sequence[torch.Tensor],
    gradient: torch.Tensor,
) -> tuple[torch.Tensor, ...]:
    return torch.autograd.grad(forward(x), [x, *weights], gradient)


def _largest_error(results: Sequence[torch.Tensor], exact: Sequence[torch.Tensor]) -> float:
    return max(relative_error(*pair) for pair in zip(results, exact, strict=True))


class _Mlp(torch.nn.Module):
    def __init__(self, hidden: int, inner: int) -> None:
        super().__init__()
        layer = partial(torch.nn.Linear, bias=False, device="cuda", dtype=torch.bfloat16)
        self.gate, self.up, self.down = layer(hidden, inner), layer(hidden, inner), layer(inner, hidden)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.down(functional.silu(self.gate(x)) * self.up(x))


def mlp(shape: Shape, recipe: str, compiled: bool) -> Contest:
    """The peer is bf16, except for compiled tensor scales, where it is torchao's recipe of that kind."""
    tokens, hidden, inner = shape
    plain, x, gradient = _Mlp(hidden, inner), _drawn(tokens, hidden).requires_grad_(), _drawn(tokens, hidden)
    models: dict[str, Any] = {OURS: pytk.train.convert(copy.deepcopy(plain), recipe), "bf16": plain}
    if compiled and recipe == "tensor" and peers.torchao():
        float8 = importlib.import_module("torchao.float8")
        config = float8.Float8LinearConfig.from_recipe_name("tensorwise")
        models["torchao tensorwise"] = float8.convert_to_float8_training(copy.deepcopy(plain), config=config)
    wide = copy.deepcopy(plain).double()
    exact = _step(wide, x.detach().double().requires_grad_(), list(wide.parameters()), gradient.double())
    torch.compiler.reset()
    prepare: Any = partial(torch.compile, fullgraph=True, dynamic=False) if compiled else lambda model: model
    return Contest(
        contestants={
            name: [partial(_step, prepare(model), x, list(model.parameters()), gradient)]
            for name, model in models.items()
        },
        error=partial(_largest_error, exact=exact),
        allowed_error=_ALLOWED_ERRORS[recipe],
        flops=18 * tokens * hidden * inner,
        input_bytes=x.nbytes,
    )


def grouped_layer(shape: Shape, recipe: str) -> Contest:
    count, mean, n, k = shape
    # torch's weight gradient needs groups that start on multiples of 16 bytes.
    sizes = [size // 8 * 8 for size in uneven_sizes(count, mean)]
    offsets = torch.tensor(sizes, device="cuda").cumsum(0).int()
    x, w = _drawn(sum(sizes), k).requires_grad_(), _drawn(count, n, k).requires_grad_()
    gradient = _drawn(sum(sizes), n)
    groups = list(zip(gradient.double().split(sizes), x.detach().split(sizes), w.detach(), strict=True))
    of_x = torch.cat([rows @ matrix.double() for rows, _, matrix in groups])
    of_w = torch.stack([rows.T @ inputs.double() for rows, inputs, _ in groups])
    forwards = {
        OURS: lambda x: pytk.train.grouped_linear(x, w, offsets, recipe),
        "_grouped_mm": lambda x: torch._grouped_mm(x, w.mT, offsets),
    }
    return Contest(
        contestants={name: [partial(_step, forward, x, [w], gradient)] for name, forward in forwards.items()},
        error=partial(_largest_error, exact=(of_x, of_w)),
        allowed_error=_ALLOWED_ERRORS[recipe],
        flops=6 * len(x) * n * k,
        input_bytes=x.nbytes + w.nbytes,
    )


def weight_gradient(shape: Shape) -> Contest:
    """Group scales on both operands. It adds to an fp32 gradient, which is all that DeepGEMM's can do."""
    m, n, k = shape
    x_scale, w_scale = ((torch.rand(k // GROUP, rows, device="cuda") + 0.5).T for rows in (m, n))

    def ours(x: torch.Tensor, w: torch.Tensor, out: torch.Tensor) -> torch.Tensor:
        return run_call(
            {"x": x, "w": w, "x_scale": x_scale, "w_scale": w_scale, "out": out, "accumulate": True}
        )

    def deep_gemm(x: torch.Tensor, w: torch.Tensor, out: torch.Tensor, dims: str) -> torch.Tensor:
        operands = (x, x_scale), (w, w_scale)
        peers.deep_gemm().fp8_gemm_nt(*operands, out, out, recipe=(1, 1, GROUP), compiled_dims=dims)
        return out

    contestants: dict[str, Entrant] = {OURS: called(ours)}
    if peers.deep_gemm():
        contestants |= {f"DeepGEMM {dims}": called(partial(deep_gemm, dims=dims)) for dims in ("mn", "nk")}
    scales = spread(x_scale, m, k), spread(w_scale, n, k)
    return dense_contest(shape, (E4M3, torch.float32), contestants, *scales, len(contestants) == 1)
