"""The cache, on a source that is quick to compile. A wrapper around nvcc counts the compilations."""

import os
import signal
import stat
import subprocess
import sys
import time
from pathlib import Path

import pytest

import pytk
from pytk._build import toolchain
from pytk._cli import main
from pytk._jit import cache
from pytk._jit.source import Source

pytestmark = pytest.mark.nvcc
TEXT = '#include "value.h"\nextern "C" __device__ const char pytk_description[] = {VALUE, 0};\n'
LOAD = """
import pathlib, sys
from pytk._jit import cache, source
print(cache.cached_unit(source.Source.read("unit", pathlib.Path(sys.argv[1]))).description[0])
"""


class Project:
    def __init__(self, folder):
        self.root, self.file = folder, folder / "src/unit.cu"
        self.header, self.calls, self.hook = folder / "src/value.h", folder / "calls", folder / "hook"
        self.file.parent.mkdir()
        self.file.write_text(TEXT)
        self.header.write_text("#define VALUE 1\n")
        self.calls.touch()
        self.hook.touch()
        wrapper = folder / "cuda/bin/nvcc"
        wrapper.parent.mkdir(parents=True)
        wrapper.write_text(
            f'#!/bin/sh\necho "$*" >> {self.calls}\n{toolchain.find_nvcc().path} "$@" || exit\n'
            f'case "$*" in *unit.cu*) . {self.hook};; esac\n'
        )
        wrapper.chmod(0o755)

    def entry(self, file=None):
        return cache.cached_unit(Source.read("unit", file or self.file))

    def value(self, file=None):
        return self.entry(file).description[0]

    def compilations(self):
        return self.calls.read_text().count(" -cubin ")

    def start(self):
        command = [sys.executable, "-c", LOAD, self.file]
        return subprocess.Popen(command, stdout=subprocess.PIPE, text=True, start_new_session=True)


@pytest.fixture
def project(tmp_path, monkeypatch):
    made = Project(tmp_path)
    monkeypatch.setenv("CUDA_HOME", str(tmp_path / "cuda"))
    monkeypatch.setenv("PYTK_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setenv("TORCH_CUDA_ARCH_LIST", "8.0")
    return made


def test_a_warm_load_starts_nothing_and_survives_moves(project, monkeypatch):
    assert project.value() == 1 and "code=sm_90a" in project.calls.read_text()
    assert stat.S_IMODE(cache.cache_folder().stat().st_mode) == 0o700
    (project.root / "cache").rename(project.root / "moved")
    source = project.file.parent.rename(project.root / "elsewhere") / "unit.cu"
    source.touch()
    monkeypatch.setenv("PYTK_CACHE_DIR", str(project.root / "moved"))
    monkeypatch.setattr(subprocess, "Popen", None)
    assert project.value(source) == 1


def test_eight_processes_compile_once(project):
    processes = [project.start() for _ in range(8)]
    assert [process.communicate(timeout=300)[0] for process in processes] == ["1\n"] * 8
    assert project.compilations() == 1


def test_a_killed_build_leaves_nothing_in_the_way(project, monkeypatch):
    monkeypatch.setenv("TMPDIR", str(project.root))
    project.hook.write_text(f"touch {project.root}/half-way; sleep 300")
    process, deadline = project.start(), time.monotonic() + 300
    while not (project.root / "half-way").exists() and process.poll() is None and time.monotonic() < deadline:
        time.sleep(0.05)
    os.killpg(process.pid, signal.SIGKILL)
    process.communicate()
    project.hook.write_text("")
    assert project.value() == 1 and project.compilations() == 2


@pytest.mark.parametrize("damage", ["emptied", "truncated", "flipped"])
def test_a_damaged_entry_is_rebuilt(project, damage):
    project.entry()
    (path,) = cache.entries()
    whole = path.read_bytes()
    middle = len(whole) // 2
    flipped = whole[:middle] + bytes([whole[middle] ^ 1]) + whole[middle + 1 :]
    path.write_bytes({"emptied": b"", "truncated": whole[:middle], "flipped": flipped}[damage])
    assert project.value() == 1 and project.compilations() == 2


def test_an_edited_header_rebuilds_whatever_its_time(project):
    assert project.value() == 1
    before = project.header.stat()
    for value, compilations in (2, 2), (1, 2):
        project.header.write_text(f"#define VALUE {value}\n")
        os.utime(project.header, ns=(before.st_atime_ns, before.st_mtime_ns))
        assert (project.value(), project.compilations()) == (value, compilations)


def test_a_header_saved_during_the_build_is_not_paired_with_old_code(project):
    project.hook.write_text(f"echo '#define VALUE 2' > {project.header}")
    assert project.value() == 2


def test_paths_stay_text(project, monkeypatch):
    odd = project.root / "a b,'\"$(touch hit)`touch hit`é#"
    (odd / "src").mkdir(parents=True)
    (odd / "my $value#.h").write_text("#define VALUE 5\n")
    (odd / "src/$(touch hit).cu").write_text(TEXT.replace("value.h", "../my $value#.h"))
    monkeypatch.setenv("PYTK_CACHE_DIR", str(odd / "cache"))
    assert project.value(odd / "src/$(touch hit).cu") == 5
    (odd / "my $value#.h").write_text("#define VALUE 6\n")
    assert project.value(odd / "src/$(touch hit).cu") == 6
    assert "hit" not in project.calls.read_text()


@pytest.mark.parametrize("where", ["file", "header"])
def test_a_typo_is_reported_every_time(project, where):
    path = getattr(project, where)
    path.write_text(f"// a comment\n\nint wrong = missing_name;\n{path.read_text()}")
    for _ in range(2):
        with pytest.raises(pytk.CompileError, match="missing_name") as raised:
            project.entry()
        assert (raised.value.file, raised.value.line) == (str(path), 3)
        assert str(raised.value).startswith(f"{path}:3: ") and "1 error detected" in raised.value.log


def test_a_cache_that_others_can_write_to_is_refused(project):
    cache.cache_folder().mkdir(parents=True)
    cache.cache_folder().chmod(0o777)
    with pytest.raises(RuntimeError, match="only you can write to"):
        project.entry()


def test_a_read_only_home_falls_back_to_a_private_temporary_folder(project, monkeypatch):
    monkeypatch.delenv("PYTK_CACHE_DIR")
    monkeypatch.setenv("XDG_CACHE_HOME", str(project.root / "home"))
    assert cache.cache_folder().is_relative_to(project.root / "home/pytk")
    monkeypatch.setenv("XDG_CACHE_HOME", str(project.header))  # nobody, not even root, can write below a file
    assert str(os.getuid()) in cache.cache_folder().name


def test_a_missing_nvcc_names_the_extra(project, monkeypatch):
    monkeypatch.setattr(toolchain, "_candidates", list)
    with pytest.raises(RuntimeError, match=r"pip install 'pytk-kernels\[nvcc\]'"):
        project.entry()
    declared = (Path(__file__).parents[2] / "pyproject.toml").read_text()
    assert all(f'"{wheel}"' in declared for wheel in toolchain.NVCC_WHEELS)


def test_the_command_lists_and_clears(project, capsys):
    project.entry()
    (project.root / "cache/mine.txt").write_text("kept")
    for action, expected in ("list", "MB  unit\n1 entries"), ("clear", "removed 1"), ("list", "0 entries"):
        assert main(["cache", action]) == 0 and expected in capsys.readouterr().out
    assert (project.root / "cache/mine.txt").exists()
