"""INT4 and MXFP4 weights against the oracle: their parts, their quantisers and the calls that take them."""

import random

import numpy as np
import oracle
import pytest
import torch
from four_bit_oracle import Plain, packed, round_trip
from inputs import E4M3, Guarded, bits
from layer_oracle import FOUR_BIT, assert_output, seen_input
from moe_oracle import Layer
from random_moe_calls import check_every_path
from tiny_models import assert_same_weight

import pytk

INT4, MXFP4 = FOUR_BIT[::2], FOUR_BIT[1::2]
HALVES = [torch.bfloat16, torch.float16]
VARIANTS = [*((s, group) for s in INT4 for group in (32, 64, None, -1)), *((s, None) for s in MXFP4)]
every_variant = pytest.mark.parametrize(("scheme", "group_size"), VARIANTS)
from_parts = pytk.QuantizedTensor.from_parts


def assert_values(weight, expected):
    np.testing.assert_array_equal(oracle.values(weight.dequantize(torch.float64)), expected, strict=True)


def as_the_gemm_sees(weight, dtype=torch.bfloat16):
    """Each product with the identity has one term, so it is that value of the weight."""
    eye = torch.eye(weight.shape[1], device=weight.device)
    x = (eye.to(E4M3), 1.0) if "fp8" in weight.scheme else eye.to(dtype)
    return oracle.values(pytk.linear(x, weight, out_dtype=torch.float32)).T


@pytest.mark.parametrize(("scheme", "group_size"), VARIANTS[:8])
def test_every_code_against_every_zero_point(scheme, group_size, device):
    plain = Plain.random(scheme, 256, 256, group_size=group_size)
    rows, columns = np.indices((256, 256))
    groups = np.arange(plain.scale.shape[1])
    plain.codes, plain.zero_point = (rows + columns) % 16, (rows[:, :1] // 16 + groups) % 16
    assert_values(weight := plain.weight(device), plain.values())
    for dtype in HALVES[: 1 if "fp8" in scheme else 2]:
        np.testing.assert_array_equal(as_the_gemm_sees(weight, dtype), plain.values())


@pytest.mark.parametrize("scheme", MXFP4)
def test_every_code_against_every_exponent(scheme, device):
    rows, columns = np.indices((256, 128))
    plain = Plain(scheme, (rows + columns) % 16, rows[:, ::32])
    weight, scale = plain.weight(device), plain.arguments(device)["scale"]
    assert_values(weight, plain.values())
    assert_same_weight(plain.weight(device, scale=scale.view(torch.float8_e8m0fnu)), weight)
    for dtype in HALVES[: 1 if "fp8" in scheme else 2]:
        seen = as_the_gemm_sees(weight, dtype)
        # The next two rows hold values beyond fp32.
        np.testing.assert_array_equal(seen[:253], plain.values()[:253])
        assert np.isnan(seen[255]).all()


def test_fp8_activations_keep_a_range_of_exponents_exact_and_refuse_a_wider_one(device):
    rows, columns = np.indices((48, 256))
    plain = Plain("mxfp4-fp8", columns % 16, 100 + 30 * (columns[:, ::32] // 128))
    plain.scale[np.arange(48), np.arange(48) % 4] -= rows[:, 0] // 4
    np.testing.assert_array_equal(as_the_gemm_sees(plain.weight(device)), plain.values())
    plain.scale[-1, 3] -= 1
    with pytest.raises(ValueError, match=r"exponents 12 apart.*'mxfp4' takes any"):
        plain.weight(device)
    np.testing.assert_array_equal(as_the_gemm_sees(plain.weight(device, scheme="mxfp4")), plain.values())


def test_fp8_activations_refuse_an_int4_scale_that_would_overflow():
    plain = Plain("int4-fp8", np.full((4, 128), 9), np.full((4, 1), -(2.0**118)))
    np.testing.assert_array_equal(
        oracle.values(plain.weight("cpu").dequantize(torch.float64)), plain.values()
    )
    plain.scale[2] *= 2
    with pytest.raises(ValueError, match=r"under 2\*\*119; 'int4' takes any"):
        plain.weight("cpu")
    assert plain.weight("cpu", scheme="int4").scheme == "int4"


@pytest.mark.parametrize("scheme", INT4)
def test_a_zero_point_of_zero_disturbs_no_neighbour(scheme, device):
    plain = Plain(scheme, np.tile([3, 15, 0, 15], (8, 32)), np.ones((8, 1)), np.array([[0], [15]] * 4))
    seen = as_the_gemm_sees(plain.weight(device))
    assert seen[:2, :4].tolist() == [[3, 15, 0, 15], [-12, 0, -15, 0]]
    plain.zero_point = None
    assert as_the_gemm_sees(plain.weight(device))[0, :4].tolist() == [-5, 7, -8, 7]


@pytest.mark.parametrize("scheme", INT4)
def test_column_k_takes_the_group_that_g_idx_names(scheme, device):
    plain = Plain(scheme, np.full((4, 256), 9), np.tile([1.0, 2.0], (4, 1)), g_idx=np.arange(256) % 2)
    assert as_the_gemm_sees(plain.weight(device)).tolist() == [[1, 2] * 128] * 4


def assert_parts_and_product(plain, device, rows):
    weight, given = plain.weight(device), plain.arguments(device)
    assert_values(weight, plain.values())
    parts = weight.parts()
    for name, part in given.items():
        assert not isinstance(part, torch.Tensor) or torch.equal(parts[name], part), name
    assert_same_weight(from_parts(**parts), weight)
    for count, dtype in rows:
        x = torch.randn(count, weight.shape[1]).to(device, dtype)
        bias = torch.randn(len(weight)).to(device, dtype)
        assert_output(pytk.linear(x, weight, bias), x, plain.values(), bias, plain.scheme)


@every_variant
@pytest.mark.parametrize(("n", "k"), [(1, 1), (17, 75), (130, 200), (40, 4304)])
def test_any_sizes(scheme, group_size, n, k, device):
    rows = (1, torch.bfloat16), (19, torch.float16), (140, torch.float32)
    assert_parts_and_product(Plain.random(scheme, n, k, group_size=group_size), device, rows)


@pytest.mark.parametrize("scheme", INT4)
@pytest.mark.parametrize(("group_size", "k"), [(32, 75), (64, 200), (128, 384)])
def test_scattered_groups(scheme, group_size, k, device):
    plain = Plain.random(scheme, 150, k, group_size=group_size, scattered=True)
    assert_parts_and_product(plain, device, [(3, torch.bfloat16), (70, torch.float16)])


@pytest.mark.parametrize("scheme", ["int4", "mxfp4-fp8"])
def test_the_size_of_gpt_oss(scheme, device):
    plain, x = Plain.random(scheme, 2880, 2880), torch.randn(2, 2880).to(device, torch.bfloat16)
    assert_output(pytk.linear(x, plain.weight(device)), x, plain.values(), None, scheme)


@every_variant
@pytest.mark.parametrize("shape", [(0, 64), (5, 0), (0, 5, 64), (2, 0, 0)])
def test_empty_weights(scheme, group_size, shape, device):
    weight = pytk.quantize_weight(torch.empty(shape, device=device), scheme, group_size=group_size)
    assert weight.dequantize().shape == shape
    assert_same_weight(from_parts(**weight.parts()), weight)
    if len(shape) == 2:
        x, bias = (torch.randn(own, device=device) for own in ((3, shape[1]), shape[:1]))
        assert torch.equal(pytk.linear(x, weight, bias), bias.expand(3, -1))


def test_scales_keep_every_bit_of_their_type():
    for dtype in torch.float32, *HALVES:
        plain, scale = Plain.random("int4", 20, 256), torch.randn(20, 2).to(dtype)
        plain.scale = oracle.values(scale)
        weight = plain.weight(scale=scale)
        assert torch.equal(weight.parts()["scale"], scale.float())
        assert_values(weight, plain.values())


@pytest.mark.parametrize(("scheme", "group_size"), VARIANTS[:8])
@pytest.mark.parametrize("rows", [4, 256])
def test_scales_with_more_bits_than_x_has(scheme, group_size, rows, device):
    plain = Plain.random(scheme, 40, 256, group_size=group_size)
    plain.scale = oracle.values(torch.randn(plain.scale.shape) / 50)
    weight, step = plain.weight(device), 256 // rows
    for dtype in [E4M3] if "fp8" in scheme else HALVES:
        x = torch.eye(256, device=device)[::step].to(dtype)
        seen = oracle.values(pytk.linear((x, 1.0) if dtype == E4M3 else x, weight, out_dtype=torch.float32)).T
        allowed = [oracle.rounded(plain.values(), torch.float32)]
        if scheme == "int4" and device == "cuda":
            allowed.append(plain.rounded_values(dtype))
        assert any(np.array_equal(seen, values[:, ::step]) for values in allowed)


@pytest.mark.parametrize("seed", range(60))
def test_a_random_call(seed, device):
    torch.manual_seed(seed)
    rng = random.Random(seed)
    scheme, group_size = rng.choice(VARIANTS)
    m, n, k = (round(limit ** rng.random()) * rng.choice([1, 1, 16]) for limit in (40, 40, 90))
    scattered = "int4" in scheme and rng.random() < 0.3
    plain = Plain.random(scheme, n, k, group_size=group_size, scattered=scattered)
    dtype, start = rng.choice([torch.float32, *HALVES]), rng.choice([0, 1, 8])
    x = (torch.randn(m, start + k) * 4 ** torch.randn(m, 1)).to(device, dtype)[:, start:]
    bias = torch.randn(n).to(device, dtype) if rng.random() < 0.5 else None
    weight, guarded = plain.weight(device), Guarded(m, n, device=device, dtype=dtype)
    assert_values(from_parts(**weight.parts()), plain.values())
    pytk.linear(x, weight, bias, out=guarded.out)
    guarded.assert_untouched_outside()
    assert_output(guarded.out, x, plain.values(), bias, scheme)
    assert torch.equal(bits(guarded.out.clone()), bits(pytk.linear(x, weight, bias, out=guarded.out)))


@pytest.mark.parametrize(
    ("k", "count", "given", "found"),
    [(4304, 135, None, 32), (256, 4, None, 64), (192, 2, None, 128), (200, 1, None, 200), (200, 1, 256, 200)],
)
def test_the_group_size_follows_from_the_scales_shape(k, count, given, found):
    weight = from_parts("int4", packed(np.zeros((3, k), int)), torch.ones(3, count), group_size=given)
    assert weight.parts()["group_size"] == found and weight.parts()["scale"].shape == (3, count)


def test_contiguous_groups_need_no_g_idx():
    for shape in (20, 200), (2, 20, 200):
        plain = Plain.random("int4", *shape, group_size=64)
        assert_same_weight(plain.weight(g_idx=torch.arange(200) // 64), plain.weight())


def test_bad_parts_are_named():
    int4, stack, mxfp4 = (
        Plain.random(*own) for own in [("int4", 4, 256), ("int4", 2, 4, 256), ("mxfp4", 4, 64)]
    )
    ones, alternate = torch.ones(4, 2), torch.arange(256) % 2
    for message, plain, changes in [
        ("zero_point holds 16", int4, {"zero_point": 16 * ones.byte()}),
        ("zero_point's dtype must be torch.uint8", int4, {"zero_point": ones}),
        ("zero_point must be a torch.Tensor", int4, {"zero_point": 8}),
        (r"zero_point has shape \[4, 1\]", int4, {"zero_point": ones[:, :1].byte()}),
        ("scale holds a NaN", int4, {"scale": ones / 0}),
        (r"scale has shape \[4, 2\].*must be \[4, 8\]", int4, {"group_size": 32}),
        (r"scale has shape \[4, 16\]", int4, {"scale": torch.ones(4, 16)}),
        ("64 columns or of 48; pass group_size", int4, {"data": torch.ones(4, 48).byte()}),
        ("at least K = 256 for a whole row; got 16", int4, {"group_size": 16}),
        ("group_size must be an int", int4, {"group_size": 128.0}),
        ("data's dtype must be torch.uint8", int4, {"data": ones.int()}),
        ("in_features is 254", int4, {"in_features": 254}),
        ("global_scale must be None", int4, {"global_scale": 2.0}),
        ("g_idx must number its 2 groups from 0", int4, {"g_idx": alternate + 1}),
        ("exactly 128 columns", int4, {"g_idx": torch.arange(256) // 129}),
        (r"g_idx has shape \[255\]", int4, {"g_idx": alternate[1:]}),
        ("g_idx's dtype", int4, {"g_idx": alternate.float()}),
        ("not for a stack of experts", stack, {"g_idx": alternate}),
        ("scale's dtype must be one of torch.uint8, torch.float8_e8m0fnu", mxfp4, {"scale": ones}),
        ("zero_point must be None", mxfp4, {"zero_point": ones.byte()}),
        ("g_idx must be None", mxfp4, {"g_idx": alternate[:64]}),
        ("group_size must be None or 32", mxfp4, {"group_size": 128}),
    ]:
        with pytest.raises((TypeError, ValueError), match=message):
            plain.weight(**changes)


def awkward_values(dtype):
    """Blocks whose sizes differ widely, and rows of zeros, of one sign, and at both ends of the type."""
    values = torch.randn(40, 299) * (2.0 ** torch.randint(-16, 4, (40, 10))).repeat_interleave(32, 1)[:, :299]
    limits = torch.finfo(dtype)
    values[0], values[1], values[2], values[3, 32:96] = 0, values[1].abs(), -values[2].abs(), 0
    values[4] = (2 * torch.rand(299) - 1) * limits.max
    values[4, ::32], values[4, 1::64] = -limits.max, limits.max
    values[5] = torch.randn(299) * limits.tiny * 64
    return values.to(dtype)


@every_variant
@pytest.mark.parametrize("dtype", [torch.float32, *HALVES])
def test_quantising_is_the_oracles_and_is_stable(scheme, group_size, dtype, device):
    values = awkward_values(dtype)
    weight = pytk.quantize_weight(values.to(device), scheme, group_size=group_size)
    assert_values(weight, round_trip(values, scheme, group_size))
    again = pytk.quantize_weight(own := weight.dequantize(), scheme, group_size=group_size)
    assert own.isfinite().all()
    np.testing.assert_array_equal(oracle.values(own), round_trip(values, scheme, group_size))
    # Some of these fp16 scales are subnormal, and so have too few bits to be found again.
    if dtype != torch.float16 or "mxfp4" in scheme:
        assert_same_weight(again, weight)


@pytest.mark.parametrize("dtype", HALVES)
@pytest.mark.parametrize("group_size", [32, None, -1])
def test_int4_is_symmetric_and_within_half_a_step(group_size, dtype, device):
    values = (torch.randn(64, 512) / 50).to(device, dtype)
    weight = pytk.quantize_weight(values, "int4", group_size=group_size)
    scale, zero_point, width = (weight.parts()[name] for name in ("scale", "zero_point", "group_size"))
    assert (zero_point == 8).all() and (scale > 0).all() and torch.equal(scale.to(dtype).float(), scale)
    assert ((weight.float() - values).abs() <= scale.repeat_interleave(width, 1) / 2).all()
    assert_same_weight(pytk.quantize_weight(weight.dequantize(), "int4", group_size=group_size), weight)


@pytest.mark.parametrize(
    ("scheme", "options"),
    [*((scheme, {}) for scheme in FOUR_BIT), ("int4", {"group_size": -1}), ("int4", {"scattered": True})],
)
def test_a_write_leaves_a_checkpoints_other_rows_alone(scheme, options, device):
    plain, new = Plain.random(scheme, 300, 299, **options), torch.randn(2, 299).bfloat16()
    weight, expected = plain.weight(device), plain.values()
    weight[[3, 290]] = new.to(device)
    order = np.arange(299) if plain.g_idx is None else plain.g_idx.argsort(kind="stable")
    expected[np.ix_([3, 290], order)] = round_trip(new[:, order], scheme, plain.group_size)
    assert_values(weight, expected)
    assert_values(weight[280:295, 7:], expected[280:295, 7:])
    np.testing.assert_array_equal(as_the_gemm_sees(weight), expected)


@every_variant
def test_a_stack_in_a_grouped_gemm(scheme, group_size, device):
    plain, x = Plain.random(scheme, 4, 72, 200, group_size=group_size), torch.randn(70, 200).bfloat16()
    weight, x, ends = plain.weight(device), x.to(device), [9, 9, 70]
    assert_values(weight, plain.values())
    offsets, bias = torch.tensor(ends, dtype=torch.int32, device=device), torch.randn(3, 72).to(device)
    out = pytk.grouped_gemm(x, weight[1:], offsets, bias=bias)
    for group, rows in (0, slice(9)), (2, slice(9, 70)):
        assert_output(out[rows], x[rows], plain.values()[1 + group], bias[group], scheme)
    with pytest.raises(ValueError, match=r"x must be \[rows, K\]"):
        pytk.grouped_gemm(x[None], weight[1:], offsets)
    if "fp8" in scheme:
        data, scale = pytk.quantize(x, E4M3, "row")
        np.testing.assert_array_equal(oracle.values(data) * oracle.values(scale), seen_input(x, scheme))
        assert torch.equal(pytk.grouped_gemm(data, weight[1:], offsets, x_scale=scale, bias=bias), out)
        with pytest.raises(ValueError, match="x has K = 208"):
            pytk.grouped_gemm(data.new_empty(70, 208), weight[1:], offsets, x_scale=scale)


@pytest.mark.parametrize(("hidden", "inner"), [(200, 72), (1104, 80)])
@pytest.mark.parametrize(
    ("scheme", "group_size"), [("int4", 32), ("int4", 64), ("int4", -1), ("int4-fp8", 64)]
)
def test_experts_with_zero_points_and_other_groups(scheme, group_size, hidden, inner, device):
    layer = Layer(3, hidden, inner, scheme, device)
    sizes = (2 * inner, hidden), (hidden, inner)
    stacks = [Plain.random(scheme, 3, n, k, group_size=group_size) for n, k in sizes]
    layer.gate_up, layer.down = (plain.weight(device) for plain in stacks)
    layer.values = lambda which, expert: stacks[which].values()[expert]
    for tokens in 1, 40:
        check_every_path(layer, *layer.inputs(tokens, 2))


@pytest.mark.parametrize("scheme", FOUR_BIT)
def test_each_call_compiles_whole(scheme, device):
    """The compiled code makes some of the views, and is given one that changes only in its offset."""
    layer, plain = Layer(3, 72, 40, scheme, device), Plain.random(scheme, 3, 24, 72)
    stack, (x, ids, weights) = plain.weight(device), layer.inputs(9, 2)
    offsets = torch.tensor([0, 0, 9], dtype=torch.int32, device=device)

    def calls(x, matrix):
        grouped = pytk.grouped_gemm(x, stack, offsets), pytk.grouped_gemm(x, stack[1:], offsets[1:])
        mixed = pytk.moe(x, layer.gate_up[:3], layer.down, ids, weights)
        return pytk.linear(x, matrix), pytk.linear(x, stack[1]), *grouped, mixed

    torch.compiler.reset()
    compiled = torch.compile(calls, fullgraph=True, backend="aot_eager")
    for given in 1, 2:
        *products, mixed = compiled(x, stack[given])
        for product, values in zip(products, plain.values()[[given, 1, 2, 2]], strict=True):
            assert_output(product, x, values, None, scheme)
        layer.assert_output(mixed, x, ids, weights)


@pytest.mark.parametrize("scheme", FOUR_BIT)
def test_no_call_reads_the_codes_as_another_formats(scheme, device):
    """At this K, the stored tensors of "mxfp4-fp8" have the shapes of NVFP4's."""
    layer = pytk.nn.Linear(64, 16, device=device, scheme=scheme)
    x = torch.randn(3, 64).to(device, torch.bfloat16)
    for call in pytk.gemm, pytk.nvfp4_gemm:
        with pytest.raises(TypeError, match=f"is {scheme}, whose codes .* pytk.linear"):
            call(x, layer.weight, w_scale=layer.state_dict()["weight_scale"])
        with pytest.raises(TypeError, match=r"Call pytk\.linear"):
            call(x, layer.weight)
