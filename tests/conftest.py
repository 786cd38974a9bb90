import os
from pathlib import Path

import pytest

# The workers fill the cores already, and threads that wait for each other's turn triple some tests' time.
# torch and NumPy read this as they load.
if "PYTEST_XDIST_WORKER" in os.environ:
    os.environ.setdefault("OMP_NUM_THREADS", "1")

import torch

from pytk._build.toolchain import find_nvcc

# Compiled kernels stay out of the user's own cache, and still serve the next run.
os.environ.setdefault("PYTK_CACHE_DIR", str(Path(__file__).parent.parent / "build/test-cache"))


def pytest_collection_modifyitems(items):
    has_hopper = torch.cuda.is_available() and torch.cuda.get_device_capability() == (9, 0)
    missing = {
        "gpu": None if has_hopper else "needs a Hopper GPU (H100 or H200), and this machine has none",
        "nvcc": None if find_nvcc() else "needs nvcc, and this machine has none",
    }
    for item in items:
        for marker, reason in missing.items():
            if reason and item.get_closest_marker(marker):
                item.add_marker(pytest.mark.skip(reason=reason))


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    """Runs a test on the plain-torch path and on the kernels."""
    return request.param


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)
