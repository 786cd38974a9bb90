"""One quantised layer's tensors, as each library names them, in pytk's stored form."""

import torch

from pytk._ops.checks import WIDE_TYPES
from pytk._ops.nvfp4.layouts import BLOCK, SCALE_TYPE
from pytk.nn._checkpoint.files import Tensors
from pytk.nn._schemes import NVFP4, SCHEMES, Weights

_SCALE_NAMES = ("weight_scale", "weight_scale_inv")  # despite its name, the second multiplies too


def is_quantized(tensors: Tensors, prefix: str) -> bool:
    return any(prefix + name in tensors for name in (*_SCALE_NAMES, "weight_packed"))


def _take(
    tensors: Tensors, name: str, types: tuple[torch.dtype, ...], shapes: list[tuple[int, ...]]
) -> torch.Tensor:
    tensor = tensors.take(name)
    if tensor.dtype not in types or tensor.shape not in shapes:
        wanted = " or ".join(map(str, types)), " or ".join(str(list(shape)) for shape in shapes)
        raise ValueError(
            f"{name} is {tensor.dtype} {list(tensor.shape)}; it must be {wanted[0]}, of shape {wanted[1]}"
        )
    return tensor


def _finite(name: str, scale: torch.Tensor) -> torch.Tensor:
    if not scale.float().isfinite().all():
        raise ValueError(f"{name} gives a scale that is NaN or infinite")
    return scale


def _nvfp4(tensors: Tensors, prefix: str, n: int, k: int, device: torch.device) -> Weights:
    if k % BLOCK:
        raise ValueError(f"{prefix}weight is NVFP4, but the layer's {k} inputs are no multiple of {BLOCK}")
    # compressed-tensors stores the reciprocal of ModelOpt's global scale.
    divides = f"{prefix}weight_packed" in tensors
    names = ("weight_packed", "weight_global_scale") if divides else ("weight", "weight_scale_2")
    codes = _take(tensors, prefix + names[0], (torch.uint8,), [(n, k // 2)])
    scales = _take(tensors, f"{prefix}weight_scale", (SCALE_TYPE,), [(n, k // BLOCK)])
    stored = _take(tensors, prefix + names[1], WIDE_TYPES, [(), (1,)]).float().reshape(())
    factor = _finite(prefix + names[1], 1 / stored if divides else stored)
    _finite(f"{prefix}weight_scale", scales)
    return NVFP4.pack(codes.to(device), scales.to(device), factor.to(device, copy=True))


def read_layer(
    tensors: Tensors, prefix: str, n: int, k: int, allowed: set[str], device: torch.device
) -> tuple[str, Weights]:
    if (zero_point := f"{prefix}weight_zero_point") in tensors and tensors.take(zero_point).float().any():
        raise ValueError(f"{zero_point} is not zero, and pytk supports only symmetric weights")
    weight = None if f"{prefix}weight_packed" in tensors else tensors.take(f"{prefix}weight")
    by_type = {torch.uint8: {"nvfp4"}, torch.int8: {"int8"}, torch.float8_e4m3fn: {"fp8", "fp8-block"}}
    possible = allowed & ({"nvfp4"} if weight is None else by_type.get(weight.dtype, set()))
    if not possible:
        found = "packed" if weight is None else weight.dtype
        raise ValueError(
            f"{prefix}weight is {found}, but the configuration describes {', '.join(sorted(allowed))}"
        )
    if weight is None or possible == {"nvfp4"}:
        return "nvfp4", _nvfp4(tensors, prefix, n, k, device)

    weight = _take(tensors, f"{prefix}weight", (weight.dtype,), [(n, k)])
    forms = {name: [(), (1,), (1, 1), (n,), (n, 1)] for name in possible - {"fp8-block"}}
    if "fp8-block" in possible:
        forms = {
            "fp8-block": [tuple(SCHEMES["fp8-block"].empty(n, k, torch.device("meta"))[1].shape)]
        } | forms
    name = prefix + _SCALE_NAMES[prefix + _SCALE_NAMES[1] in tensors]
    scale = _finite(
        name, _take(tensors, name, WIDE_TYPES, [shape for form in forms.values() for shape in form])
    )
    scheme = next(scheme for scheme, shapes in forms.items() if scale.shape in shapes)
    weights = SCHEMES[scheme].empty(n, k, device)
    weights.weight.copy_(weight)
    weights.weight_scale.copy_(scale if scheme == "fp8-block" else scale.reshape(-1, 1))
    return scheme, weights
