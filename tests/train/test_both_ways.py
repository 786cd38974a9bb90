"""The quantiser that writes both orientations, bit for bit."""

import itertools

import numpy as np
import oracle
import pytest
import torch
from inputs import E4M3, E5M2
from train_oracle import WIDE_TYPES, uneven

from pytk._ops.both_ways import Quantized, largest_behind, quantize_both_ways

every_granularity = pytest.mark.parametrize("granularity", ["tensor", "row", "group", "block"])


def assert_quantized(data, scale, matrix, granularity):
    codes, scales = oracle.quantize(matrix, data.dtype, granularity)
    np.testing.assert_array_equal(oracle.values(data), codes, strict=True)
    np.testing.assert_array_equal(oracle.values(scale), np.broadcast_to(scales, scale.shape))


@every_granularity
@pytest.mark.parametrize("wide", WIDE_TYPES)
def test_each_orientation_is_quantizes(granularity, wide, device):
    for shape, narrow in ((1, 1), E4M3), ((300, 264), E5M2), ((129, 131), E4M3), ((3, 130, 256), E4M3):
        t = uneven(*shape, device=device, dtype=wide)
        for view, wanted in itertools.product(
            (t, t.mT, t[..., ::2]), ((True, True), (True, False), (False, True))
        ):
            sides = quantize_both_ways(view, narrow, granularity, *wanted)
            assert [side is not None for side in sides] == list(wanted)
            for side, turned in zip(sides, (view, view.mT), strict=True):
                for index in itertools.product(*map(range, shape[:-2])) if side else ():
                    assert_quantized(side.data[index], side.scale[index], turned[index], granularity)


@every_granularity
def test_zeros_extremes_and_values_that_are_no_numbers(granularity, device):
    for special in 0, 1e-44, 1e-30, 3e38, float("inf"), float("nan"):
        t = uneven(260, 260, device=device, dtype=torch.float32)
        t[:128, :128] = 0
        t[5, 7] = -special
        for side, turned in zip(quantize_both_ways(t, E4M3, granularity, True, True), (t, t.T), strict=True):
            assert_quantized(*side, turned, granularity)


@pytest.mark.parametrize("granularity", ["tensor", "row", "group"])
@pytest.mark.parametrize("ends", [[200, 200, 300], [0, 128, 129, 384, 500], list(range(1, 300))], ids=len)
def test_groups_start_slabs_of_their_own_and_share_no_scale(granularity, ends, device):
    t = uneven(500, 136, device=device)
    t[ends[-1] :] = torch.nan
    offsets = torch.tensor(ends, dtype=torch.int32, device=device)
    rows, (data, scale) = quantize_both_ways(t, E4M3, granularity, True, True, offsets)
    assert data.shape == (136, 128 * (len(ends) + 4))
    rest = data.view(torch.uint8).clone()
    for group, (begin, end) in enumerate(itertools.pairwise([0, *ends])):
        first, count = begin // 128 + group, -(-(end - begin) // 128)
        k = slice(128 * first, 128 * first + end - begin)
        if count:
            assert_quantized(rows.data[begin:end], rows.scale[begin:end], t[begin:end], granularity)
            own = scale[:, first : first + count] if granularity == "group" else scale[group]
            assert_quantized(data[:, k], own, t[begin:end].T, granularity)
        assert bool((scale[:, first] if granularity == "group" else scale[group]).isfinite().all())
        rest[:, k] = 0
    assert not rest.any()


def test_every_tensor_scale_comes_back_from_the_largest_behind_it():
    """Each of fp32's fractions, in the top binade, and the magnitudes that give the smallest scale."""
    fractions = torch.arange(2**23, dtype=torch.int32)
    largest = torch.cat([fractions + (254 << 23), fractions[::999] + (9 << 23), fractions[:9]]).view(
        torch.float32
    )

    def scale_of(largest):
        return (largest.double() / 448).float().clamp(min=2**-126)

    again = largest_behind(Quantized(torch.empty(0, dtype=E4M3), scale_of(largest)))
    assert torch.equal(scale_of(again), scale_of(largest))


@pytest.mark.parametrize("wide", WIDE_TYPES)
@pytest.mark.parametrize("special", [0, 1e-44, 6e4, float("inf"), float("nan")])
def test_columns_from_the_scale_that_the_rows_found(special, wide, device):
    t = uneven(3, 130, 264, device=device, dtype=wide)
    t[1] = 0
    t[1, 5, 7] = -special
    for view in t, t.mT, t[2]:
        largest = largest_behind(quantize_both_ways(view, E4M3, "tensor", True, False)[0])
        data, scale = quantize_both_ways(view, E4M3, "tensor", False, True, None, largest)[1]
        for index in np.ndindex(view.shape[:-2]):
            assert_quantized(data[index], scale[index], view[index].T, "tensor")


def test_the_ops_agree_with_their_fakes(device):
    t, ends = uneven(131, 70, device=device), torch.tensor([9, 100], dtype=torch.int32, device=device)
    checks = "test_faketensor", "test_aot_dispatch_dynamic"
    for granularity, groups in itertools.product(("row", "group"), (None, ends)):
        arguments = t, E4M3, granularity, True, True, groups, None
        torch.library.opcheck(torch.ops.pytk.quantize_both_ways, arguments, test_utils=checks[0])
    operands = [*quantize_both_ways(t, E4M3, "group", False, True, ends)[1]] * 2
    torch.library.opcheck(
        torch.ops.pytk.grouped_weight_gradient, (operands, ends, t.dtype), test_utils=checks
    )
