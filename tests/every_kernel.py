"""Workloads that between them reach every built-in GEMM kernel, and a way to force each config."""

import itertools
from typing import NamedTuple

import numpy as np
import oracle
import torch
from four_bit_oracle import Plain
from inputs import E4M3, E5M2, Guarded, make_scale, side_by_side, ternary
from nvfp4_oracle import Operand, blocked

import pytk
import pytk._C as _C
from pytk._ops.call import call_of
from pytk._ops.pieces import LAYOUTS, Int4Layout


class Pairing(NamedTuple):
    x_type: torch.dtype
    w_type: torch.dtype
    variant: str = "plain"  # or "fast", "block" for scales along K, or "transposed" for a w stored [K, N]

    def __str__(self):
        return "-".join(str(field).removeprefix("torch.") for field in self)

    def operands(self, make, m, n, k, device, x_batch=(), w_batch=()):
        """Aligned views of exactly this size, whatever its remainders."""

        def aligned(batch, rows, cols, dtype):
            return make(*batch, rows, -(-cols // 16) * 16, device=device, dtype=dtype)[..., :cols]

        w = (
            aligned(w_batch, k, n, self.w_type).mT
            if self.variant == "transposed"
            else aligned(w_batch, n, k, self.w_type)
        )
        return aligned(x_batch, m, k, self.x_type), w

    def scales(self, x, w):
        if self.variant == "block":
            return {
                "x_scale": side_by_side(make_scale(x, "group")),
                "w_scale": make_scale(w, "block", torch.bfloat16),
            }
        return {"x_scale": make_scale(x, "row"), "w_scale": make_scale(w, "row", torch.bfloat16)}

    def biases(self, bias):
        """The widest tile with scales along K serves only calls with no bias."""
        return [{"bias": bias}, {}] if self.variant == "block" else [{"bias": bias}]

    def call(self, x, w, out=None, **keywords):
        return {"x": x, "w": w, "out": out, "fast_accum": self.variant == "fast", **keywords}


PAIRINGS = [
    Pairing(*fields) for fields in itertools.product((E4M3, E5M2), (E4M3, E5M2), ("plain", "fast", "block"))
]
PAIRINGS += [
    Pairing(half, half, variant)
    for half in (torch.float16, torch.bfloat16)
    for variant in ("plain", "transposed")
]
PAIRINGS += [Pairing(torch.int8, torch.int8)]


NVFP4_X_TYPES = [torch.float16, torch.bfloat16, torch.uint8]
# Batch, M, N and K. Between them they reach every skinny kernel.
SKINNY = [((), m, 2112 * pieces - 37, k) for pieces in (1, 2, 3, 4, 6, 8) for m, k in ((3, 336), (13, 2128))]
SKINNY += [((), 1, 1001, 16), ((3,), 9, 651, 1104), ((), 16, 4100, 4176)]


# M, N and K for the strips family.
FEW_ROWS = [(1, 16, 16), (16, 272, 400), (7, 1040, 1296), (3, 48, 9488), (2, 9008, 2064)]


def nvfp4_call(x_type, layout, batch, m, n, k, device):
    """A call that copies nothing, and the values of its x and w."""

    def scales(operand):
        return blocked(operand.scale, 0x7F) if layout == "blocked" else operand.scale

    w = Operand.random(*batch, n, k, device=device).aligned()
    weights = {"w": pytk.pack_nvfp4(*w)} if layout == "prepacked" else {"w": w.codes, "w_scale": scales(w)}
    if x_type == torch.uint8:
        coded = Operand.random(*batch, m, k, device=device, scales=(0.5, 1)).aligned()
        x, x_scale, x_values = coded.codes, scales(coded), coded.values()
    else:
        x = x_values = ternary(*batch, m, k, device=device, dtype=x_type)
        x_scale = None
    return call_of(pytk.nvfp4_gemm, x, **weights, x_scale=x_scale), x_values, w.values()


def gemv_call(x_type, layout, batch, n, k, device):
    """The same for one row of x, which is a vector."""
    call, x, w = nvfp4_call(x_type, layout, batch, 1, n, k, device)
    b_scale = (
        call["x_scale"] if call["x_scale"] is None or layout == "blocked" else call["x_scale"][..., 0, :]
    )
    scales = {"a_scale": call["w_scale"], "b_scale": b_scale}
    return call_of(pytk.nvfp4_gemv, call["w"], call["x"][..., 0, :], **scales), x, w


class Pieces(NamedTuple):
    """An INT4 or MXFP4 layout, and a type of x that it takes."""

    layout: object
    x_type: torch.dtype

    def __str__(self):
        return f"{self.layout.name}-{str(self.x_type).removeprefix('torch.')}"

    def call(self, batch, m, n, k, device, w_batch=None):
        """A call whose sums are exact even in FP8's accumulator, and the values of its x and w."""
        shape = *(batch if w_batch is None else w_batch), n, k
        if isinstance(self.layout, Int4Layout):
            plain = Plain.random("int4", *shape, group_size=self.layout.group)
        else:
            plain = Plain.random("mxfp4", *shape)
            plain.scale = 124 + plain.scale % 3
        given = plain.arguments(device)
        w, scale = self.layout.pack(
            *(given[name] for name in ("data", "scale", "zero_point") if name in given)
        )
        x = ternary(*batch, m, k, device=device, dtype=self.x_type)
        call = {"x": x, "w": w, "w_scale": scale, "w_format": self.layout.name, "w_shape": (n, k)}
        return call, x, torch.from_numpy(np.float32(plain.values()))


PIECES = [
    Pieces(layout, x_type)
    for layout in LAYOUTS
    for x_type in ([E4M3] if layout.fp8 else [torch.float16, torch.bfloat16])
]


class FusedCall(NamedTuple):
    """A call of pytk.linear that the planner gives to a kernel whose name ends in `kind`."""

    scheme: str | None
    dtype: torch.dtype
    kind: str
    m: int
    n: int
    k: int = 272

    def __str__(self):
        return "-".join(str(field).removeprefix("torch.") for field in self[:4])

    def arguments(self, device):
        def drawn(*shape):
            return torch.randn(shape, device=device, dtype=self.dtype)

        # Rows of unlike sizes show a scale that has gone to the wrong one.
        w = drawn(self.n, self.k) * drawn(self.n, 1) * self.k**-0.5
        w = pytk.quantize_weight(w, self.scheme) if self.scheme else w
        options = {
            "finishing": {"activation": "gelu", "residual": drawn(self.m, self.n)},
            "gated": {"activation": "swiglu"},
            "quantizing": {"activation": "swiglu", "out_granularity": "group"},
        }[self.kind]
        return drawn(self.m, self.k), w, None if self.scheme == "fp8-block" else drawn(self.n), options


_WITH_16_BITS = [
    *itertools.product((None, "nvfp4", "int4"), (torch.float16, torch.bfloat16)),
    ("mxfp4", torch.bfloat16),
]
_WITH_8_BITS = [
    ("fp8", torch.float16),
    *((s, torch.bfloat16) for s in ("fp8-block", "int8", "int4-fp8", "mxfp4-fp8")),
]
FUSED_CALLS = [
    *(FusedCall(*types, "finishing", 1013, 4040) for types in _WITH_16_BITS + _WITH_8_BITS),
    *(
        FusedCall(s, t, "gated", 1013, 4096 if s == "fp8-block" else 4000)
        for s, t in _WITH_16_BITS + _WITH_8_BITS
    ),
    *(FusedCall(*types, "gated", 13, 17440, 1040) for types in _WITH_16_BITS),
    FusedCall("fp8-block", torch.bfloat16, "quantizing", 1013, 4096),
]


class Gradient(NamedTuple):
    """The operands of a weight gradient, whose K is the tokens."""

    x_type: torch.dtype
    scales: str

    def __str__(self):
        return f"{str(self.x_type).removeprefix('torch.')}-{self.scales}"

    def call(self, m, n, tokens, ends, device):
        """And its exact result. Slabs that belong to no group hold values too, which must not count."""
        k = tokens if ends is None else 128 * (tokens // 128 + len(ends) + 1)
        x, w = Pairing(self.x_type, E4M3).operands(ternary, m, n, k, device)
        call = {"x": x, "w": w}
        if ends is not None:
            call = {name: t.expand(len(ends), -1, -1) for name, t in call.items()}
        for name, t in ("x", x), ("w", w):
            if self.scales == "group":
                scale = side_by_side(make_scale(t, "group").clamp(0.5, 2))
                call[f"{name}_scale"] = scale.expand(*call[name].shape[:-1], -1)
            else:
                call[f"{name}_scale"] = make_scale(call[name], "row")
        if ends is None:
            return call, oracle.gemm(**call)[0]
        left, right = (oracle.values(call[n]) * oracle.full_scale(call[f"{n}_scale"], call[n]) for n in "xw")
        exact = np.empty((len(ends), m, n))
        for group, (begin, end) in enumerate(itertools.pairwise([0, *ends])):
            first = (begin // 128 + group) * 128
            own = slice(first, first + max(128, -(-(end - begin) // 128) * 128))
            exact[group] = left[group, :, own] @ right[group, :, own].T
        return call | {"k_ends": torch.tensor(ends, dtype=torch.int32, device=device)}, exact


GRADIENTS = [Gradient(E4M3, "row"), Gradient(E5M2, "row"), Gradient(E4M3, "group")]


def configs(call):
    """A sweep over none would check nothing. That is no AssertionError, which a planted fault would give."""
    if not (found := _C._CheckedGemm(call).configs()):
        raise LookupError("no kernel serves the call")
    return found


def run_forced(call, config):
    return _C._launch_gemm(call, config)


def streamed(call):
    return [config for config in configs(call) if config.streams_k]


def check_every_config(call, expected, out_type, ways=configs):
    if not (found := ways(call | {"out_dtype": out_type})):
        raise LookupError("there is no way to run the call")
    wanted = torch.from_numpy(oracle.rounded(expected, out_type)).cuda()
    for way in found:
        guarded = Guarded(*wanted.shape, device="cuda", dtype=out_type)
        run_forced(call | {"out": guarded.out}, way)
        assert torch.equal(guarded.out.double(), wanted), (way.name, out_type)
        guarded.assert_untouched_outside()
