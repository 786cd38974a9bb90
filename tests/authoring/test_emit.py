"""Emitted packages and the CUTLASS interface."""

import os
import re
import runpy
import subprocess
import sys

import numpy as np
import plan_oracle
import pytest
import torch
from inputs import E4M3, ROOT, assert_runs, ternary
from packaging.utils import canonicalize_name
from plan_oracle import before_epilogue

import pytk
from pytk._build.shapes import dense_shapes
from pytk._cli import main
from pytk._plan import tiling
from pytk._plan.package import _distribution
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


@pytest.mark.parametrize("name", ["torch_", "Torch", "pytk_kernels", "_numpy", "mlp_in"])
def test_a_package_never_takes_another_distributions_name(name, tmp_path):
    pytk.GemmPlan(E4M3, name=name).emit(tmp_path)
    distribution = canonicalize_name(
        re.search(r'name="(.*)"', (tmp_path / "setup.py").read_text())[1], validate=True
    )
    assert distribution.startswith(f"pytk-plan-{canonicalize_name(name.strip('_'))}")


def test_names_that_pip_would_confuse_get_different_distributions():
    names = "a_b", "A_b", "a__b", "a_b_", "_a_b"
    assert len({canonicalize_name(_distribution(name)) for name in names}) == len(names)


@pytest.mark.parametrize("name", ["einops", "pip", "pytest", "triton"])
def test_a_package_never_overwrites_another_distributions_module(name, tmp_path):
    with pytest.raises(ValueError, match=f"{name}' is a module of the distribution {name}"):
        pytk.GemmPlan(E4M3, name=name).emit(tmp_path)
    assert not list(tmp_path.iterdir())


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
def test_the_three_plans_that_cutlass_cannot_emit(tmp_path, capsys, monkeypatch):
    if not os.environ.get("PYTK_TEST_EVERY_TILE"):  # they take minutes to compile
        monkeypatch.setattr(tiling, "dense_shapes", lambda *needs: dense_shapes(*needs)[::12])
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
    plan.activation = cutlass.epilogue.leaky_relu, 0.25
    plan.tile_description = plan.tile_descriptions()[-1]
    plan.tile_description = {"warp_count": [4, 1, 1]}
    plan.run(stream=0).sync()
    plan_oracle.assert_exact(d, np.maximum(x := before_epilogue(a, b, c, 2, 1), x / 4))
    arrays = [np.asfortranarray(tensor.cpu().numpy()) for tensor in (a, b, c, d)]
    plan.run(*arrays, alpha=-1, beta=0)
    np.testing.assert_array_equal(arrays[3], np.maximum(x := before_epilogue(a, b, alpha=-1), x / 4))


@pytest.mark.nvcc
@pytest.mark.gpu
def test_stream_0_is_the_default_stream():
    a, b, d = (torch.zeros(64, 64, dtype=torch.float16, device="cuda") for _ in range(3))
    plan = cutlass.Gemm(a, b, d, d, alpha=1, beta=0)
    plan.tile_description = plan.tile_descriptions()[-1]
    plan.run().sync()
    torch.cuda._sleep(200_000_000)
    a.fill_(1), b.fill_(1)
    with torch.cuda.stream(torch.cuda.Stream()):
        plan.run(stream=0, sync=False)
    torch.cuda.synchronize()
    assert (d == 64).all()


def test_settings_that_cannot_work_are_named():
    plan = cutlass.op.Gemm(element=np.float16, layout=ROW)
    for name, value, message in [
        ("activation", cutlass.epilogue.leaky_relu, "needs its slope"),
        ("activation", (cutlass.epilogue.relu, 0.1), "takes no argument"),
        ("tile_description", {"kernel_schedule": 1}, "'kernel_schedule', which is absent"),
    ]:
        with pytest.raises(ValueError, match=message):
            setattr(plan, name, value)


def test_without_jit_it_only_writes(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    operation = cutlass.op.Gemm(element=np.float16, layout=ROW).construct()
    assert cutlass.pytorch(operation, "half", 90) is None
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
