"""The GEMM's parts in new combinations: those that mean something work, and the rest do not compile."""

import functools
from pathlib import Path

import numpy as np
import oracle
import pytest
import torch
from every_kernel import configs, run_forced
from inputs import E4M3, ROOT, Guarded, make_scale, powers_of_two, side_by_side, ternary
from nvfp4_oracle import Operand

import pytk
from pytk._custom.gemms import Gemms

pytestmark = [pytest.mark.nvcc, pytest.mark.filterwarnings("error::pytk.KernelWarning")]
load = functools.cache(Gemms)
SWIGLU, MULTIPLY = ROOT / "examples/grouped_swiglu.cu", ROOT / "examples/multiply_step.cu"
COMBINATIONS = Path(__file__).with_name("combinations.cu")
# Groups that are empty, of one row, within a tile and over several. Rows after the last belong to none.
ENDS, ROWS = [0, 1, 30, 30, 331, 600, 617], 650


def silu(x):
    return x * (1 + np.tanh(x / 2)) / 2


def offsets(ends, device):
    return torch.tensor(ends, dtype=torch.int32, device=device)


def check_every_config(call, exact, written=None):
    """Without a GPU it only plans. It returns the tiles. Rows from `written` on must be left alone."""
    if not call["x"].is_cuda:
        return {config.tile[:2] for config in configs(call)}
    tiles = set()
    for dtype, rtol in (torch.float32, 1e-5), (torch.bfloat16, 2**-8):
        # With few SMs, each block takes many tiles.
        for limited in (call | {"out_dtype": dtype, "max_sms": sms} for sms in (None, 6)):
            for config in configs(limited):
                guarded = Guarded(*exact.shape, device="cuda", dtype=dtype)
                found = oracle.values(run_forced(limited | {"out": guarded.out}, config))
                np.testing.assert_allclose(found[:written], exact[:written], rtol, 1e-6, err_msg=config.name)
                assert written is None or np.isnan(found[written:]).all()
                guarded.assert_untouched_outside()
                tiles.add(config.tile[:2])
    return tiles


def placed(call, device):
    """A JIT unit has no plain path, so on the CPU its calls are planned on meta tensors."""
    to = "meta" if device == "cpu" else device

    def moved(tensor):
        return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device=to).copy_(tensor)

    return {keyword: moved(v) if isinstance(v, torch.Tensor) else v for keyword, v in call.items()}


@pytest.mark.parametrize(("ends", "rows", "half", "k"), [(ENDS, ROWS, 448, 1104), ([9, 50], 50, 128, 4096)])
def test_grouped_block_scaled_swiglu_in_one_kernel(ends, rows, half, k, device):
    x, w = ternary(rows, k, device="cpu"), ternary(len(ends), 2 * half, k, device="cpu")
    scales = {"x_scale": side_by_side(make_scale(x, "group") / 8), "w_scale": make_scale(w, "block")}
    gate, up = np.split(oracle.grouped_gemm(x, w, ends, **scales), 2, -1)
    call = placed(load(SWIGLU).call(x, w, **scales, offsets=offsets(ends, "cpu"), gated=True), device)
    assert check_every_config(call, silu(gate) * up, ends[-1]) == {(128, 128), (128, 192), (32, 64)}
    if device == "cuda":
        allocated = load(SWIGLU)(**{k: v for k, v in call.items() if k != "unit"}, out_dtype=torch.float32)
        np.testing.assert_allclose(oracle.values(allocated), silu(gate) * up, 1e-5, 1e-6)


@pytest.mark.parametrize("grouped", [False, True])
def test_the_example_of_a_new_step(grouped, device):
    half = {"device": "cpu", "dtype": torch.bfloat16}
    x, w = ternary(ROWS, 328, **half), ternary(*[len(ENDS)] * grouped, 203, 328, **half)
    c = powers_of_two(203, ROWS, **half).T
    sums = oracle.grouped_gemm(x, w, ENDS) if grouped else oracle.gemm(x, w)[0]
    call = load(MULTIPLY).call(x, w, addend=c, offsets=offsets(ENDS, "cpu") if grouped else None)
    tiles = check_every_config(
        placed(call, device), silu(sums) * oracle.values(c), ENDS[-1] if grouped else None
    )
    assert tiles == {(128, 128), (16, 64)}


def test_a_loaders_helper_runs_beside_the_main_loops(device):
    x, w = ternary(ROWS, 1104, device="cpu"), ternary(len(ENDS), 203, 1104, device="cpu")
    scales = {"x_scale": make_scale(x, "group"), "w_scale": make_scale(w, "block")}
    call = load(COMBINATIONS).call(x, w, **scales, offsets=offsets(ENDS, "cpu"))
    exact = oracle.grouped_gemm(x, w, ENDS, **scales)
    assert check_every_config(placed(call, device), exact, ENDS[-1]) == {(128, 64)}


def test_a_decoded_weight_takes_groups_and_a_plans_steps(device):
    x, w = (
        ternary(ROWS, 512, device="cpu", dtype=torch.bfloat16),
        Operand.random(len(ENDS), 203, 512, device="cpu"),
    )
    c, bias = powers_of_two(ROWS, 203, device="cpu"), powers_of_two(len(ENDS), 203, device="cpu")
    call = load(COMBINATIONS).call(
        x,
        w.codes,
        w_scale=w.scale,
        w_format="nvfp4",
        offsets=offsets(ENDS, "cpu"),
        bias=bias,
        addend=c,
        beta=-2.0,
    )
    exact = np.maximum(oracle.grouped_gemm(x, w.values(), ENDS, bias=bias) - 2 * oracle.values(c), 0)
    assert check_every_config(placed(call, device), exact, ENDS[-1]) == {(48, 128)}


def meta(*shape, dtype=torch.bfloat16):
    return torch.empty(shape, dtype=dtype, device="meta")


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"addend": None}, "bfloat16 out$"),
        ({"addend": meta(8, 16, dtype=torch.float32)}, "the addend is float32"),
        ({"bias": meta(16)}, "bias"),
        ({"beta": 2.0}, "alpha or beta"),
        ({"x_scale": 2.0}, "scales"),
        ({"gated": True}, "a gate"),
        ({"out_dtype": torch.int8}, "int8 out"),
        ({"x": meta(8, 32, dtype=E4M3), "w": meta(16, 32, dtype=E4M3)}, "float8_e4m3fn x"),
    ],
)
def test_a_kernel_serves_only_the_calls_that_its_parts_do_in_full(changes, message):
    call = load(MULTIPLY).call(meta(8, 32), meta(16, 32), addend=meta(8, 16))
    assert configs(call)
    with pytest.raises(TypeError, match=f"no kernel serves this call: .*{message}"):
        pytk._C._CheckedGemm(call | changes).choice()


def test_a_units_call_never_takes_a_path_that_would_leave_its_steps_out():
    x = torch.ones(8, 32, dtype=torch.bfloat16)
    with pytest.raises(ValueError, match="only on a Hopper GPU"):
        load(MULTIPLY)(x, x, addend=x[:, :8])
    with pytest.raises(RuntimeError, match="cannot be traced or differentiated"):
        load(MULTIPLY)(meta(8, 32).requires_grad_(), meta(8, 32), addend=meta(8, 8))
    with pytest.raises(TypeError, match="no built-in kernel takes addend"):
        pytk._C._gemm(x=x, w=x, addend=x[:, :8])
    with pytest.raises(TypeError, match="no argument 'adend'"):
        load(MULTIPLY)(x, x, adend=x)


HEAD = """
#include <pytk/formats/nvfp4/w_loader.cuh>
#include <pytk/gemm/parts.cuh>
using namespace pytk;
struct Same { __device__ float operator()(float x, float = 0) const { return x; } };
template <int M, bool Swapped = false, WOrder Order = WOrder::k_major>
using half_tile = Tile<TileShape{DType::bf16, DType::bf16, M, 128, 3, 2, Swapped, Order}>;
template <class T, class X = TmaXLoader<T>, class W = TmaWLoader<T>, class M = DirectMainloop<T>>
using gemm = gemm_template<T, DenseScheduler<T>, X, W, M, Epilogue<T, Store<T, 1>>>;
using plain = half_tile<64>;
using swapped = half_tile<64, true>;
using gated = half_tile<64, false, WOrder::gate_up>;
"""
MEANINGLESS = {
    "PromotedMainloop<plain>": "only FP8 sums are promoted",
    "Epilogue<plain, Scale<plain>>": "must end with a step that stores",
    "Epilogue<gated, Store<gated, 1>>": "a gated tile needs one Gate",
    "Gate<plain, Same>": "a Gate needs a tile whose w_order is gate_up",
    "Epilogue<plain, Scale<plain>, Scale<plain>, Store<plain, 1>>": "two steps have the same parameters",
    "gemm<swapped, TmaXLoader<swapped>, nvfp4::WLoader<swapped>>": "must take operand a from where",
    "gemm<plain, TmaXLoader<plain>, nvfp4::WLoader<plain>, RegisterMainloop<plain>>": "needs a swapped tile",
    "gemm<swapped, TmaXLoader<swapped, KOrder::by_words>>": "K in the same order",
    "SplitK<DenseScheduler<half_tile<320, true>>>": "cannot split K",
    "gemm<plain, TmaWLoader<plain>>": "constraint",
}


def test_meaningless_combinations_do_not_compile(tmp_path):
    source = tmp_path / "meaningless.cu"
    source.write_text(HEAD + "".join(f"static_assert(sizeof({kind}) > 0);\n" for kind in MEANINGLESS))
    with pytest.raises(pytk.CompileError) as failure:
        Gemms(source)
    assert [reason for reason in MEANINGLESS.values() if reason not in failure.value.log] == []
