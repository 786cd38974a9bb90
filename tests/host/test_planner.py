"""The planner and the tile order, on meta tensors and a modelled H100."""

import collections
import itertools
import math
import random

import pytest
import torch
from every_kernel import (
    FEW_ROWS,
    FUSED_CALLS,
    GRADIENTS,
    NVFP4_X_TYPES,
    PAIRINGS,
    PIECES,
    SKINNY,
    check_every_config,
    configs,
    gemv_call,
    nvfp4_call,
    streamed,
)
from inputs import E4M3
from moe_oracle import Layer
from timed_calls import make_call

import pytk
import pytk._C as _C
from pytk._moe.call import checked_call
from pytk._moe.run import explain_moe


def meta(*shape, device="meta", dtype=E4M3):
    return torch.empty(shape, device=device, dtype=dtype)


def checked(pairing, m, n, k, batch=(), **options):
    x, w = pairing.operands(meta, m, n, k, "meta", batch, batch)
    return _C._CheckedGemm(pairing.call(x, w, **pairing.scales(x, w), **options))


@pytest.mark.parametrize("seed", range(40))
def test_every_config_covers_each_tile_and_each_k_step_once(seed):
    rng = random.Random(seed)
    m, n, k = (rng.choice([rng.randint(1, 300), rng.randint(2, 3500)]) for _ in range(3))
    batches, sms, limit = (
        rng.choice([1, 1, 3]),
        rng.choice([132, 114, 78, 16]),
        rng.choice([None, None, 1, 7, 60]),
    )
    call = checked(rng.choice(PAIRINGS), m, n, k, (batches,), max_sms=limit)
    found = call.configs(sms)
    assert found
    for config in found:
        rows, cols, steps = (-(-extent // tile) for extent, tile in zip((m, n, k), config.tile, strict=True))
        ranges, tasks_of_block = collections.defaultdict(list), collections.Counter()
        for block, batch, row, col, k_begin, k_iters in config.tasks():
            tasks_of_block[block] += 1
            # A multicast cluster may hang over the edge.
            assert row < rows + config.cluster[0] - 1 and col < cols + config.cluster[1] - 1
            if row < rows and col < cols:
                ranges[batch, row, col] += range(k_begin, k_begin + k_iters)
        assert set(ranges) == set(itertools.product(range(batches), range(rows), range(cols)))
        assert all(sorted(taken) == list(range(steps)) for taken in ranges.values())
        assert len(tasks_of_block) == config.blocks <= (limit or 2 * sms)
        # Blocks of a cluster wait for each other, so they must take equally many tasks.
        size = math.prod(config.cluster)
        assert all(count == tasks_of_block[block // size * size] for block, count in tasks_of_block.items())
        assert config.cluster[2] == 1 or set(tasks_of_block.values()) == {1}


@pytest.mark.parametrize("seed", range(20))
def test_stream_k_blocks_wait_only_for_earlier_ones_that_never_wait(seed):
    rng = random.Random(seed)
    m, n, k = rng.randint(1, 1500), rng.randint(200, 3000), rng.randint(4000, 20000)
    found = checked(rng.choice(PAIRINGS), m, n, k).configs(rng.choice([132, 114, 16]))
    found = [config for config in found if config.streams_k]
    assert found
    for config in found:
        ranges = collections.defaultdict(list)
        for block, *tile, k_begin, _ in config.tasks():
            ranges[tuple(tile)].append((k_begin, block))
        shared = [[block for _, block in sorted(taken)] for taken in ranges.values() if len(taken) > 1]
        assert min(owner for owner, *_ in shared) > max(max(senders) for _, *senders in shared)
        partials = sum(len(senders) for _, *senders in shared)
        assert 1 < config.workspace_bytes / (partials * config.tile[0] * config.tile[1] * 4) <= 1.125
        assert config.workspace_bytes < 22e6


@pytest.mark.parametrize("pairing", PAIRINGS, ids=str)
def test_batch_invariant_shares_no_floating_point_sum(pairing):
    found = checked(pairing, 300, 1000, 16384, batch_invariant=True).configs()
    is_shared = any(config.streams_k or config.cluster[2] > 1 for config in found)
    assert is_shared == (pairing.x_type == torch.int8)


def test_explain_states_the_workspace():
    x, w = meta(132 * 128 + 8, 8192, dtype=torch.bfloat16), meta(8192, 256, dtype=torch.bfloat16).T
    plan = pytk.explain(pytk.gemm, x, w)
    assert plan.stream_k and f"{plan.workspace} bytes" in str(plan) and plan.rest is None
    assert pytk.explain(pytk.gemm, x, w, batch_invariant=True).workspace == 0
    codes, scales = meta(128, 2048, dtype=torch.uint8), meta(128, 256)
    both = pytk.explain(pytk.nvfp4_gemm, codes, codes, x_scale=scales, w_scale=scales, batch_invariant=True)
    assert both.workspace == 128 * 4096 * 2


def test_the_gpu_tests_run_every_plain_kernel_with_stream_k():
    for pairing in PAIRINGS:
        found = [
            config
            for m, n, limit in ((403, 651, 6), (45, 139, None), (250, 270, None))
            for config in checked(pairing, m, n, 4200, (2,), max_sms=limit).configs()
        ]
        assert {config.kernel for config in found if config.streams_k} == {config.kernel for config in found}


def test_the_gpu_tests_calls_reach_every_built_in_gemm_of_every_family():
    reached = {config.kernel for pairing in PAIRINGS for config in checked(pairing, 403, 651, 2200).configs()}
    calls = [
        nvfp4_call(x_type, layout, (), 403, 651, 1104, "cpu")[0]
        for x_type, layout in itertools.product(NVFP4_X_TYPES, ("linear", "prepacked"))
    ]
    calls.append(nvfp4_call(torch.uint8, "linear", (), 101, 400, 2320, "cpu")[0])
    for (batch, m, n, _), x_type in itertools.product(SKINNY, NVFP4_X_TYPES[:2]):
        calls.append(nvfp4_call(x_type, "prepacked", batch, m, n, 16, "cpu")[0])
    for pieces in PIECES:
        for batch, m, n, _ in [((), 403, 651, 0), *SKINNY]:
            shapes = pieces.layout.shapes(n, 16)
            w, scale = (torch.empty(*batch, *shape, dtype=torch.uint8) for shape in shapes)
            call = pieces.call(batch, m, 16, 16, "cpu")[0]
            calls.append(call | {"w": w, "w_scale": scale, "w_shape": (n, 16)})
    calls += [gemv_call(x_type, "linear", (3,), 139, 4160, "cpu")[0] for x_type in NVFP4_X_TYPES]
    calls += [gradient.call(9, 9, 400, [7], "cpu")[0] for gradient in GRADIENTS]
    calls += [pieces.call((), *FEW_ROWS[1], "cpu")[0] for pieces in PIECES]
    reached |= {config.kernel for pairing in PAIRINGS for config in checked(pairing, *FEW_ROWS[1]).configs()}
    reached |= {config.kernel for call in calls for config in configs(call)}
    for scheme, dtype in (None, torch.float16), (None, torch.bfloat16), ("fp8-block", torch.bfloat16):
        layer = Layer(6, 640, 256, scheme, "cpu", dtype)
        x, ids, weights = (tensor.to("meta") for tensor in layer.inputs(300, 3))
        call = checked_call(x, layer.gate_up.to("meta"), layer.down.to("meta"), ids, weights)
        reached |= {explain_moe(call, path).kernel for path in ("gathered", "fused")}
    for x, w, bias, options in (fused.arguments("meta") for fused in FUSED_CALLS):
        reached.add(pytk.explain(pytk.linear, x, w, bias, **options).kernel)
    assert reached == {
        name for name in _C._kernel_names() if name.startswith(("gemm", "skinny", "gemv", "strips"))
    }


@pytest.mark.parametrize("scheme", ["fp8", "fp8-block", "int8", "int4-fp8"])
def test_only_a_small_layer_quantises_inside_its_gemm(scheme):
    def launches(m, n, k, dtype=torch.bfloat16):
        x, w = (torch.empty(rows, k, device="meta", dtype=dtype) for rows in (m, n))
        return [
            name.split("_")[0]
            for name in pytk.explain(pytk.linear, x, pytk.quantize_weight(w, scheme)).launches
        ]

    assert launches(16, 1024, 1024) == ["strips"]
    for call in (17, 1024, 1024), (1, 28672, 4096), (16, 4096, 4096), (16, 1024, 1024, torch.float32):
        assert launches(*call) == ["quantize", "gemm"], call


def test_a_sweep_over_no_configs_fails():
    call = PAIRINGS[0].call(meta(8, 16), meta(8, 16))
    with pytest.raises(LookupError):
        configs(call | {"x_is_vector": True})
    with pytest.raises(LookupError):
        check_every_config(call, None, torch.float32, streamed)


def test_a_tile_too_tall_for_one_box_is_loaded_by_several_blocks():
    call = nvfp4_call(torch.bfloat16, "linear", (), 600, 651, 1104, "cpu")[0]
    tall = [config for config in _C._CheckedGemm(call).configs() if config.tile[0] > 256]
    assert tall and all(config.tile[0] <= 256 * config.cluster[1] for config in tall)


def test_explain_describes_the_small_m_kernels_like_any_other():
    codes, scales = meta(4096, 2048, dtype=torch.uint8), meta(4096, 256)
    x = meta(4, 4096, dtype=torch.bfloat16)
    skinny = pytk.explain(pytk.nvfp4_gemm, x, pytk.pack_nvfp4(codes, scales))
    assert (skinny.kernel, skinny.tile, skinny.grid) == ("skinny_bfloat16_8x32", (8, 32, 64), 128)
    gemv = pytk.explain(pytk.nvfp4_gemv, codes, x[0], a_scale=scales)
    assert (gemv.kernel, gemv.tile, gemv.cluster) == ("gemv_bfloat16_by_32", (1, 8, 1024), (1, 1, 1))


def test_calls_that_differ_in_any_way_are_each_planned_once():
    x, w, stack = meta(777, 512), meta(384, 512), meta(4, 384, 512)
    changes = [{}, {"w": meta(384, 512, dtype=torch.float8_e5m2)}, {"max_sms": 9}, {"batch_invariant": True}]
    changes += [{"bias": meta(384, dtype=torch.float32)}, {"out_dtype": torch.float16}, {"fast_accum": True}]
    changes += [{"w": stack[:count], "offsets": meta(count, dtype=torch.int32)} for count in (2, 4)]
    before = _C._choices_made()
    for change in 3 * changes:
        call = _C._CheckedGemm({"x": x, "w": w} | change)
        assert call.choice().name == call.configs()[0].name
    assert _C._choices_made() - before == len(changes)


def test_large_problems_get_large_tiles_and_the_whole_card():
    for sms in (132, 114):
        config = checked(PAIRINGS[0], 8192, 8192, 8192).configs(sms)[0]
        assert config.tile[0] * config.tile[1] >= 128 * 208
        assert sms - 2 <= config.blocks <= sms


def test_the_last_wave_leaves_little_of_the_card_idle():
    for m, n in [(4096, 2112), (2048, 2048), (1024, 4096), (3072, 2816), (2304, 1536), (777, 5120)]:
        config = checked(PAIRINGS[0], m, n, 7168).configs()[0]
        stages_of_block = collections.Counter()
        for block, *_, k_iters in config.tasks():
            stages_of_block[block] += k_iters
        assert 132 * max(stages_of_block.values()) * math.prod(config.tile) < 1.16 * m * n * 7168


@pytest.mark.parametrize("scheme", ["nvfp4", "int4", "mxfp4-fp8"])
def test_blocks_that_decode_share_an_sm_only_where_they_must(scheme):
    calls = [make_call(scheme, f"32,{n},4096", "meta") for n in (2048, 14336, 28672)]
    found = [config for call in calls for config in configs(call) if "twice" in config.kernel]
    # Larger clusters reach fewer SMs.
    found = [config for config in found if math.prod(config.cluster) <= 2]
    fits_twice = [2 * (config.shared_bytes + 1024) <= 228 * 1024 for config in found]
    assert fits_twice == [config.blocks > 132 for config in found]
    assert any(fits_twice) and not all(fits_twice)


@pytest.mark.parametrize("kind", ["e4m3", "block", "int8"])
def test_a_decode_step_runs_llamas_gate_in_one_wave(kind):
    assert configs(make_call(kind, "16,14336,4096", "meta"))[0].blocks == 14336 // 64


def test_few_tiles_split_k_unless_the_batch_must_not_matter():
    x, w = meta(4, 7168, dtype=torch.float16), meta(256, 7168, dtype=torch.float16)
    assert pytk.explain(pytk.gemm, x, w).cluster[2] > 1
    assert pytk.explain(pytk.gemm, x, w, batch_invariant=True).cluster[2] == 1


def test_the_largest_problem_is_planned_without_overflow():
    plan = pytk.explain(pytk.fp8_gemm, meta(2**31 - 1024, 128), meta(256, 128))
    assert 0 < plan.grid <= 264
    plan = pytk.explain(pytk.fp8_gemm, meta(1, 2**31 - 1024), meta(1, 2**31 - 1024))
    assert plan.stream_k and plan.grid == 32


def test_explain_names_each_copy_and_its_reason():
    x, w = meta(64, 256), meta(128, 256)
    assert pytk.explain(pytk._C.fp8_gemm, x, w, meta(64, 128)).copies == {}
    plan = pytk.explain(pytk.fp8_gemm, meta(64 * 256 + 1)[1:].view(64, 256), meta(256, 128).T)
    assert "16 bytes" in plan.copies["x"] and "contiguous" in plan.copies["w"]
    assert "x is copied" in str(plan) and plan.kernel in str(plan) and str(plan.shared_memory) in str(plan)
    assert set(pytk.explain(pytk.fp8_gemm, meta(64, 250), meta(128, 250)).copies) == {"x", "w"}


def test_views_that_run_in_place():
    half = {"dtype": torch.bfloat16}
    assert pytk.explain(pytk.gemm, meta(64, 256, **half), meta(256, 128, **half).T).copies == {}
    assert pytk.explain(pytk.gemm, meta(4, 200, 256)[:, :100], meta(128, 256)).copies == {}
    assert pytk.explain(pytk.gemm, meta(64, 256), meta(127, 256), meta(127, 64).T).copies == {}


def test_explain_checks_the_call_and_says_when_no_kernel_runs():
    x = meta(64, 256, device="cpu")
    assert "plain torch" in pytk.explain(pytk.fp8_gemm, x, x).path
    assert pytk.explain(pytk.fp8_gemm, meta(0, 16), meta(8, 16)).kernel is None
    with pytest.raises(ValueError, match="x_scale"):
        pytk.explain(pytk.fp8_gemm, x, x, x_scale=torch.ones(3))
    with pytest.raises(TypeError, match="fn must be"):
        pytk.explain(torch.mm, x, x)
