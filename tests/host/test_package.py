"""What importing pytk may and may not do."""

import ast
import importlib.util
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
    "_cli",
    "_bench",
    "compat",
    "",
    "train",
    "_models",
    "nn",
    "_linear",
    "_moe",
    "_tensor",
    "_formats",
    "_timing",
    "_plan",
    "_custom",
    "_jit",
    "_ops",
    "_build",
    "_C",
]


def imports_upwards(package, text):
    """`package` is the dotted name of the folder that the source is in."""

    def layer(module):
        name = f"{module}.".split(".")[1]
        return LAYERS.index(name if name in LAYERS else "")

    imported = []
    for node in ast.walk(ast.parse(text)):
        if isinstance(node, ast.Import):
            imported += [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            module = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
            imported += [f"{module}.{alias.name}" for alias in node.names]
    return [name for name in imported if name.split(".")[0] == "pytk" and layer(name) < layer(package)]


def test_imports_go_one_way():
    assert {path.name for path in PACKAGE.iterdir() if (path / "__init__.py").exists()} <= set(LAYERS)
    for path in set(PACKAGE.rglob("*.py")) - {PACKAGE / "__main__.py"}:
        assert (
            imports_upwards(".".join(path.parent.relative_to(PACKAGE.parent).parts), path.read_text()) == []
        ), path


@pytest.mark.parametrize(
    "line", ["import pytk.nn", "from pytk import gemm", "from .. import nn", "from ..nn._layer import x"]
)
def test_an_import_the_wrong_way_is_seen(line):
    assert imports_upwards("pytk._ops", line)
    assert not imports_upwards("pytk._cli", line)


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
