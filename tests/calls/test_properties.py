import pytest
from random_calls import check_random_call


@pytest.mark.parametrize("seed", range(200))
def test_random_call(device, seed):
    check_random_call(seed, device, limit=1100 if device == "cuda" else 300)
