import pytest
from soak import check_seed


@pytest.mark.parametrize("seed", range(400))
def test_random_call(device, seed):
    check_seed(seed, device)
