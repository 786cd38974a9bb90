"""The ways to store a layer's weight. Each knows its tensors, and how to make and multiply them."""

from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import torch
from torch.nn import functional

from pytk._ops.gemm import gemm
from pytk._ops.nvfp4.gemm import prepacked_gemm
from pytk._ops.nvfp4.layouts import BLOCK, SCALE_TYPE, round_up
from pytk._ops.nvfp4.packed import pack_nvfp4, packed_shapes, unpack
from pytk._ops.nvfp4.quantize import dequantize_nvfp4, quantize_nvfp4
from pytk._ops.plain import GROUP
from pytk._ops.quantize import dequantize, quantize


class Weights(NamedTuple):
    weight: torch.Tensor
    weight_scale: torch.Tensor
    global_scale: torch.Tensor | None = None


def _row_ranges(n: int, k: int) -> Iterator[slice]:
    """Temporaries take several times the rows they serve, so a layer is taken in 32 parts."""
    step = round_up(max(n // 32, 2**16 // max(k, 1), 1), GROUP)
    return (slice(start, start + step) for start in range(0, n, step))


def _fill(weights: Weights, parts: Iterable[tuple[torch.Tensor, ...]]) -> Weights:
    filled = [0, 0]
    for part in parts:
        for index, rows in enumerate(part):
            weights[index].narrow(0, filled[index], len(rows)).copy_(rows)  # type: ignore[union-attr]
            filled[index] += len(rows)
    return weights


class EightBit:
    """Activations are quantised to the weights' type on each call."""

    def __init__(self, name: str, dtype: torch.dtype, by_blocks: bool = False) -> None:
        self.name, self.dtype, self.by_blocks = name, dtype, by_blocks
        # How many rows and columns must stay together because they share a scale.
        self.block = (GROUP, GROUP) if by_blocks else (1, 1)

    def empty(self, n: int, k: int, device: torch.device) -> Weights:
        scale_shape = (-(-n // GROUP), -(-k // GROUP)) if self.by_blocks else (n, 1)
        return Weights(
            torch.empty(n, k, dtype=self.dtype, device=device),
            torch.empty(scale_shape, dtype=torch.float32, device=device),
        )

    def quantize(self, weight: torch.Tensor) -> Weights:
        n, k = weight.shape
        granularity = "block" if self.by_blocks else "row"
        parts = (quantize(weight[rows], self.dtype, granularity) for rows in _row_ranges(n, k))
        return _fill(self.empty(n, k, weight.device), parts)

    def _scale(self, weights: Weights, n: int) -> torch.Tensor:
        # One row of N blocks would read as a scale for each of the N rows too.
        is_ambiguous = self.by_blocks and weights.weight_scale.shape == (1, n)
        return weights.weight_scale.expand(n, n) if is_ambiguous else weights.weight_scale

    def multiply(self, x: torch.Tensor, weights: Weights, bias: torch.Tensor | None, n: int) -> torch.Tensor:
        data, scale = quantize(x, self.dtype, "group" if self.by_blocks else "row")
        return gemm(
            data, weights.weight, x_scale=scale, w_scale=self._scale(weights, n), bias=bias, out_dtype=x.dtype
        )

    def dequantize(self, weights: Weights, n: int, k: int, dtype: torch.dtype) -> torch.Tensor:
        return dequantize(weights.weight, self._scale(weights, n), dtype)

    def part(self, weights: Weights, n: int, k: int, dim: int, start: int, length: int) -> Weights:
        scale = weights.weight_scale
        if self.by_blocks or dim == 0:
            scale = scale.narrow(dim, start // self.block[dim], -(-length // self.block[dim]))
        kept = weights.weight.narrow(dim, start, length), scale
        return Weights(*(tensor.clone(memory_format=torch.contiguous_format) for tensor in kept))


class Nvfp4:
    """Weights only, prepacked. K is padded with zeros to a whole block."""

    name, block = "nvfp4", (1, BLOCK)

    def empty(self, n: int, k: int, device: torch.device) -> Weights:
        codes, scales = packed_shapes(n, k)
        return Weights(
            torch.empty(codes, dtype=torch.uint8, device=device),
            torch.empty(scales, dtype=SCALE_TYPE, device=device),
            torch.empty((), dtype=torch.float32, device=device),
        )

    def pack(self, codes: torch.Tensor, scales: torch.Tensor, global_scale: Any) -> Weights:
        n, k = len(codes), 2 * codes.shape[1]
        weights = self.empty(n, k, codes.device)._replace(global_scale=global_scale)
        if codes.is_meta:
            return weights
        return _fill(weights, (_packed(codes[rows], scales[rows]) for rows in _row_ranges(n, k)))

    def quantize(self, weight: torch.Tensor) -> Weights:
        n, k = weight.shape
        weights = self.empty(n, k, weight.device)
        # With this row added, each range of rows finds the whole weight's global scale.
        low, high = weight.aminmax()
        largest = torch.maximum(-low, high).expand(1, k)

        def part(rows: slice) -> tuple[torch.Tensor, ...]:
            codes, scales, global_scale = quantize_nvfp4(_padded(torch.cat([weight[rows], largest])))
            assert weights.global_scale is not None
            weights.global_scale.copy_(global_scale)
            return _packed(codes[:-1], scales[:-1])

        return _fill(weights, map(part, _row_ranges(n, k)))

    def multiply(self, x: torch.Tensor, weights: Weights, bias: torch.Tensor | None, n: int) -> torch.Tensor:
        narrow = _padded(x.bfloat16() if x.dtype == torch.float32 else x)
        return prepacked_gemm(narrow, *weights, bias, x.dtype, (n, narrow.shape[-1]))

    def dequantize(self, weights: Weights, n: int, k: int, dtype: torch.dtype) -> torch.Tensor:
        codes, scales = unpack(weights.weight, weights.weight_scale, n, round_up(k, BLOCK))
        return dequantize_nvfp4(codes, scales, weights.global_scale, dtype)[:, :k]

    def part(self, weights: Weights, n: int, k: int, dim: int, start: int, length: int) -> Weights:
        codes, scales = unpack(weights.weight, weights.weight_scale, n, round_up(k, BLOCK))
        if dim == 0:
            return self.pack(
                codes[start : start + length], scales[start : start + length], weights.global_scale
            )
        end = round_up(start + length, BLOCK)
        return self.pack(
            codes[:, start // 2 : end // 2], scales[:, start // BLOCK : end // BLOCK], weights.global_scale
        )


def _padded(t: torch.Tensor) -> torch.Tensor:
    return functional.pad(t, (0, -t.shape[-1] % BLOCK)) if t.shape[-1] % BLOCK else t


def _packed(codes: torch.Tensor, scales: torch.Tensor) -> tuple[torch.Tensor, ...]:
    state = pack_nvfp4(codes, scales).state_dict()
    return state["codes"], state["scales"]


Scheme = EightBit | Nvfp4
NVFP4 = Nvfp4()
# State dicts store a scheme's place in this table, so new ones go last.
SCHEMES: dict[str, Scheme] = {
    "fp8": EightBit("fp8", torch.float8_e4m3fn),
    "fp8-block": EightBit("fp8-block", torch.float8_e4m3fn, by_blocks=True),
    "int8": EightBit("int8", torch.int8),
    "nvfp4": NVFP4,
}


def scheme_named(name: object) -> Scheme:
    if not isinstance(name, str) or name not in SCHEMES:
        raise ValueError(f"scheme must be one of {', '.join(SCHEMES)}; got {name!r}")
    return SCHEMES[name]


@torch.no_grad()
def quantized(weight: torch.Tensor, scheme: Scheme) -> Weights:
    if weight.is_meta or weight.numel() == 0:
        weights = scheme.empty(len(weight), weight.shape[1], weight.device)
        for tensor in weights:
            if tensor is not None:
                tensor.fill_(1)
        return weights
    return scheme.quantize(weight.detach())
