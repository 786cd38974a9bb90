"""Random weights in a checkpoint's own layout, and the same weights as pytk and Humming take them."""

from typing import Any, NamedTuple

import torch

import pytk
from pytk._bench import peers
from pytk._bench.dense import E4M3
from pytk._ops.four_bit import e2m1_values, one_to_a_byte
from pytk._ops.plain import GROUP, spread

_MXFP4_BLOCK = 32
_HUMMING_WEIGHTS: dict[str, dict[str, Any]] = {
    "fp8": {"dtype": "float8e4m3", "group_size": GROUP, "group_size_n": GROUP},
    "int4": {"dtype": "uint4", "group_size": GROUP},
    "mxfp4": {"dtype": "float4e2m1", "group_size": _MXFP4_BLOCK, "scale_dtype": "float8e8m0"},
}
# By what follows the hyphen in a scheme's name.
_HUMMING_INPUTS: dict[str, dict[str, Any]] = {
    "": {},
    "fp8": {"dtype": "float8e4m3"},
    "block": {"dtype": "float8e4m3", "group_size": GROUP},
}


class Weight(NamedTuple):
    """`[..., N, K]`, with values of about `K^-0.5`. INT4 has groups of 128 and no zero points."""

    data: torch.Tensor
    scale: Any
    scheme: str | None  # bf16 has none, and no scale

    @classmethod
    def random(cls, scheme: str | None, *shape: int) -> "Weight":
        *stack, n, k = shape

        def scales(*each: int) -> torch.Tensor:
            return (torch.rand(*stack, *each, device="cuda") + 0.5) * k**-0.5

        if scheme in (None, "fp8-block"):
            values = torch.randn(shape, device="cuda", dtype=torch.bfloat16)
            if scheme is None:
                return cls(values.mul_(k**-0.5), None, None)
            return cls(values.to(E4M3), scales(n // GROUP, k // GROUP), scheme)
        codes = torch.randint(256, (*stack, n, k // 2), dtype=torch.uint8, device="cuda")
        if scheme in ("int4", "int4-fp8"):
            return cls(codes, (scales(n, k // GROUP) / 4).bfloat16(), scheme)
        return cls(codes, (scales(n, k // _MXFP4_BLOCK) / 3).to(torch.float8_e8m0fnu), scheme)

    @property
    def shape(self) -> tuple[int, ...]:
        *rows, columns = self.data.shape
        return *rows, columns * (2 if self.data.dtype == torch.uint8 else 1)

    @property
    def _format(self) -> str:
        return (self.scheme or "").partition("-")[0]

    def values(self, *expert: int) -> torch.Tensor:
        """One matrix, in float64."""
        data = self.data[expert]
        if self.scheme is None:
            return data.double()
        scale = self.scale[expert].float()
        if self._format == "fp8":
            return data.double() * spread(scale, *data.shape)
        if self._format == "int4":
            return (one_to_a_byte(data).double() - 8) * scale.repeat_interleave(GROUP, 1)
        return e2m1_values(data, torch.float64) * scale.repeat_interleave(_MXFP4_BLOCK, 1)

    def for_pytk(self) -> torch.Tensor:
        return (
            pytk.QuantizedTensor.from_parts(self.scheme, self.data, self.scale) if self.scheme else self.data
        )

    def for_humming(self) -> Any:
        *stack, n, k = self.shape
        inputs = _HUMMING_INPUTS[(self.scheme or "").partition("-")[2]]
        layer = peers.humming().layer.HummingLayer(
            n, k, dict(_HUMMING_WEIGHTS[self._format]), dict(inputs), pad_n_to_multiple=256,
            pad_k_to_multiple=GROUP, num_experts=stack[0] if stack else None, torch_dtype=torch.bfloat16,
        ).cuda()  # fmt: skip
        layer.load_from_tensors({"weight": self.data.view(torch.int32), "weight_scale": self.scale})
        layer.transform()
        return layer
