"""The oracle agrees with torch's casts, and its checks can fail."""

import numpy as np
import oracle
import pytest
import torch
from inputs import E4M3, E5M2, OUT_TYPES, Guarded, normal


@pytest.mark.parametrize("dtype", [E4M3, E5M2])
def test_decoding(dtype):
    codes = torch.arange(256, dtype=torch.uint8).view(dtype)
    np.testing.assert_array_equal(oracle.values(codes), codes.double().numpy())


@pytest.mark.parametrize("dtype", OUT_TYPES)
def test_rounding(dtype):
    numbers = torch.cat(
        [torch.randn(5000) * 2.0 ** torch.randint(-20, 6, (5000,)), torch.arange(-400, 400) / 8]
    )
    np.testing.assert_array_equal(
        oracle.rounded(numbers.double().numpy(), dtype), numbers.to(dtype).double().numpy()
    )


def test_one_wrong_element_or_one_stray_write_is_caught():
    x, w, guarded = (
        normal(20, 300, device="cpu"),
        normal(30, 300, device="cpu"),
        Guarded(20, 30, device="cpu"),
    )
    guarded.out.copy_(x.double() @ w.double().T)
    oracle.assert_close(guarded.out, x, w)
    for fault in (0.5, torch.nan):
        guarded.out[19, 29] += fault
        with pytest.raises(AssertionError, match="1 of 600"):
            oracle.assert_close(guarded.out, x, w)
    guarded.out.as_strided((31,), (1,))[30] = 0
    with pytest.raises(AssertionError, match="1 elements outside"):
        guarded.assert_untouched_outside()
