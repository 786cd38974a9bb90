"""Which tiles a plan's unit holds, and why a tile that was asked for cannot be."""

from dataclasses import dataclass, replace

from pytk._build.shapes import ONE_TMA_BOX, Shape, dense_shapes

_SLAB_BYTES, _SLOT_BYTES, _SHARED_BYTES = 128, 2048, 227 * 1024
_WGMMA_SHAPES = (
    "wgmma needs one side of 64, 128 or 192, and the other a multiple of 16 up to 256"
    " (or, for M with float inputs, of 8 from 16)"
)
_STAGES = range(2, 17)
# For sums, by the number of consumer warpgroups.
_REGISTERS = {1: 192, 2: 192, 3: 96}


@dataclass(frozen=True)
class Needs:
    x_type: str
    element_bytes: int
    promoted: bool
    w_transposed: bool
    gated: bool


def _rows_and_cols(shape: Shape) -> tuple[int, int]:
    """Of wgmma's operands a and b."""
    return (shape.tile_n, shape.tile_m) if shape.swapped else (shape.tile_m, shape.tile_n)


def _shared_bytes(shape: Shape) -> int:
    """A bound on what the kernel's own check counts; tests compile the tiles that come closest."""
    rows, cols = _rows_and_cols(shape)
    warps = rows // 16
    stages = shape.stages * shape.slabs * (rows + cols) * _SLAB_BYTES
    split_sums = max(-(-warps // split) * (split - 1) for split in range(2, 9)) * 16 * cols * 4
    overhead = 5 * 1024 if rows * cols <= 64 * 64 else 1024
    return max(stages, split_sums) + warps * shape.slots * _SLOT_BYTES + overhead


def _fault(shape: Shape, needs: Needs) -> str | None:
    rows, cols = _rows_and_cols(shape)
    step = 8 if shape.swapped and needs.x_type != "int8" else 16
    if rows not in (64, 128, 192) or cols % step or not 16 <= cols <= 256:
        return _WGMMA_SHAPES
    if needs.gated and not shape.swapped and cols % 32:
        return "a gated tile's N must be a multiple of 32"
    registers = cols // 2 + needs.promoted * shape.slabs * cols // (4 if cols > 200 else 2)
    if registers > _REGISTERS[rows // 64]:
        hint = "; promotion takes some, which fast_accum=True would free" if needs.promoted else ""
        return f"its sums need {registers} registers a thread, and {_REGISTERS[rows // 64]} are free{hint}"
    if (needed := _shared_bytes(shape)) > _SHARED_BYTES // shape.blocks_per_sm:
        return f"{shape.stages} stages need {needed} bytes of shared memory, and a block has {_SHARED_BYTES}"
    return None


def _fitted(shape: Shape, stages: int | None, needs: Needs) -> Shape:
    """The first variant that works, or else the smallest, whose fault is then reported."""
    variants = [
        replace(shape, stages=count, slots=slots, blocks_per_sm=blocks)
        for blocks in range(shape.blocks_per_sm, 0, -1)
        for count in ([stages] if stages else range(shape.stages, _STAGES[0] - 1, -1))
        for slots in range(shape.slots, 0, -1)
    ]
    return next((variant for variant in variants if not _fault(variant, needs)), variants[-1])


def _suits_a_gate(shape: Shape, needs: Needs) -> bool:
    """Swapped tiles store gated outputs one by one, which only suits a few rows that no other tile fits."""
    if not shape.swapped:
        return True
    # With promotion's second set of sums, the gate's epilogue spills registers in the wider tiles.
    return shape.tile_m <= 96 and not (needs.promoted and shape.tile_n > 64)


def for_planner(needs: Needs, stages: int | None) -> list[Shape]:
    """The tiles of the built-in kernels for these types, among which the planner chooses at each call."""
    # Every kernel of a plan can split K, which rules out the tallest tiles.
    built_in = dense_shapes(needs.x_type, needs.promoted, needs.w_transposed)
    shapes = [shape for shape in built_in if shape.tile_m <= ONE_TMA_BOX]
    if needs.gated:
        shapes = [shape for shape in shapes if _suits_a_gate(shape, needs)]
    fitted = [_fitted(shape, stages, needs) for shape in shapes] if stages else shapes
    if usable := [
        shape for shape in dict.fromkeys(fitted) if not (stages or needs.gated) or not _fault(shape, needs)
    ]:
        return usable
    raise ValueError(
        f"no tile of the planner's has room for {stages} stages; ask for fewer, or set a small tile"
    )


def for_tile(needs: Needs, tile_m: int, tile_n: int, tile_k: int | None, stages: int | None) -> Shape:
    slab_k = _SLAB_BYTES // needs.element_bytes
    if tile_k not in (None, slab_k, 2 * slab_k, 4 * slab_k):
        raise ValueError(f"its K must be {slab_k}, {2 * slab_k} or {4 * slab_k} for these inputs")
    built_in = [
        shape
        for shape in for_planner(needs, None)
        if (shape.tile_m, shape.tile_n) == (tile_m, tile_n) and tile_k in (None, shape.slabs * slab_k)
    ]
    if built_in and stages in (None, built_in[0].stages):
        return built_in[0]
    upright = Shape(tile_m, tile_n, stages=8, slabs=(tile_k or slab_k) // slab_k)
    options = [_fitted(shape, stages, needs) for shape in (upright, replace(upright, swapped=True))]
    faults = [_fault(option, needs) for option in options]
    if all(faults):
        raise ValueError(faults[tile_m not in (64, 128, 192)])
    return options[faults.index(None)]


def check_stages(stages: object) -> None:
    if stages is not None and (type(stages) is not int or stages not in _STAGES):
        raise ValueError(f"stages must be an int from {_STAGES[0]} to {_STAGES[-1]}, or None; got {stages!r}")
