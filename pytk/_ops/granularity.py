"""What a scale's shape means: one value for the tensor, for each row, for each group or for each block."""

from typing import Any

import torch

from pytk._ops.plain import GROUP
from pytk._ops.quantize_run import GRANULARITIES, scale_shape


def check_granularity(name: str, granularity: object) -> None:
    if not isinstance(granularity, str) or granularity not in GRANULARITIES:
        raise ValueError(f"{name} must be one of {', '.join(GRANULARITIES)}; got {granularity!r}")


def read_granularity(
    data: torch.Tensor, scale: torch.Tensor, stated: str | None, scale_name: str = "scale"
) -> tuple[str, torch.Tensor]:
    """The granularity, and the scale in the shape that `quantize` gives it. `stated` rules out the others."""
    if scale.numel() == 1:
        return "tensor", scale.reshape(())
    given, leading = tuple(scale.shape), tuple(data.shape[:-1])
    forms = {
        name: [scale_shape(data.shape, name)]
        for name, dims in GRANULARITIES.items()
        if 0 < dims <= data.dim()
    }
    if "row" in forms:
        rows = data.shape[:-1].numel()
        forms["row"] += [leading, (*leading[:-1], 1, *leading[-1:]), (rows,), (rows, 1)]
        forms["group"].append((rows, forms["group"][0][-1]))
    forms = {name: shapes for name, shapes in forms.items() if stated in (None, name)}
    matches = [name for name, shapes in forms.items() if given in shapes]
    # Forms of one shape agree wherever they differ only in dimensions of size 1.
    if matches and (forms[matches[0]][0] == forms[matches[-1]][0] or scale.numel() == 0):
        return matches[0], scale.reshape(forms[matches[0]][0])
    if matches:
        raise ValueError(
            f"{scale_name} has shape {list(given)}, which could mean {' or '.join(matches)} scales; "
            f'say which with granularity="{matches[0]}" or granularity="{matches[-1]}"'
        )
    batches = data.shape[0] if data.dim() == 3 else None
    if stated in (None, "tensor") and given in [(batches,), (batches, 1), (batches, 1, 1)]:
        return "row", scale.reshape(-1, 1, 1).expand(*leading, 1)
    allowed = "".join([f", {name} {list(shapes[0])}" for name, shapes in forms.items()])
    raise ValueError(
        f"{scale_name} has shape {list(given)}; for data of shape {list(data.shape)} it must be one of: "
        f"one element{allowed}"
    )


def _unambiguous(name: str, operand: Any, scale: Any, stated: str | None, is_batched: bool) -> Any:
    if stated is None:
        return scale
    check_granularity(f"{name}_granularity", stated)
    if not (isinstance(operand, torch.Tensor) and isinstance(scale, torch.Tensor)):
        return scale
    # The batches of an operand may all share one matrix's scales.
    if is_batched and stated != "tensor" and _fits_one_matrix(operand, scale, stated):
        one = _unambiguous(name, operand[0], scale, stated, False)
        return one.expand(operand.shape[0], *one.shape)
    granularity, scale = read_granularity(operand, scale, stated, f"{name}_scale")
    # A single row of N blocks looks like a scale for each of the N rows. As group scales it does not.
    if granularity == "block" and operand.shape[-2] <= GROUP and scale.shape[-1] == operand.shape[-2]:
        return scale.expand(*operand.shape[:-1], scale.shape[-1])
    return scale


def _fits_one_matrix(operand: torch.Tensor, scale: torch.Tensor, stated: str) -> bool:
    shapes = [scale_shape(operand.shape[1:], stated)] + [(operand.shape[1],), (1, operand.shape[1])] * (
        stated == "row"
    )
    return scale.numel() > 1 and tuple(scale.shape) in shapes


def unambiguous_scales(
    x: Any, w: Any, x_scale: Any, w_scale: Any, x_granularity: str | None, w_granularity: str | None
) -> tuple[Any, Any]:
    """A GEMM's scales, viewed in shapes that can only mean the granularities that its caller stated."""
    if x_granularity == "block":
        raise ValueError('x_granularity cannot be "block": x takes tensor, row or group scales')
    is_batched = isinstance(x, torch.Tensor) and isinstance(w, torch.Tensor) and x.dim() == w.dim() == 3
    return (
        _unambiguous("x", x, x_scale, x_granularity, is_batched),
        _unambiguous("w", w, w_scale, w_granularity, is_batched),
    )
