"""Weights repacked into the order in which the kernel's threads use them. docs/nvfp4.md has the layout."""

from collections.abc import Mapping
from typing import Any

import torch
from einops import rearrange

from pytk._ops.checks import check_device, check_tensor
from pytk._ops.coded import as_codes
from pytk._ops.four_bit import FOR_16_BITS, PIECE_ROWS, SLAB, padded_bytes, round_up
from pytk._ops.nvfp4.layouts import BLOCK, SCALE_TYPE, linear_scales

_VERSION = 1
_PLAIN_SCALES = "... (piece half quad) (slab lane)"
_PACKED_SCALES = "... piece (slab quad lane half)"
_SCALE_AXES = {"half": 2, "quad": 8, "lane": 4}


def packed_shapes(n: int, k: int) -> list[tuple[int, int]]:
    """Of one matrix's codes and scales."""
    pieces, values = round_up(n, PIECE_ROWS) // PIECE_ROWS, round_up(k, SLAB) * PIECE_ROWS
    return [(pieces, values // 2), (pieces, values // BLOCK)]


class PackedNvfp4:
    """NVFP4 weights and their scales, as `pack_nvfp4` returns them. `nvfp4_gemm` takes one as `w`.

    It can be saved by `torch.save`, or as the plain tensors of `state_dict()`.
    """

    # Saved files name the class, so the name must outlive any move of this module.
    __module__ = "pytk"

    def __init__(self, state: Mapping[str, torch.Tensor]) -> None:
        """Takes what `state_dict()` gave, in this release or an earlier one."""
        if not isinstance(state, Mapping):
            raise TypeError(f"state must be what PackedNvfp4.state_dict() gave; got {type(state).__name__}")
        if "header" not in state:
            raise ValueError("state has no 'header'; it must be what PackedNvfp4.state_dict() gave")
        check_tensor("state['header']", state["header"], (torch.int64,))
        header = state["header"].flatten().tolist()
        if header[:1] != [_VERSION]:
            raise ValueError(
                f"these weights are packed in layout version {header[0] if header else 'none'}, "
                f"and this pytk reads version {_VERSION}; upgrade pytk"
            )
        if (
            len(header) != 3
            or min(header) < 0
            or header[2] % BLOCK
            or set(state) != {"header", "codes", "scales"}
        ):
            raise ValueError(f"state is damaged: its header is {header} and its keys are {sorted(state)}")
        state = {**state, "codes": as_codes("codes", state["codes"], state["scales"])}
        self._codes, self._scales = state["codes"], state["scales"]
        self._matrix_shape = n, k = header[1], header[2]
        for name, dtype, shape in zip(
            ("codes", "scales"), (torch.uint8, SCALE_TYPE), packed_shapes(n, k), strict=True
        ):
            check_tensor(f"state['{name}']", state[name], (dtype,))
            wanted = [*self._codes.shape[:-2][:1], *shape]
            if list(state[name].shape) != wanted:
                raise ValueError(
                    f"state['{name}'] has shape {list(state[name].shape)}; N = {n} and K = {k} need {wanted}"
                )
        check_device("state['scales']", self._scales, "state['codes']", self._codes)

    @property
    def shape(self) -> torch.Size:
        """`[N, K]` or `[L, N, K]`, counted in values."""
        return torch.Size((*self._codes.shape[:-2], *self._matrix_shape))

    @property
    def device(self) -> torch.device:
        return self._codes.device

    def to(self, device: torch.device | str | int) -> "PackedNvfp4":
        device = torch.device(device)
        return PackedNvfp4(
            self.state_dict() | {"codes": self._codes.to(device), "scales": self._scales.to(device)}
        )

    def state_dict(self) -> dict[str, torch.Tensor]:
        header = torch.tensor([_VERSION, *self._matrix_shape], device="cpu")
        return {"header": header, "codes": self._codes, "scales": self._scales}

    def unpack(self) -> tuple[torch.Tensor, torch.Tensor]:
        """The uint8 codes and the linear scales that were packed."""
        return unpack(self._codes, self._scales, *self._matrix_shape)

    # The header is pickled as numbers, which torch.load's map_location leaves readable.
    def __getstate__(self) -> dict[str, Any]:
        return self.state_dict() | {"header": [_VERSION, *self._matrix_shape]}

    def __setstate__(self, state: dict[str, Any]) -> None:
        PackedNvfp4.__init__(self, state | {"header": torch.tensor(state["header"], device="cpu")})

    def __repr__(self) -> str:
        return f"PackedNvfp4(shape={list(self.shape)}, device='{self.device}')"


torch.serialization.add_safe_globals([PackedNvfp4])


def unpack(codes: torch.Tensor, scales: torch.Tensor, n: int, k: int) -> tuple[torch.Tensor, torch.Tensor]:
    plain_scales = rearrange(scales.view(torch.uint8), f"{_PACKED_SCALES} -> {_PLAIN_SCALES}", **_SCALE_AXES)
    return (
        FOR_16_BITS.unpack(codes, n, k).contiguous(),
        plain_scales[..., :n, : k // BLOCK].contiguous().view(SCALE_TYPE),
    )


def pack_nvfp4(w: torch.Tensor, w_scale: torch.Tensor) -> PackedNvfp4:
    """Repacks weights once, so that `nvfp4_gemm` decodes them with less work.

    Args:
        w: packed e2m1, `[N, K/2]` or `[L, N, K/2]`.
        w_scale: its e4m3 scales, in the linear or the blocked layout.
    """
    scales = linear_scales(w, w_scale, ("w", "w_scale"))
    if w.dim() not in (2, 3):
        raise ValueError(f"w must be [N, K/2] or [L, N, K/2]; got shape {list(w.shape)}")
    scales = padded_bytes(scales.detach(), PIECE_ROWS, SLAB // BLOCK)
    scales = rearrange(scales, f"{_PLAIN_SCALES} -> {_PACKED_SCALES}", **_SCALE_AXES)
    state = {
        "header": torch.tensor([_VERSION, w.shape[-2], 2 * w.shape[-1]], device="cpu"),
        "codes": FOR_16_BITS.pack(w),
        "scales": scales.contiguous().view(SCALE_TYPE),
    }
    return PackedNvfp4(state)
