"""Where a layer keeps its weight. Libraries replace parameters here directly, past a module's methods."""

import sys
from typing import Any

import torch

from pytk._tensor import QuantizedTensor
from pytk._tensor.callers import FSDP, called_from


def is_dtensor(tensor: object) -> bool:
    """Without importing torch.distributed.tensor, which is slow to import and absent from some builds."""
    module = sys.modules.get("torch.distributed.tensor")
    return module is not None and isinstance(tensor, module.DTensor)


def local_of(tensor: Any) -> Any:
    return tensor._local_tensor if is_dtensor(tensor) else tensor


def own_share(parameter: Any) -> Any:
    """This rank's share of a parameter, through which gradients reach it."""
    return parameter.to_local() if is_dtensor(parameter) else parameter


def as_parameter(weight: torch.Tensor, like: torch.Tensor | None = None) -> Any:
    """It is frozen unless `like` requires a gradient, and takes transformers' mark of loading from it."""
    with torch.inference_mode(False):
        parameter = torch.nn.Parameter(weight, like is not None and like.requires_grad)
    if getattr(like, "_is_hf_initialized", False):
        parameter._is_hf_initialized = True  # type: ignore[attr-defined]
    return parameter


def replacement(old: Any, new: Any) -> Any:
    """The parameter that stands in a layer once `new` has replaced its weight for good."""
    if (
        not isinstance(old, QuantizedTensor)
        or not isinstance(new, torch.Tensor)
        or is_dtensor(new)
        or new is old
    ):
        return new
    return as_parameter(old._successor(new), like=new)


class Parameters(dict[str, Any]):
    """A layer's `_parameters`. Most writes, as by FSDP or functional_call, are temporary and left alone."""

    def __setitem__(self, name: str, new: Any) -> None:
        old = self.get(name)
        if isinstance(old, QuantizedTensor):
            if getattr(new, "_is_new_weight", False):
                new = replacement(old, new)
            elif is_dtensor(new) and not isinstance(new._local_tensor, QuantizedTensor):
                _shard(new, old)
        super().__setitem__(name, new)

    def __reduce__(self) -> Any:
        return dict, (), None, None, iter(self.items())


def _shard(parameter: Any, weight: QuantizedTensor) -> None:
    if weight.dim() == 3:
        raise TypeError(
            f"{weight._store.name} holds quantised experts, which only pytk.nn.parallel.ExpertParallel "
            "shards. Give fully_shard such parameters as ignored_params"
        )
    if not called_from(FSDP):
        raise TypeError(
            f"{weight._store.name} is quantised, and this style would shard its values as floats; use the "
            "styles of pytk.nn.parallel, or pytk.from_pretrained with a tp_plan"
        )
    from pytk._tensor.fsdp import keep_quantized

    keep_quantized(parameter, weight)
