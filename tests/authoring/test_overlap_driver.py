"""A template that was written for ThunderKittens' driver, run under the overlap driver."""

import oracle
import pytest
import torch
from inputs import ROOT, assert_runs, ternary

import pytk

pytestmark = [pytest.mark.nvcc, pytest.mark.filterwarnings("error::pytk.KernelWarning")]
EXAMPLE = (ROOT / "examples/fp8_matmul.cu").read_text()
SIGNATURE = "A[M, K], B[N, K], scale -> C[M, N]"

# In a task this short, a producer that is held up after its last load hangs ThunderKittens' driver.
HELD_UP = """
struct held_up : matmul {
  struct producer : matmul::producer {
    __device__ static void load(producer_load_args<layout> args) {
      matmul::producer::load(args);
      if (args.iter == args.num_iters - 1 && warpgroup::warpid() == args.task_iter % 4) __nanosleep(100000);
    }
  };
  struct consumer : matmul::consumer {
    __device__ static void finish(consumer_finish_args<layout> args) {
      if (warpid() == args.task_iter % 8) __nanosleep(50000);
      matmul::consumer::finish(args);
    }
  };
};
"""
WITH_SCRATCH = """
struct scratch_layout : matmul_layout {
  struct scratch_block { int shared; };
};
template <bool Safe>
struct with_scratch {
  using layout = scratch_layout;
  static constexpr bool OVERLAP_SAFE = Safe;
  __device__ static void common_setup(common_setup_args<layout> args) { args.num_iters = 0; }
  struct producer {
    __device__ static void setup(producer_setup_args<layout>) {}
    __device__ static void load(producer_load_args<layout>) {}
  };
  struct consumer {
    __device__ static void setup(consumer_setup_args<layout>) {}
    __device__ static void compute(consumer_compute_args<layout>) {}
    __device__ static void finish(consumer_finish_args<layout>) {}
  };
};
"""


@pytest.mark.gpu
@pytest.mark.parametrize("shape", [(1, 64, 128), (129, 320, 384), (4000, 4160, 1152)])
def test_the_example_is_exact_when_it_feeds_itself(shape):
    """Each launch starts while the one before it still runs, and must not read too early."""
    m, n, k = shape
    matmul = pytk.load_kernel(EXAMPLE, "matmul", SIGNATURE, driver="overlap")
    a, b, identity = ternary(m, k, device="cuda"), ternary(n, k, device="cuda"), torch.eye(k).cuda()
    identity, copy, graph = identity.to(a.dtype), torch.empty_like(a), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        pytk.fp8_gemm(a, identity, copy)
        out = matmul(copy, b, 0.25)
    for _ in range(3):
        a.copy_(ternary(m, k, device="cuda"))
        graph.replay()
        oracle.assert_exact(out, a, b, x_scale=0.25)


@pytest.mark.gpu
def test_late_warps_neither_hang_it_nor_spoil_its_finish_block():
    assert_runs(
        f"""
        import faulthandler, oracle, pytk
        from inputs import ternary
        matmul = pytk.load_kernel({EXAMPLE + HELD_UP!r}, "held_up", {SIGNATURE!r}, grid=3, driver="overlap")
        faulthandler.dump_traceback_later(60, exit=True)
        for k in 128, 256, 1536:
            a, b = ternary(900, k, device="cuda"), ternary(1024, k, device="cuda")
            oracle.assert_exact(matmul(a, b, 1.0), a, b)
        """
    )


def test_a_scratch_block_needs_its_authors_word():
    with pytest.raises(pytk.CompileError, match="OVERLAP_SAFE"):
        pytk.load_kernel(EXAMPLE + WITH_SCRATCH, "with_scratch<false>", SIGNATURE, driver="overlap")
    kernel = pytk.load_kernel(EXAMPLE + WITH_SCRATCH, "with_scratch<true>", SIGNATURE, driver="overlap")
    assert "overlap_kernel" in kernel.log


def test_an_unknown_driver_is_refused():
    with pytest.raises(ValueError, match="driver must be 'thunderkittens' or 'overlap'; got 'fast'"):
        pytk.load_kernel(EXAMPLE, "matmul", SIGNATURE, driver="fast")
