"""A quantised mixture of experts over several ranks: torchrun --nproc-per-node 2 examples/expert_parallel.py

Each rank has its own tokens and a share of the experts. It uses a GPU for each rank if there are enough, and
otherwise the CPU.
"""

import os

import torch
import torch.distributed as dist
import transformers
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Shard
from torch.distributed.tensor.parallel import parallelize_module

import pytk
from pytk.nn.parallel import ExpertParallel


def main() -> None:
    device = "cuda" if torch.cuda.device_count() >= int(os.environ["LOCAL_WORLD_SIZE"]) else "cpu"
    if device == "cuda":
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group("nccl" if device == "cuda" else "gloo")
    mesh = init_device_mesh(device, (dist.get_world_size(),))

    torch.manual_seed(0)
    config = transformers.Qwen3MoeConfig(
        vocab_size=256, hidden_size=256, moe_intermediate_size=128, num_hidden_layers=1, num_experts=16
    )
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).to(device)
    pytk.quantize_model(model, "fp8-block", progress=False)

    torch.manual_seed(dist.get_rank())
    tokens = torch.randint(256, (2, 32)).to(device)
    with torch.no_grad():
        whole = model(tokens).logits.float()
        parallelize_module(
            model, mesh, {"model.layers.*.mlp.experts": ExpertParallel(input_layouts=Shard(0))}
        )
        difference = (model(tokens).logits - whole).norm() / whole.norm()
    own = len(model.model.layers[0].mlp.experts.down_proj)
    print(
        f"rank {dist.get_rank()} on {device}, with {own} experts: {difference:.1e} from the unsharded result"
    )
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
