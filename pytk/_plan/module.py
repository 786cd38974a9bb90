"""A built plan: the checks of its calls, in its own terms."""

from numbers import Real
from typing import Any

import torch

from pytk._custom import dispatch
from pytk._jit.source import Source
from pytk._ops.call import Scale
from pytk._ops.checks import WIDE_TYPES, check_device, check_tensor
from pytk._ops.coded import as_codes
from pytk._plan.design import Design
from pytk._plan.run import Operands, run_plan


def _check_operand(name: str, tensor: Any, dtype: torch.dtype, a: torch.Tensor) -> None:
    check_tensor(name, tensor, (dtype,))
    check_device(name, tensor, "A", a)


def _factor(name: str, given: Any, a: torch.Tensor, forms: list[tuple[int, ...]]) -> Any:
    """A number, or a tensor of one element or of one of these shapes."""
    if isinstance(given, (int, float, Real, torch.SymInt, torch.SymFloat)) and not isinstance(given, bool):
        return float(given)
    if not isinstance(given, torch.Tensor):
        raise TypeError(f"{name} must be a number or a torch.Tensor; got {type(given).__name__}")
    check_tensor(name, given, WIDE_TYPES)
    check_device(name, given, "A", a)
    if given.numel() != 1 and not any(given.shape == form for form in forms):
        allowed = "".join([f" or shape {list(form)}" for form in forms])
        raise ValueError(f"{name} must have one element{allowed}; got shape {list(given.shape)}")
    return given


def _product_shape(a: torch.Tensor, b: torch.Tensor) -> tuple[int, ...]:
    if a.dim() < 2 or b.dim() < 2 or a.shape[-1] != b.shape[-2]:
        raise ValueError(f"A must be [..., M, K] and B [..., K, N]; got {list(a.shape)} and {list(b.shape)}")
    batches = [t.shape[:-2] for t in (a, b) if t.shape[:-2].numel() != 1]
    if len(batches) == 2 and batches[0] != batches[1]:
        raise ValueError(
            f"A and B must have the same batch, or one none; got {list(a.shape)} and {list(b.shape)}"
        )
    leading = batches[0] if batches else (a if a.dim() > b.dim() else b).shape[:-2]
    return (*leading, a.shape[-2], b.shape[-1])


class GemmModule:
    """What `GemmPlan.build` returns. Calling it is calling `run`. `log` holds the compiler's report."""

    __module__ = "pytk"

    def __init__(self, design: Design, source: Source) -> None:
        self._design, self._name = design, source.name
        unit, self.log = dispatch.load_unit(source)
        self._key = dispatch.register(lambda *operands: run_plan(design, unit, Operands(*operands)))

    def __repr__(self) -> str:
        return f"GemmModule({self._name})"

    def run(
        self,
        A: torch.Tensor,
        B: torch.Tensor,
        C: torch.Tensor | None = None,
        alpha: torch.Tensor | float = 1.0,
        beta: torch.Tensor | float = 0.0,
        *,
        out: torch.Tensor | None = None,
        A_scale: Scale = None,
        B_scale: Scale = None,
    ) -> torch.Tensor:
        """Returns `D = epilogue(alpha * (A * A_scale) @ (B * B_scale) + beta * C)`, rounded once.

        Args:
            A, B: `[..., M, K]` and `[..., K, N]`, with any strides. One of them may have no batch.
            C: anything that broadcasts to `[..., M, N]`, such as a bias. It is not read when beta is 0.
            alpha, beta: numbers, or tensors of one element.
            out: D. It is allocated if absent, and may be C itself.
            A_scale, B_scale: numbers, or tensors of one element or one for each row of A or column of B.
        """
        design, A, B = self._design, as_codes("A", A, A_scale), as_codes("B", B, B_scale)
        _check_operand("A", A, design.a, A)
        _check_operand("B", B, design.b, A)
        *leading, m, n = shape = _product_shape(A, B)
        factors = [_factor("alpha", alpha, A, []), _factor("beta", beta, A, [])]
        scales = (
            ("A_scale", A_scale, [(m,), (m, 1), (*A.shape[:-1], 1)]),
            ("B_scale", B_scale, [(n,), (1, n), (n, 1)]),
        )
        for name, scale, forms in scales:
            if scale is not None and design.d == torch.int32:
                raise TypeError(f"the plan's D is torch.int32, which holds exact sums and takes no {name}")
            factors.append(None if scale is None else _factor(name, scale, A, forms))
        if C is not None:
            _check_operand("C", C, design.c, A)
            if C.dim() > len(shape) or any(
                c != 1 and c != d for c, d in zip(C.shape[::-1], shape[::-1], strict=False)
            ):
                raise ValueError(f"C has shape {list(C.shape)}; it must broadcast to {list(shape)}")
        elif isinstance(beta, torch.Tensor) or beta != 0:
            raise ValueError("beta is given but C is None; pass C, or leave beta at 0")
        if design.epilogue.gated:
            if n % 2:
                raise ValueError(f"B has N = {n}; a gated epilogue needs two equal halves, gate and up")
            n //= 2
        if out is None:
            out = A.new_empty((*leading, n, m) if design.column_major_d else (*leading, m, n), dtype=design.d)
            out = out.mT if design.column_major_d else out
        _check_operand("out", out, design.d, A)
        if out.shape != (*leading, m, n):
            raise ValueError(f"out must have shape {[*leading, m, n]}; got {list(out.shape)}")
        dispatch.call(self._key, self._name, [A, B, C, *factors], [out])
        return out

    __call__ = run
