"""Groups of rows along K, as kernels/abi/k_groups.h lays them out, and the GEMM that takes them."""

from typing import NamedTuple

import torch

from pytk._ops.call import Call
from pytk._ops.plain import GROUP


class KGroup(NamedTuple):
    rows: slice
    slabs: slice

    @property
    def k(self) -> slice:
        return slice(self.slabs.start * GROUP, self.slabs.stop * GROUP)


def slab_count(rows: int, groups: int) -> int:
    return rows // GROUP + groups + 1


def k_groups(ends: torch.Tensor, rows: int) -> list[KGroup]:
    """The last one has the rows after the last end. It reads the ends on the host."""
    stops, groups = [*ends.tolist(), rows], []
    for index, (begin, end) in enumerate(zip([0, *stops], stops, strict=False)):
        first = begin // GROUP + index
        groups.append(KGroup(slice(begin, end), slice(first, first + max(1, -(-(end - begin) // GROUP)))))
    return groups


def plain_calls(call: Call) -> list[tuple[Call, torch.Tensor]]:
    """For a call with `k_ends` or `accumulate`, ordinary ones, each with the part of `out` that it is for."""
    out, ends = call["out"], call.get("k_ends")
    plain = call | {"out": None, "out_dtype": torch.float32, "k_ends": None, "accumulate": False}
    if ends is None:
        return [(plain, out)]

    def share(name: str, batch: int, group: KGroup) -> Call:
        scale = call[f"{name}_scale"][batch]
        scale = scale[:, group.slabs] if scale.shape[1] > 1 else scale
        return {name: call[name][batch, :, group.k], f"{name}_scale": scale}

    return [
        (plain | share("x", batch, group) | share("w", batch, group), out[batch])
        for batch, group in enumerate(k_groups(ends, 0)[:-1])
    ]
