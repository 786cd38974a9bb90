"""Programs from torch.export hold pytk's ops, so each release must run those of every earlier one."""

import oracle
import pytest
import torch
from inputs import E4M3, ROOT, powers_of_two, ternary
from nvfp4_oracle import Operand

import pytk

CONSTANT = Operand(torch.arange(16 * 32).view(16, 32).byte(), (torch.arange(16 * 4).view(16, 4) % 3).to(E4M3))


class Calls(torch.nn.Module):
    """What tests/stored/exported_v*.pt2 were made from."""

    def __init__(self):
        super().__init__()
        self.prepacked = pytk.pack_nvfp4(*CONSTANT)

    def forward(self, x, w, scale, bias, stack, offsets, half, codes, scales, packed, packed_scales):
        out = torch.empty(8, 16)
        pytk.fp8_gemm(x, w, out, x_scale=0.5, w_scale=scale, bias=bias, out_scale=2.0)
        wide = {"out_dtype": torch.float32}
        return (
            out,
            pytk.grouped_gemm(x, stack, offsets, **wide),
            pytk.nvfp4_gemm(half, self.prepacked, global_scale=scale, bias=bias, **wide),
            pytk.nvfp4_gemm(packed, codes, x_scale=packed_scales, w_scale=scales, global_scale=0.25, **wide),
            pytk.nvfp4_gemv(codes, half[0], a_scale=scales, **wide),
        )


def arguments():
    cpu = {"device": "cpu"}
    return (
        *(ternary(rows, 64, **cpu, dtype=E4M3) for rows in (8, 16)),
        *(powers_of_two(*shape, **cpu) for shape in ((16, 1), (16,))),
        ternary(2, 16, 64, **cpu),
        torch.tensor([3, 8], dtype=torch.int32),
        ternary(8, 64, **cpu, dtype=torch.bfloat16),
        *Operand.random(16, 64, **cpu),
        *Operand.random(8, 64, **cpu),
    )


class Steps(torch.nn.Module):
    """What tests/stored/exported_steps_v1.pt2 was made from."""

    def forward(self, x, weight, w, bias, residual):
        return (
            pytk.linear(x, w, bias, activation="swiglu", residual=residual, out_granularity="row"),
            pytk.rms_norm_quantize(x, weight, 0.5, torch.int8, "group", residual=x),
            pytk.quantize(x, torch.int8, scale=weight[:1])[0],
        )


def step_arguments():
    return tuple(torch.randn(shape).bfloat16() for shape in ((8, 64), (64,), (32, 64), (32,), (8, 16)))


def test_a_stored_program_of_steps_runs():
    program, given = torch.export.load(ROOT / "tests/stored/exported_steps_v1.pt2"), step_arguments()
    assert all(f"pytk.{op}" in str(program.graph) for op in ("linear_steps", "rms_norm", "quantize_static"))
    torch.testing.assert_close(program.module()(*given), Steps()(*given), rtol=0, atol=0)


@pytest.mark.parametrize(("version", "op"), [(1, "pytk.gemm"), (2, "pytk.matmul")])
def test_a_stored_program_runs(version, op):
    program = torch.export.load(ROOT / f"tests/stored/exported_v{version}.pt2")
    assert op in str(program.graph)
    x, w, scale, bias, stack, offsets, half, *coded = given = arguments()
    weights, packed = Operand(*coded[:2]).values(), Operand(*coded[2:]).values()
    dense, grouped, prepacked, both, vector = program.module()(*given)
    oracle.assert_exact(dense, x, w, x_scale=0.5, w_scale=scale, bias=bias, out_scale=2.0)
    assert grouped.tolist() == oracle.grouped_gemm(x, stack, offsets.tolist()).tolist()
    oracle.assert_exact(prepacked, half, CONSTANT.values(), w_scale=scale, bias=bias)
    oracle.assert_exact(both, packed, weights, w_scale=0.25)
    oracle.assert_exact(vector[None], half[:1], weights)
