"""What importing pytk may and may not do."""

import ast
import os
from pathlib import Path

import pytest
import torch
from inputs import assert_runs

import pytk
from pytk._ops.plain import warn_if_accelerator

PACKAGE = Path(pytk.__file__).parent
# A layer may import only itself and those after it. "" is the public interface.
LAYERS = [
    "__main__",
    "_cli",
    "_bench",
    "compat",
    "",
    "_models",
    "nn",
    "_tensor",
    "_formats",
    "_plan",
    "_custom",
    "_jit",
    "_ops",
    "_build",
    "_C",
]


def test_imports_go_one_way():
    for path in PACKAGE.rglob("*.py"):
        own = path.relative_to(PACKAGE).parts[0].removesuffix(".py").replace("__init__", "")
        for node in ast.walk(ast.parse(path.read_text())):
            names = [alias.name for alias in node.names] if isinstance(node, ast.Import) else []
            names += [node.module] if isinstance(node, ast.ImportFrom) and not node.level else []
            for parts in (f"{name}.".split(".") for name in names):
                assert parts[0] != "pytk" or LAYERS.index(parts[1]) >= LAYERS.index(own), (path, parts)


def test_import_writes_nothing_and_needs_neither_cuda_nor_a_compiler(tmp_path):
    assert_runs(
        """
        import torch
        driver_was_loaded = "libcuda.so" in open("/proc/self/maps").read()
        import pytk
        assert not torch.cuda.is_initialized()
        assert ("libcuda.so" in open("/proc/self/maps").read()) == driver_was_loaded
        x = torch.ones(4, 16, dtype=torch.float8_e4m3fn)
        assert pytk.fp8_gemm(x, x).tolist() == [[16] * 4] * 4
        """,
        env={**os.environ, "HOME": str(tmp_path), "TMPDIR": str(tmp_path), "PATH": ""},
    )
    assert list(tmp_path.iterdir()) == []


def test_another_gpu_gets_one_warning():
    warn_if_accelerator.cache_clear()
    with pytest.warns(UserWarning, match="cuda:3 is not one") as warned:
        for device in ("cuda:3", "cpu", "cuda:3"):
            warn_if_accelerator(torch.device(device))
    assert len(warned) == 1
