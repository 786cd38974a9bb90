"""A weight's tensors as DTensors. They travel as integers, since not every backend carries FP8."""

from collections.abc import Sequence
from typing import Any

import torch
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Placement, distribute_tensor

from pytk._formats.base import as_integers


def spread(
    local: torch.Tensor, mesh: DeviceMesh, placements: Sequence[Placement], shape: Sequence[int]
) -> DTensor:
    """The contiguous tensor of this shape of which `local` is this rank's share. Nothing is sent."""
    from torch.distributed.tensor._dtensor_spec import DTensorSpec, TensorMeta

    # from_local would move a tensor that FSDP keeps on the CPU to the mesh's device.
    meta = TensorMeta(torch.Size(shape), torch.empty(shape, device="meta").stride(), local.dtype)
    return DTensor(local, DTensorSpec(mesh, tuple(placements), meta), requires_grad=False)


def gathered(tensor: Any) -> Any:
    """A DTensor's whole value, which every rank must ask for. Anything else is returned as it is."""
    if not isinstance(tensor, DTensor):
        return tensor
    local = tensor._local_tensor.detach()
    if local.is_meta:
        return local.new_empty(tensor.shape)
    sent = as_integers(local) if local.element_size() == 1 else local
    mesh = tensor.device_mesh
    whole = spread(sent.to(mesh.device_type), mesh, tensor.placements, tensor.shape).full_tensor()
    return whole.view(local.dtype).to(local.device)


def share_of(whole: torch.Tensor, mesh: DeviceMesh, placements: Sequence[Placement]) -> torch.Tensor:
    """A copy of this rank's share of a tensor that every rank has."""
    local = distribute_tensor(as_integers(whole), mesh, placements, src_data_rank=None).to_local()
    return local.to(whole.device, copy=True, memory_format=torch.contiguous_format).view(whole.dtype)
