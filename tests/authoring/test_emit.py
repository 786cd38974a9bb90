"""Emitted packages and the CUTLASS interface."""

import runpy
import subprocess
import sys

import numpy as np
import plan_oracle
import pytest
import torch
from inputs import E4M3, ROOT, assert_runs, ternary
from plan_oracle import before_epilogue

import pytk
from pytk._cli import main
from pytk.compat import cutlass

STORED = ROOT / "tests/stored/plan_v1"
STORED_PLAN = pytk.GemmPlan(
    E4M3,
    c_dtype=torch.bfloat16,
    d_layout="column",
    epilogue="relu",
    tile=(128, 64),
    cluster=(1, 2),
    name="kept",
)
ROW = cutlass.LayoutType.RowMajor


def assert_package_runs(folder, name, device):
    assert_runs(
        f"""
        sys.path.insert(0, {str(folder)!r})
        import {name} as module, plan_oracle
        plan_oracle.check_on_ternary(module.plan, module, 129, 272, 144, {device!r})
        """
    )


@pytest.mark.nvcc
def test_pip_installs_it_and_it_runs(tmp_path, device):
    STORED_PLAN.emit(tmp_path / "a $folder")
    pip = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", "--no-build-isolation", "--target"]
    subprocess.run([*pip, tmp_path / "site", tmp_path / "a $folder"], check=True)
    assert_package_runs(tmp_path / "site", "kept", device)


@pytest.mark.nvcc
def test_a_package_in_format_1_still_runs(device):
    assert_package_runs(STORED, "kept", device)


def test_emitting_never_overwrites_the_users_work(tmp_path):
    other = pytk.GemmPlan(torch.int8, name="kept")
    for plan in STORED_PLAN, other:
        plan.emit(tmp_path)
    kernel = tmp_path / "kept/kept_kernel.cu"
    assert kernel.read_text().endswith(other.source)
    kernel.write_text(edited := kernel.read_text() + "// mine\n")
    before = (tmp_path / "kept/__init__.py").read_text()
    with pytest.raises(FileExistsError, match=r"kept_kernel\.cu was edited"):
        STORED_PLAN.emit(tmp_path)
    assert (kernel.read_text(), (tmp_path / "kept/__init__.py").read_text()) == (edited, before)
    STORED_PLAN.emit(tmp_path, overwrite=True)
    assert kernel.read_text().endswith(STORED_PLAN.source)


def test_the_command_emits_the_same_files(tmp_path, capsys):
    flags = "--c-dtype bf16 --d-layout column --epilogue relu --tile 128x64 --cluster 1x2 --name kept"
    assert main(["emit", str(tmp_path / "a"), *flags.split()]) == 0
    STORED_PLAN.emit(tmp_path / "b")
    for name in "setup.py", "kept/__init__.py", "kept/kept_kernel.cu":
        assert (tmp_path / "a" / name).read_text() == (tmp_path / "b" / name).read_text()
    with pytest.raises(SystemExit):
        main(["emit", str(tmp_path / "c"), "--tile", "128x100"])
    assert "multiple of 16" in capsys.readouterr().err and not (tmp_path / "c").exists()


@pytest.mark.nvcc
@pytest.mark.filterwarnings("error::pytk.KernelWarning")
def test_the_three_plans_that_cutlass_cannot_emit(tmp_path, capsys):
    runpy.run_path(ROOT / "examples/cutlass_emitter.py")["main"](tmp_path)
    results = [line.split()[2] for line in capsys.readouterr().out.splitlines() if line.endswith("exact")]
    assert results == ["torch.float32", "torch.float32", "torch.int32", "torch.int32"]
    assert (tmp_path / "s8/setup.py").exists()


@pytest.mark.nvcc
def test_run_writes_into_d(device):
    a, b, c, d = (
        ternary(*shape, device=device, dtype=torch.float16)
        for shape in ((2, 9, 24), (24, 40), (9, 40), (2, 9, 40))
    )
    plan = cutlass.Gemm(a, b, c, d, alpha=2, beta=1)
    plan.activation = cutlass.epilogue.relu
    plan.tile_description = plan.tile_descriptions()[-1]
    plan.run().sync()
    plan_oracle.assert_exact(d, np.maximum(before_epilogue(a, b, c, 2, 1), 0))
    arrays = [np.asfortranarray(tensor.cpu().numpy()) for tensor in (a, b, c, d)]
    plan.run(*arrays, alpha=-1, beta=0)
    np.testing.assert_array_equal(arrays[3], np.maximum(before_epilogue(a, b, alpha=-1), 0))


def test_without_jit_it_only_writes(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    operation = cutlass.op.Gemm(element=np.float16, layout=ROW).construct()
    assert cutlass.emit.pytorch(operation, "half", 90) is None
    assert (tmp_path / "half/half_kernel.cu").exists()
    (tmp_path / "setup.py").write_text("# mine")
    with pytest.raises(FileExistsError, match=r"setup\.py"):
        cutlass.emit.pytorch(operation, "half", 90)


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"layout": ROW}, "A has no type"),
        ({"element": torch.float16}, "A needs a LayoutType"),
        ({"element": cutlass.DataType.f64, "layout": ROW}, "a_dtype must be one of"),
        ({"element": E4M3, "layout": ROW, "cc": 80}, "cc is 80"),
        ({"A": torch.ones(1, 1), "element_A": E4M3}, "A is given, so element_A"),
    ],
)
def test_an_unsupported_script_is_told_why(keywords, message):
    with pytest.raises((TypeError, ValueError), match=message):
        cutlass.op.Gemm(**keywords)
