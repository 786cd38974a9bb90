"""The overlap check refuses exactly the views that share an address."""

import random

import pytest
import torch
from inputs import E4M3

import pytk


@pytest.mark.parametrize("seed", range(5))
def test_against_enumerated_addresses(seed):
    rng, outcomes = random.Random(seed), set()
    buffer, addresses = torch.zeros(400, dtype=E4M3), torch.arange(400)
    for _ in range(400):
        m, n, k = (rng.randint(1, 4) for _ in range(3))
        x, out = (((m, cols), (rng.randint(0, 24), rng.randint(0, 4)), rng.randint(0, 30)) for cols in (k, n))
        read, written = (addresses.as_strided(*view).flatten().tolist() for view in (x, out))
        arguments = (buffer.as_strided(*x), torch.zeros(n, k, dtype=E4M3), buffer.as_strided(*out))
        clash = "itself" if len(set(written)) < len(written) else "x" if set(read) & set(written) else None
        outcomes.add(clash)
        if clash:
            with pytest.raises(ValueError, match=f"out overlaps {clash}"):
                pytk.fp8_gemm(*arguments)
        else:
            pytk.fp8_gemm(*arguments)
    assert outcomes == {"itself", "x", None}
