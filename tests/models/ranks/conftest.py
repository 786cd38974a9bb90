"""The files here run under torchrun, on every rank at once. test_parallel.py starts them."""

import os
from datetime import timedelta
from pathlib import Path

import pytest
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh


@pytest.fixture(scope="session")
def device():
    return os.environ["PYTK_TEST_DEVICE"]


@pytest.fixture(scope="session")
def mesh(device):
    # A rank whose peer has failed must not wait for half an hour.
    dist.init_process_group("nccl" if device == "cuda" else "gloo", timeout=timedelta(seconds=60))
    yield init_device_mesh(device, (dist.get_world_size(),))
    dist.destroy_process_group()


@pytest.fixture
def folder(mesh, tmp_path):
    """The same on every rank."""
    dist.broadcast_object_list(names := [str(tmp_path)])
    return Path(names[0])
