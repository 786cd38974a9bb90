"""Quantising to NVFP4, its layouts of scales, and prepacked weights as they are stored."""

import copy
import io
import itertools
from pathlib import Path

import numpy as np
import nvfp4_oracle
import oracle
import pytest
import torch
from inputs import E4M3, SCALE_TYPES, bits, powers_of_two, ternary
from nvfp4_oracle import Operand, blocked

import pytk

STORED = Path(__file__).parent.parent / "stored"


def assert_quantized_like_the_oracle(t):
    data, scale, global_scale = pytk.quantize_nvfp4(t)
    values, scales, overall = nvfp4_oracle.quantize(t)
    assert (data.dtype, scale.dtype, global_scale.dtype, global_scale.shape) == (
        torch.uint8,
        E4M3,
        torch.float32,
        (),
    )
    assert global_scale.item() == overall
    np.testing.assert_array_equal(oracle.values(scale), scales, strict=True)
    np.testing.assert_array_equal(nvfp4_oracle.decode(data, torch.ones(scale.shape)), values, strict=True)
    assert torch.equal(bits(data), bits(pytk.quantize_nvfp4(t.cpu())[0]))


@pytest.mark.parametrize("dtype", SCALE_TYPES, ids=str)
@pytest.mark.parametrize("shape", [(16,), (37, 528), (3, 17, 1040), (2100, 32)], ids=str)
def test_quantize(device, shape, dtype):
    t = torch.randn(shape) * 2.0 ** torch.randint(-20, 4, (*shape[:-1], 1))
    assert_quantized_like_the_oracle(t.to(device, dtype))


@pytest.mark.parametrize("size", [0, 1e-44, 1e-36, 3e38])
def test_quantize_extremes_and_views(device, size):
    t = (torch.rand(49, 64) * size).to(device)
    t[:, 5] = 0
    assert_quantized_like_the_oracle(t[1:].T)
    assert bool(pytk.dequantize_nvfp4(*pytk.quantize_nvfp4(t)).isfinite().all())


def test_ties_go_to_the_even_code(device):
    ties = [0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5, 6]
    t = 448 * torch.tensor(ties + [-tie for tie in ties], device=device)
    data, scale, global_scale = pytk.quantize_nvfp4(t)
    assert (scale.float().item(), global_scale.item()) == (448, 1)
    assert data.tolist() == [0x20, 0x42, 0x64, 0x76, 0xA8, 0xCA, 0xEC, 0xFE]


@pytest.mark.parametrize("poison", [torch.nan, torch.inf, -torch.inf])
def test_a_value_that_is_not_finite_makes_the_global_scale_nan(device, poison):
    t = torch.randn(40, 64, device=device)
    t[33, 9] = poison
    data, scale, global_scale = pytk.quantize_nvfp4(t)
    assert global_scale.isnan() and not data.any() and bool((scale.float() == 1).all())


@pytest.mark.parametrize("dtype", SCALE_TYPES, ids=str)
def test_dequantize_every_code_with_every_scale(device, dtype):
    codes = torch.arange(256, dtype=torch.uint8, device=device).repeat(256, 1)
    scale = codes.T[:, :32].contiguous().view(E4M3)
    for factor in (None, np.float32(0.3), torch.rand(256, device=device).bfloat16()):
        column = 1 if factor is None else oracle.values(factor).reshape(-1, 1)
        exact = oracle.rounded(nvfp4_oracle.decode(codes, scale) * column, torch.float32)
        for data, given in itertools.product(
            (codes, codes.view(torch.float4_e2m1fn_x2)), (scale, blocked(scale))
        ):
            out = pytk.dequantize_nvfp4(data, given, factor, dtype)
            np.testing.assert_array_equal(oracle.values(out), oracle.rounded(exact, dtype), strict=True)


def test_dequantize_views_and_batches(device):
    w, factor = Operand.random(3, 5, 96, device=device), powers_of_two(3, 1, 1, device=device)
    shifted = torch.nn.functional.pad(w.codes, (1, 0))[..., 1:]
    out = pytk.dequantize_nvfp4(shifted, w.scale.mT.contiguous().mT, factor)
    assert torch.equal(out.cpu().double(), w.values() * factor.cpu())
    assert pytk.dequantize_nvfp4(*pytk.quantize_nvfp4(out[:0])).shape == (0, 5, 96)


@pytest.mark.parametrize("shape", [(1, 1), (128, 4), (129, 5), (2, 300, 29), (0, 4), (5, 0)], ids=str)
def test_the_blocked_layout(device, shape):
    scale = torch.randint(256, shape, dtype=torch.uint8).view(E4M3).to(device)
    assert torch.equal(bits(pytk.to_blocked_scales(scale)), bits(blocked(scale)))
    for flat in blocked(scale, 0x7F), blocked(scale).flatten():
        assert torch.equal(bits(pytk.from_blocked_scales(flat, scale.shape)), bits(scale))


@pytest.mark.parametrize("shape", [(1, 16), (33, 208), (2, 16, 64)], ids=str)
def test_packing_loses_nothing(device, shape):
    w = Operand.random(*shape, device=device)
    for scale in w.scale, blocked(w.scale, 0x7F):
        packed = pytk.pack_nvfp4(w.codes, scale)
        assert packed.shape == shape and packed.device == w.codes.device
        assert all(torch.equal(bits(a), bits(b)) for a, b in zip(packed.unpack(), w, strict=True))


def stored_weights():
    """What stored/nvfp4_v1.pt holds."""
    codes = (torch.arange(20 * 40) * 37 % 251).to(torch.uint8).view(20, 40)
    return Operand(codes, (torch.arange(20 * 5) % 24 + 48).to(torch.uint8).view(20, 5).view(E4M3))


def test_weights_stored_in_version_1_open(device):
    w, x = stored_weights(), ternary(3, 80, device=device, dtype=torch.bfloat16)
    stored = torch.load(STORED / "nvfp4_v1.pt", map_location=device)
    for packed in stored["object"], pytk.PackedNvfp4(stored["state_dict"]):
        oracle.assert_exact(pytk.nvfp4_gemm(x, packed), x, w.values())


def test_packed_weights_survive_saving_copying_and_moving(device):
    w, file = stored_weights(), io.BytesIO()
    torch.save(pytk.pack_nvfp4(*w), file)
    loaded, planned = (
        torch.load(io.BytesIO(file.getvalue()), map_location=place) for place in ("cpu", "meta")
    )
    assert planned.shape == (20, 80) and planned.device.type == "meta"
    assert torch.equal(copy.deepcopy(loaded).to(device).unpack()[0].cpu(), w.codes)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"header": torch.tensor([2, 20, 80])}, "version 2.*upgrade"),
        ({"header": torch.tensor([1, 20])}, "damaged"),
        ({"header": torch.tensor([1, 40, 80])}, "N = 40"),
        ({"scales": torch.zeros(2, 64, dtype=E4M3)}, "scales.* has shape"),
    ],
)
def test_a_later_or_damaged_state_is_refused(change, message):
    with pytest.raises(ValueError, match=message):
        pytk.PackedNvfp4(pytk.pack_nvfp4(*stored_weights()).state_dict() | change)


def test_misuse():
    codes, scale = stored_weights()
    for error, message, call in [
        (ValueError, "K = 24.*group of 16", lambda: pytk.quantize_nvfp4(torch.ones(2, 24))),
        (TypeError, "t's dtype", lambda: pytk.quantize_nvfp4(codes)),
        (TypeError, "data's dtype", lambda: pytk.dequantize_nvfp4(scale, scale)),
        (ValueError, r"scale has shape \[5, 20\]", lambda: pytk.dequantize_nvfp4(codes, scale.T)),
        (ValueError, "global_scale has shape", lambda: pytk.dequantize_nvfp4(codes, scale, torch.ones(5))),
        (ValueError, r"w must be \[N, K/2\]", lambda: pytk.pack_nvfp4(codes[0], scale[0])),
        (ValueError, "blocked scales for", lambda: pytk.from_blocked_scales(scale.flatten(), (20, 5))),
    ]:
        with pytest.raises(error, match=message):
            call()


def test_the_stored_layout_is_the_documented_one():
    w = Operand.random(16, 64, device="cpu")
    state = pytk.pack_nvfp4(*w).state_dict()
    packed, plain = (
        torch.stack([codes & 15, codes >> 4], -1).flatten(-2) for codes in (state["codes"], w.codes)
    )
    for h, g, c, p, t, z in itertools.product(*map(range, (2, 8, 2, 4, 4, 2))):
        assert (
            packed[0, 128 * g + 32 * t + 16 * c + 8 * h + 4 * z + p]
            == plain[8 * h + g, 32 * c + 8 * p + 2 * t + z]
        )
        assert state["scales"][0, 8 * g + 2 * t + h].float() == w.scale[8 * h + g, t].float()
