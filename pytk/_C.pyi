from collections.abc import Callable, Sequence
from typing import Any

import torch

_cuda_version: int
_gate_run: int
_max_experts: int
_max_pairs: int
_scale_group: int
_op_types: dict[str, str]

class _Config:
    family: str
    kernel: str
    tile: tuple[int, int, int]
    cluster: tuple[int, int, int]
    stages: int
    blocks: int
    threads: int
    shared_bytes: int
    name: str
    workload: str
    streams_k: bool
    is_tuned: bool
    workspace_bytes: int
    microseconds: float
    def tasks(self) -> list[list[int]]: ...

class _Copy:
    keyword: str
    name: str
    reason: str
    needs_aligned_rows: bool

class _CheckedGemm:
    sizes: tuple[int, int, int, int]
    out_dtype: torch.dtype
    x_scale_extents: tuple[int, int, int]
    w_scale_extents: tuple[int, int, int]
    bias_extents: tuple[int, int, int]
    on_hopper: bool
    card: str
    out_shape: list[int]
    variants: tuple[int, int]
    def __init__(self, call: dict[str, Any]) -> None: ...
    def copies(self) -> list[_Copy]: ...
    def configs(self, modelled_sms: int = ..., bytes_per_us: float = ...) -> list[_Config]: ...
    def choice(self, modelled_sms: int = ..., bytes_per_us: float = ...) -> _Config: ...

def fp8_gemm(A: torch.Tensor, B: torch.Tensor, C: torch.Tensor) -> torch.Tensor: ...
def _gemm(**keywords: Any) -> torch.Tensor: ...
def _launch_gemm(call: dict[str, Any], forced: _Config | None = ...) -> torch.Tensor | None: ...
def _keywords_of(make_call: Callable[[], object]) -> dict[str, Any]: ...
def _set_tuning(find: Callable[[str, str, Callable[[], list[str]]], int | None] | None) -> None: ...
def _choices_made() -> int: ...
def _predict_microseconds(
    configs: Sequence[_Config], constants: Sequence[float], bytes_per_us: float
) -> list[float]: ...
def _are_plain_tensors(tensors: Sequence[torch.Tensor]) -> bool: ...
def _default_out_dtype(input: torch.dtype, adjusted: bool) -> torch.dtype: ...
def _set_general_path(path: Callable[[dict[str, Any], bool], torch.Tensor]) -> None: ...
def _set_builtin_unit(path: bytes) -> None: ...
def _driver_advice(driver_version: int) -> str: ...
def _kernel_names() -> list[str]: ...
def _needs_dispatcher(tensors: tuple[torch.Tensor, ...]) -> bool: ...
def _is_on_hopper(tensor: torch.Tensor, name: str) -> bool: ...
def _quantize(
    wide: torch.Tensor,
    narrow: torch.Tensor,
    scale: torch.Tensor,
    granularity: str,
    maxima: torch.Tensor | None,
) -> None: ...
def _quantize_static(
    wide: torch.Tensor, narrow: torch.Tensor, scale: torch.Tensor, granularity: str
) -> None: ...
def _dequantize(wide: torch.Tensor, narrow: torch.Tensor, scale: torch.Tensor, granularity: str) -> None: ...
def _quantize_two_level(
    format: str,
    wide: torch.Tensor,
    codes: torch.Tensor,
    scale: torch.Tensor,
    global_scale: torch.Tensor,
    maxima: torch.Tensor,
) -> None: ...
def _dequantize_two_level(
    format: str, wide: torch.Tensor, codes: torch.Tensor, scale: torch.Tensor, global_scale: torch.Tensor
) -> None: ...

# Each gives None, and does nothing, for arguments that are wrong or that the kernels cannot take as they are.
def _linear(
    x: Any,
    weights: tuple[Any, ...],  # each a Launchable or None; several must be adjacent in memory
    biases: tuple[Any, ...],
    x_scale: Any = None,
    activation: int | None = 0,
    residual: Any = None,
    out: Any = None,
    dtype: Any = None,  # of the result before any quantising, or None for x's
    narrow: Any = None,  # the type that it is quantised to
    quantizing: int | None = 0,
    may_round_product: bool = False,
) -> Any: ...
def _explain_linear(*as_for_linear: Any) -> tuple[list[str], _Config, int] | None: ...
def _rms_norm(x: Any, weight: Any, eps: float, residual: Any, dtype: torch.dtype, quantizing: int) -> Any: ...
def _moe(*as_for_moe: Any) -> Any: ...
def _launch_moe(launch: tuple[Any, ...]) -> list[list[_Copy]]: ...
def _explain_moe(launch: tuple[Any, ...]) -> tuple[int, list[str], list[_Config], int, list[list[_Copy]]]: ...
def _check_out(out: torch.Tensor, inputs: list[tuple[str, torch.Tensor]]) -> None: ...
def _choose_top_k(
    logits: torch.Tensor,
    choice_bias: torch.Tensor | None,
    ids: torch.Tensor,
    weights: torch.Tensor,
    groups: int,
    top_groups: int,
    is_sigmoid: bool,
    normalizes: bool,
    scale: float,
) -> None: ...
def _quantize_both_ways(
    wide: torch.Tensor,
    ends: torch.Tensor | None,
    by_rows: tuple[Any, ...],  # its codes, scales and maxima, each a tensor or None
    by_columns: tuple[Any, ...],
    sharing: int,
    finds_maxima: bool,
) -> None: ...
def _transpose(source: torch.Tensor, target: torch.Tensor) -> None: ...
def _check_plan_memory(d: torch.Tensor, c: torch.Tensor | None, /, **other_inputs: Any) -> None: ...

class _Unit:
    def member_types(self) -> list[torch.dtype | type]: ...
    def run_bound(self, arguments: tuple[Any, ...], first_output: int, grid: Any) -> None: ...

def _load_unit(
    name: str, description: bytes, cubins: list[bytes], kernels: list[tuple[int, str]]
) -> _Unit: ...
