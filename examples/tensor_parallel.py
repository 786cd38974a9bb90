"""A quantised MLP over several ranks: torchrun --nproc-per-node 2 examples/tensor_parallel.py

It uses a GPU for each rank if there are enough, and otherwise the CPU.
"""

import os

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor.parallel import parallelize_module

import pytk
from pytk.nn.parallel import ColwiseParallel, RowwiseParallel


def main() -> None:
    ranks = int(os.environ["WORLD_SIZE"])
    device = "cuda" if torch.cuda.device_count() >= int(os.environ["LOCAL_WORLD_SIZE"]) else "cpu"
    if device == "cuda":
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group("nccl" if device == "cuda" else "gloo")
    mesh = init_device_mesh(device, (ranks,))

    torch.manual_seed(0)
    hidden = 512 * ranks
    mlp = torch.nn.Sequential(torch.nn.Linear(512, hidden), torch.nn.GELU(), torch.nn.Linear(hidden, 512))
    pytk.quantize_model(mlp.to(device), "fp8-block", progress=False)
    x = torch.randn(16, 512).to(device)
    with torch.no_grad():
        whole = mlp(x)
        parallelize_module(mlp, mesh, {"0": ColwiseParallel(), "2": RowwiseParallel()})
        difference = (mlp(x) - whole).norm() / whole.norm()
    print(f"rank {dist.get_rank()} on {device}: {difference:.1e} from the unsharded result")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
