"""The calls whose candidates are timed, and the files that hold those timings."""

import json
import re
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import torch

import pytk
import pytk._C as _C
from pytk._bench.dense import E4M3, random_matrices
from pytk._bench.grouped import uneven_sizes
from pytk._formats import VARIANTS
from pytk._ops.call import Call, call_of

TIMINGS = Path(__file__).resolve().parent / "timings"
PIECE_SCHEMES = "int4", "mxfp4", "int4-fp8", "mxfp4-fp8"
KINDS = {
    "e4m3": E4M3,
    "fast": E4M3,
    "block": E4M3,  # x's scales are column-major, so TMA can fetch them
    "fp16": torch.float16,
    "bf16": torch.bfloat16,
    "int8": torch.int8,
    "int32": torch.int8,  # with no scales, and exact sums
    "nvfp4": torch.bfloat16,  # with prepacked weights
    "both": torch.bfloat16,  # x and w in NVFP4's standard layout
    **dict.fromkeys(PIECE_SCHEMES, torch.bfloat16),
}


def make_call(kind: str, shape: str, device: str) -> Call:
    """`shape` is "M,N,K", or "M,N,K,G" for G uneven groups of M rows on average."""
    m, n, k, groups = [*map(int, shape.split(",")), 0][:4]

    def matrix(rows: int) -> torch.Tensor:
        if device == "meta":
            return torch.empty(rows * max(groups, 1), k, dtype=KINDS[kind], device=device)
        return random_matrices(1, rows * max(groups, 1), k, KINDS[kind])[0]

    x, w = matrix(m), matrix(n)
    out, scale = x.new_empty(len(x), n, dtype=torch.bfloat16), partial(torch.rand, device=device)
    if kind == "both":
        (x, x_scale, _), (w, w_scale, _) = map(pytk.quantize_nvfp4, (x, w))
        return call_of(pytk.nvfp4_gemm, x, w, out, x_scale=x_scale, w_scale=w_scale)
    if kind == "nvfp4":
        codes, w_scale, global_scale = pytk.quantize_nvfp4(w)
        return call_of(pytk.nvfp4_gemm, x, pytk.pack_nvfp4(codes, w_scale), out, global_scale=global_scale)
    if kind == "int32":
        return {"x": x, "w": w, "out": out.int()}
    call: Call = {"x": x, "w": w, "out": out, "fast_accum": kind == "fast"}
    if groups:
        offsets = torch.tensor(uneven_sizes(groups, m)).cumsum(0).to(device, torch.int32)
        call |= {"w": w.view(groups, n, k), "offsets": offsets}
    if kind in PIECE_SCHEMES:
        format = VARIANTS[kind]
        parts = format.empty(call["w"].shape, device) if device == "meta" else format.quantize(call["w"])
        return call | format.keywords(x, None, parts, n)
    if kind == "block":
        blocks = *call["w"].shape[:-2], -(-n // 128), -(-k // 128)
        return call | {"x_scale": scale(-(-k // 128), len(x)).T, "w_scale": scale(blocks)}
    return call | {"x_scale": scale(()), "w_scale": scale(())} if x.element_size() == 1 else call


def short_name(config: "_C._Config") -> str:
    """Without the types, which all of a call's candidates share."""
    name = re.sub(r"_g\d+|_fp8", "", config.name)
    return name.split("_", 3)[-1] if config.family == "wgmma" else name


@dataclass(frozen=True)
class Timed:
    card: str
    kind: str
    shape: str
    microseconds: dict[str, float]  # by each config's short name
    day: str = ""  # tells sweeps apart, since the catalog changes between them

    @property
    def bytes_per_us(self) -> float:
        return 4.8e6 if "H200" in self.card else 3.35e6

    def configs(self) -> list["_C._Config"]:
        """Today's candidates on a model of the card, best predicted first."""
        return _C._CheckedGemm(make_call(self.kind, self.shape, "meta")).configs(
            bytes_per_us=self.bytes_per_us
        )

    def as_line(self) -> str:
        return json.dumps(vars(self), separators=(",", ":"))


def read_timings(path: Path) -> Iterator[Timed]:
    for line in path.read_text().splitlines():
        yield Timed(**json.loads(line))
