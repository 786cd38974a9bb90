"""Optional peers. The product never needs them."""

import ast
import functools
import importlib.util
import sys
from pathlib import Path
from types import ModuleType, SimpleNamespace
from typing import Any

import torch


@functools.cache
def deep_gemm() -> Any:
    """DeepGEMM with launch overlap switched on, as pytk has it, or None."""
    try:
        module = importlib.import_module("deep_gemm")
    except ImportError:
        print("DeepGEMM is not installed, so it does not compete: pip install '.[peers]'", file=sys.stderr)
        return None
    module.set_pdl(True)
    return module


@functools.cache
def humming() -> Any:
    """Humming with the modules that the benchmark uses, or None."""
    try:
        return __import__("humming", fromlist=["forward", "layer", "tune"])
    except ImportError:
        print("Humming is not installed, so it does not compete: pip install '.[peers]'", file=sys.stderr)
        return None


@functools.cache
def torchao() -> Any:
    """torchao's quantising calls, or None."""
    try:
        return importlib.import_module("torchao.quantization")
    except ImportError:
        print("torchao is not installed, so it is not shown: pip install '.[peers]'", file=sys.stderr)
        return None


def humming_choice(layer: Any, rows: int, **options: Any) -> list[Any]:
    """Its own kernel for so many rows. Left to itself, it would first compile those for every other count."""
    choices = humming().tune.get_heuristics_config(layer.humming_config, **options)
    return [choice for choice in choices if choice[0] < rows <= choice[1]]


# The Triton kernel with what launches it, by file.
_VLLM_FUNCTIONS = {
    "utils.py": {"enable_swap_ab"},
    "fused_moe.py": {
        "write_zeros_to_output", "fused_moe_kernel", "invoke_fused_moe_triton_kernel", "get_default_config",
    },
}  # fmt: skip


@functools.cache
def vllm_moe() -> Any:
    """vLLM's Triton kernel for experts, or None. It is compiled from vLLM's source, which is never imported,
    so vLLM needs none of its own dependencies, and no torch of its own version."""
    import triton

    if (spec := importlib.util.find_spec("vllm")) is None:
        print(
            "vLLM is not installed, so it does not compete: pip install --no-deps vllm==0.26.0",
            file=sys.stderr,
        )
        return None
    module: Any = ModuleType("vllm_moe")
    module.folder = (
        Path(next(iter(spec.submodule_search_locations or ()))) / "model_executor/layers/fused_moe"
    )
    vars(module).update(
        functools=functools, torch=torch, triton=triton, tl=triton.language, Any=Any,
        envs=SimpleNamespace(VLLM_BATCH_INVARIANT=False),
        current_platform=SimpleNamespace(is_rocm=bool, is_device_capability=(90).__eq__),
    )  # fmt: skip
    for file, names in _VLLM_FUNCTIONS.items():
        tree = ast.parse((path := module.folder / file).read_text())
        tree.body = [node for node in tree.body if getattr(node, "name", None) in names]
        exec(compile(tree, path, "exec", dont_inherit=True), vars(module))
    return module


def rows_side_by_side(scale: torch.Tensor, padding: float = 0) -> torch.Tensor:
    """`[..., rows, groups]` scales as the peers want them: column-major, columns 16 bytes apart."""
    rows = scale.shape[-2]
    padded = scale.new_full((*scale.shape[:-2], scale.shape[-1], -(-rows // 4) * 4), padding)
    return padded.mT[..., :rows, :].copy_(scale)
