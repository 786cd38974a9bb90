"""Trains a small transformer on bytes of text, in bf16 and under each FP8 recipe, and plots the losses.

Every run has the same first weights and the same batches. It needs matplotlib, and is slow on a CPU.
"""

import argparse
import math
import sysconfig
from pathlib import Path
from typing import Any

import torch
from matplotlib.figure import Figure
from torch import nn
from torch.nn import functional
from tqdm import trange

import pytk

RECIPES = ["tensor", "row", "block"]
HEAD_SIZE = 64


class Block(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.first_norm, self.second_norm = nn.RMSNorm(width), nn.RMSNorm(width)
        self.qkv, self.out = nn.Linear(width, 3 * width, False), nn.Linear(width, width, False)
        self.gate_up, self.down = nn.Linear(width, 6 * width, False), nn.Linear(3 * width, width, False)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        q, k, v = self.qkv(self.first_norm(x)).unflatten(2, (3, -1, HEAD_SIZE)).permute(2, 0, 3, 1, 4)
        attended = functional.scaled_dot_product_attention(q, k, v, is_causal=True)
        x = x + self.out(attended.transpose(1, 2).flatten(2))
        gate, up = self.gate_up(self.second_norm(x)).chunk(2, -1)
        return x + self.down(functional.silu(gate) * up)


class Transformer(nn.Module):
    def __init__(self, width: int, layers: int, length: int) -> None:
        super().__init__()
        self.embedding, self.positions = nn.Embedding(256, width), nn.Parameter(torch.randn(length, width))
        self.blocks = nn.Sequential(*(Block(width) for _ in range(layers)))
        self.norm, self.head = nn.RMSNorm(width), nn.Linear(width, 256)

    def forward(self, windows: torch.Tensor) -> torch.Tensor:
        """The loss of guessing each byte of a window from those before it."""
        with torch.autocast(windows.device.type, torch.bfloat16):
            x = self.blocks(0.1 * (self.embedding(windows[:, :-1].long()) + self.positions))
            logits = self.head(self.norm(x))
        return functional.cross_entropy(logits.flatten(0, 1).float(), windows[:, 1:].flatten().long())


def train(
    recipe: str, windows: torch.Tensor, held_out: torch.Tensor, given: Any
) -> tuple[torch.Tensor, float]:
    """The loss of each step, and at the end that of the text that it has not seen."""
    torch.manual_seed(given.seed)
    model = Transformer(given.width, given.layers, given.length).to(windows.device)
    if recipe != "bf16":
        pytk.train.convert(model, recipe, skip="head")
    optimizer = torch.optim.AdamW(model.parameters(), 1e-3, (0.9, 0.95), weight_decay=0.1, fused=True)
    schedule = torch.optim.lr_scheduler.LambdaLR(
        optimizer, lambda step: min((step + 1) / 50, 0.5 + 0.5 * math.cos(math.pi * step / given.steps))
    )
    batches, losses = torch.randint(len(windows), (given.steps, given.batch)).to(windows.device), []
    for step in trange(given.steps, desc=recipe):
        (loss := model(windows[batches[step]])).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
        losses.append(loss.detach())
    with torch.no_grad():
        total = sum(float(model(batch)) * len(batch) for batch in held_out.split(given.batch))
    return torch.stack(losses).cpu(), total / len(held_out)


def main(argv: list[str] | None = None) -> dict[str, float]:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", nargs="*", type=Path, help="files; by default, Python's manual and library")
    parser.add_argument("--recipes", nargs="+", choices=RECIPES, default=RECIPES)
    parser.add_argument("--plot", type=Path, default=Path("losses.png"))
    for name, default in {
        "steps": 1000,
        "batch": 32,
        "length": 256,
        "width": 512,
        "layers": 4,
        "seed": 0,
    }.items():
        parser.add_argument(f"--{name}", type=int, default=default, help="default: %(default)s")
    given = parser.parse_args(argv)

    library = Path(sysconfig.get_path("stdlib"))
    files = given.text or [library / "pydoc_data/topics.py", *sorted(library.glob("*.py"))]
    text = bytearray(b"\n".join(file.read_bytes() for file in files))
    if len(text) < 40 * (given.length + 1) or given.width % HEAD_SIZE or given.steps < 1:
        parser.error(f"it needs a step or more, 40 windows of text, and a width that {HEAD_SIZE} divides")
    data = torch.frombuffer(text, dtype=torch.uint8).to("cuda" if torch.cuda.is_available() else "cpu")
    windows = data.unfold(0, given.length + 1, given.length + 1)
    is_held_out = torch.arange(len(windows), device=data.device) % 20 == 0

    axes, scores = (figure := Figure(figsize=(7, 3.5), layout="constrained")).subplots(), {}
    for recipe in ["bf16", *given.recipes]:
        losses, scores[recipe] = train(recipe, windows[~is_held_out], windows[is_held_out], given)
        label = f"{recipe}: held-out loss {scores[recipe]:.4f} ({scores[recipe] / scores['bf16'] - 1:+.2%})"
        print(label, flush=True)
        span = min(20, given.steps)
        axes.plot(range(span, given.steps + 1), losses.unfold(0, span, 1).mean(1), label=label, linewidth=1)
    axes.set(xlabel="step", ylabel="training loss, nats a byte (running mean)")
    axes.legend()
    figure.savefig(given.plot, dpi=100)
    return scores


if __name__ == "__main__":
    main()
