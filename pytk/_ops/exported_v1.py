"""`pytk::gemm` and `pytk::gemm_out`, which programs from `torch.export` hold in format 1."""

from collections.abc import Sequence
from typing import Any

from pytk._ops.call import Call
from pytk._ops.library import define_ops

_SCHEMA = (
    "Tensor x, Tensor w, Tensor? bias, Tensor? x_scale, Tensor? w_scale, Tensor? out_scale, "
    "float? x_number, float? w_number, float? out_number, "
    "ScalarType? out_dtype, bool fast_accum, bool batch_invariant, int? max_sms, int function, "
    "Tensor? offsets, Tensor? x_blocks, Tensor? w_blocks, SymInt[]? packed_shape"
)
_NAMES = [argument.split()[1] for argument in _SCHEMA.split(", ")]
# What each number of `function` stands for.
_FUNCTIONS: list[Call] = [
    {},
    {"only_fp8": True},
    {"w_format": "nvfp4"},
    {"w_format": "nvfp4", "x_is_vector": True, "x_name": "b", "w_name": "a"},
]


def _as_call(inputs: Sequence[Any]) -> Call:
    call = dict(zip(_NAMES, inputs, strict=True))
    for whose in "x", "w", "out":
        if (number := call.pop(f"{whose}_number")) is not None:
            call[f"{whose}_scale"] = number
    x_blocks, w_blocks, shape = (call.pop(name) for name in ("x_blocks", "w_blocks", "packed_shape"))
    call |= _FUNCTIONS[call.pop("function")]
    if "w_format" in call:
        call |= {"global_scale": call["w_scale"], "x_scale": x_blocks, "w_scale": w_blocks, "w_shape": shape}
    return call


define_ops("gemm", _SCHEMA, _as_call)
