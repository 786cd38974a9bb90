"""Each failure of docs/pitfalls.md, in a subprocess, beside a control and pytk on the same input."""

import signal
import subprocess
import sysconfig
from pathlib import Path

import pybind11
import pytest
from inputs import assert_runs, run_python

from pytk._build.files import THUNDERKITTENS
from pytk._build.toolchain import NVCC_FLAGS, require_nvcc

HERE = Path(__file__).parent
KEEPS_DEFAULT_SHARED_LIMIT, USES_DEFAULT_STREAM = 1, 2
pytestmark = pytest.mark.nvcc


@pytest.fixture(scope="module")
def library(tmp_path_factory):
    """The hand-made binding, not linked against libcuda."""
    nvcc, path = require_nvcc(), tmp_path_factory.mktemp("handmade") / "libhandmade.so"
    flags = [*NVCC_FLAGS, "-Xcompiler=-fvisibility=default", f"-L{nvcc.lib}"]
    flags += [f"-I{THUNDERKITTENS / part}" for part in ("include", "prototype")]
    subprocess.run(
        [nvcc.path, *flags, "-shared", HERE / "handmade.cu", "-o", path], check=True, capture_output=True
    )
    return path


def on_gpu(library, body):
    assert_runs(f"""
        import ctypes, oracle, pytest, pytk, torch
        from inputs import ternary
        ctypes.CDLL("libcuda.so.1", ctypes.RTLD_GLOBAL)
        library = ctypes.CDLL({str(library)!r})
        library.handmade_last_error.restype = ctypes.c_char_p

        def handmade(x, w, out, faults=0):
            pointers = [ctypes.c_void_p(tensor.data_ptr()) for tensor in (x, w, out)]
            stream = ctypes.c_void_p(torch.cuda.current_stream().cuda_stream)
            library.handmade_gemm(*pointers, *out.shape, x.shape[1], stream, faults)
            return out

        def inputs(m, n, k):
            out = torch.full((m, n), torch.nan, device="cuda")
            return ternary(m, k, device="cuda"), ternary(n, k, device="cuda"), out
        {body}
    """)


@pytest.mark.parametrize("faulty", [True, False])
def test_1_a_wrong_return_type_segfaults(tmp_path, faulty):
    flags = [
        "-std=c++17",
        "-shared",
        "-fPIC",
        f"-I{pybind11.get_include()}",
        f"-I{sysconfig.get_path('include')}",
    ]
    flags += ["-DDECLARES_ONE_TENSOR"] * faulty
    sources = [HERE / "definition.cpp", HERE / "declaration.cpp"]
    subprocess.run(["g++", *flags, *sources, "-o", tmp_path / "handmade.so"], check=True)
    result = run_python(f"""
        import resource, torch, pytk
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        sys.path.insert(0, {str(tmp_path)!r})
        import handmade
        x, out = torch.ones(128, 128).to(torch.float8_e4m3fn), torch.empty(128, 128).to(torch.float8_e4m3fn)
        print("pytk", bool((pytk._C.fp8_gemm(x, x, out).float() == 128).all()), flush=True)
        print(handmade.fp8_gemm(x, x, out)[0] is out)
    """)
    assert result.stdout.startswith("pytk True")
    assert result.returncode == (-signal.SIGSEGV if faulty else 0), result.stderr


@pytest.mark.gpu
def test_2_the_default_shared_memory_limit_leaves_out_unwritten(library):
    on_gpu(
        library,
        f"""
        x, w, out = inputs(128, 256, 128)
        assert bool(handmade(x, w, out, {KEEPS_DEFAULT_SHARED_LIMIT}).isnan().all())
        assert library.handmade_last_error() == b"invalid argument"
        oracle.assert_exact(pytk.fp8_gemm(x, w, out.clone()), x, w)
        oracle.assert_exact(handmade(x, w, out), x, w)
        """,
    )


def test_3_without_libcuda_the_import_fails(library):
    result = run_python(f"import ctypes; ctypes.CDLL({str(library)!r})")
    assert "undefined symbol: cu" in result.stderr
    assert_runs("import pytk; assert pytk._C._kernel_names()")


@pytest.mark.gpu
def test_4_tile_counts_that_round_down_drop_the_edges(library):
    on_gpu(
        library,
        """
        cases = {(144, 256, 128): 4096, (128, 272, 128): 2048, (16, 16, 16): 256, (128, 256, 144): 0}
        for shape, unwritten in cases.items():
            x, w, out = inputs(*shape)
            assert int(handmade(x, w, out).isnan().sum()) == unwritten
            assert library.handmade_last_error() == b"no error"
            with pytest.raises(AssertionError):
                oracle.assert_exact(out, x, w)
            oracle.assert_exact(pytk.fp8_gemm(x, w, out), x, w)
        """,
    )


@pytest.mark.gpu
def test_5_the_default_stream_races_with_torchs(library):
    on_gpu(
        library,
        f"""
        later, w, out = inputs(128, 256, 128)

        def behind_a_slow_producer(gemm):
            x = torch.zeros_like(later)
            gemm(x, w, out)
            torch.cuda.synchronize()
            with torch.cuda.stream(torch.cuda.Stream()):
                torch.cuda._sleep(400_000_000)
                gemm(x.copy_(later), w, out)
            torch.cuda.synchronize()
            return out

        oracle.assert_exact(behind_a_slow_producer(handmade), later, w)
        assert not behind_a_slow_producer(lambda *tensors: handmade(*tensors, {USES_DEFAULT_STREAM})).any()
        oracle.assert_exact(behind_a_slow_producer(pytk.fp8_gemm), later, w)
        """,
    )
