"""Seeded inputs, and outputs inside guard bands."""

import math
import subprocess
import sys
import textwrap
from pathlib import Path

import torch

from pytk._bench.peers import rows_side_by_side

E4M3, E5M2 = torch.float8_e4m3fn, torch.float8_e5m2
OUT_TYPES = [torch.float32, torch.bfloat16, torch.float16, E4M3, E5M2]
SCALE_TYPES = [torch.float32, torch.bfloat16, torch.float16]
ROOT = Path(__file__).parent.parent


def ternary(*shape, device, dtype=E4M3):
    """Values from {-1, 0, 1}, whose sums are exact."""
    return torch.randint(-1, 2, shape).to(dtype).to(device)


def normal(*shape, device, dtype=E4M3):
    drawn = torch.randint(-128, 128, shape) if dtype == torch.int8 else torch.randn(shape)
    return drawn.to(dtype).to(device)


def full(value, *shape, device, dtype=E4M3):
    return torch.full(shape, float(value)).to(dtype).to(device)


def powers_of_two(*shape, device, dtype=torch.float32):
    """Varied scales that keep results exact. Constant ones would hide a wrong index."""
    return (2.0 ** torch.randint(-3, 3, shape)).to(dtype).to(device)


def make_scale(operand, kind, dtype=torch.float32):
    *leading, rows, k = operand.shape
    groups, blocks = math.ceil(k / 128), math.ceil(rows / 128)
    last = {"matrix": (1, 1), "row": (rows, 1), "group": (rows, groups), "block": (blocks, groups)}
    return powers_of_two(
        *(() if kind == "tensor" else (*leading, *last[kind])), device=operand.device, dtype=dtype
    )


def side_by_side(scale):
    """Group scales as TMA takes them. Reading their padding would show."""
    return rows_side_by_side(scale, padding=math.nan)


def bits(tensor):
    return tensor.clone(memory_format=torch.contiguous_format).view(torch.uint8).cpu()


class Guarded:
    """An output of NaN (-1 for integers) inside a larger buffer, which must stay as it was."""

    def __init__(self, *shape, device, dtype=torch.float32, offset=0, pitch=None):
        rows, cols = math.prod(shape[:-1]), shape[-1]
        pitch = pitch or (cols + 31) // 16 * 16
        strides = [pitch * math.prod(shape[dim + 1 : -1]) for dim in range(len(shape) - 1)] + [1]
        self._view = (shape, strides, 16 * pitch + offset)
        size = ((rows + 32) * pitch + offset) * dtype.itemsize
        self._buffer = torch.full((size,), 255, dtype=torch.uint8, device=device).view(dtype)
        self.out = self._buffer.as_strided(*self._view)

    def assert_untouched_outside(self):
        as_integers = {1: torch.int8, 2: torch.int16, 4: torch.int32}[self._buffer.element_size()]
        outside = self._buffer.view(as_integers).clone()
        outside.as_strided(*self._view).fill_(-1)
        assert bool((outside == -1).all()), f"{int((outside != -1).sum())} elements outside out were written"


def run_python(code, *, prefix=(), env=None):
    """Runs code in a fresh process, which can import these helpers."""
    head = f"import sys; sys.path.insert(0, {str(ROOT / 'tests')!r})\n"
    command = [*prefix, sys.executable, "-c", head + textwrap.dedent(code)]
    return subprocess.run(command, capture_output=True, text=True, timeout=600, env=env)


def assert_runs(code, **options):
    result = run_python(code, **options)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout
