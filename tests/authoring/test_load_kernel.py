import functools
import runpy
import tarfile
import tempfile
from pathlib import Path

import numpy as np
import oracle
import pytest
import torch
from inputs import E4M3, ROOT, ternary

import pytk
from pytk._build import thunderkittens

pytestmark = pytest.mark.nvcc
EXAMPLE = runpy.run_path(ROOT / "examples/fp8_matmul.py")
EXAMPLE_TEXT = (ROOT / "examples/fp8_matmul.cu").read_text()
SCALED_ROWS = Path(__file__).with_name("scaled_rows.cu")
SIGNATURE = "in[B, D, R, 64], weights, factor, shift, negate -> out[B, D, R, 64], blocks[]"


@pytest.fixture(scope="module")
def matmul():
    return EXAMPLE["load"]()


@functools.cache
def scaled_rows(axis=2, cluster=1, grid=None, driver="thunderkittens"):
    return pytk.load_kernel(
        SCALED_ROWS, f"scaled_rows<{axis}, {cluster}>", SIGNATURE, grid=grid, driver=driver
    )


def meta(*shape, dtype=E4M3):
    return torch.empty(shape, dtype=dtype, device="meta")


@pytest.mark.filterwarnings("error")
def test_the_tutorial_runs(capsys):
    EXAMPLE["main"]()
    assert ("TFLOPS" if torch.cuda.is_available() else "no GPU") in capsys.readouterr().out


@pytest.mark.gpu
@pytest.mark.parametrize("shape", [(1, 64, 128), (129, 320, 384), (2000, 2112, 1024), (0, 64, 128)])
def test_the_example_is_exact(matmul, shape):
    m, n, k = shape
    a, b = ternary(m, k, device="cuda"), torch.nn.Parameter(ternary(n, k, device="cuda"), False)
    buffer = torch.full((m + 128, n), torch.nan, device="cuda", dtype=torch.bfloat16)
    out = buffer[64 : 64 + m]
    assert matmul(a, b, C=out, scale=np.float32(0.25)) is out
    oracle.assert_exact(out, a, b, x_scale=0.25)
    assert bool(buffer[:64].isnan().all() & buffer[64 + m :].isnan().all())


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"A": meta(8, 128, dtype=torch.int8)}, TypeError, "A must be torch.float8_e4m3fn; got torch.int8"),
        ({"A": [1]}, TypeError, "A must be a torch.Tensor; got list"),
        ({"A": None}, TypeError, "A is missing"),
        ({"D": 1}, TypeError, "D is unknown"),
        ({"scale": "1"}, TypeError, "scale is a scalar"),
        ({"scale": True}, TypeError, "scale must be a number"),
        ({"scale": 1e60}, ValueError, "scale is 1e.60, which is outside"),
        (
            {"A": meta(8, 256)},
            ValueError,
            r"B has shape \[64, 128\]; it must be B\[N, K\], and A has K = 256",
        ),
        ({"A": meta(2, 8, 128)}, ValueError, r"it must be A\[M, K\]"),
        ({"A": meta(8, 144), "B": meta(64, 144)}, ValueError, "K = 144; it must be a multiple of 128"),
        ({"B": meta(72, 128)}, ValueError, "C has 72 columns; they must be a multiple of 64, or Thunder"),
        ({"A": meta(8, 256)[:, :128]}, ValueError, "A must be contiguous"),
        ({"A": meta(128, 8).T}, ValueError, "A must be contiguous"),
        ({"A": meta(1, 128).expand(8, 128)}, ValueError, "A must be contiguous"),
        ({"A": meta(1025)[1:].view(8, 128)}, ValueError, "A must start on a multiple of 16 bytes"),
        ({"A": meta(2**24, 128)}, ValueError, "A of shape .* is too large"),
        ({"A": meta(8, 0), "B": meta(64, 0)}, ValueError, "A is empty"),
        ({"B": ternary(64, 128, device="cpu")}, ValueError, "B is on cpu; it must be on A's device"),
        ({name: ternary(64, 128, device="cpu") for name in "AB"}, ValueError, "runs only on a Hopper GPU"),
    ],
)
def test_misuse_is_named(matmul, changes, error, message):
    good = {"A": meta(8, 128), "B": meta(64, 128), "scale": 1}
    with pytest.raises(error, match=message):
        matmul(**good | changes)
    assert matmul(**good).shape == (8, 64)


def test_scalars_static_sizes_and_overlaps_are_checked():
    x, weights = torch.zeros(1, 1, 16, 64), torch.ones(64)
    for arguments, error, message in [
        ((x, weights, 1, 2**15, False), ValueError, "shift must be from -32768 to 32767"),
        ((x, weights, 1, 1.5, False), TypeError, "shift must be an int"),
        ((x, weights, 1, 1, 1), TypeError, "negate must be True or False"),
        (
            (x, weights[:32], 1, 1, True),
            ValueError,
            r"weights has shape \[32\], but its gl is \[1, 1, 1, 64\]",
        ),
        ((x, weights, 1, 1, True, x), ValueError, "out overlaps in"),
    ]:
        with pytest.raises(error, match=message):
            scaled_rows()(*arguments)


@pytest.mark.parametrize(
    ("arguments", "keywords", "message"),
    [
        (("matmul; int x", "A -> C"), {}, "template must be the name of a C\\+\\+ type"),
        (("matmul", 'A"); //-> C'), {}, "where it needs a name"),
        (("matmul", "A[M + 1] -> C"), {}, "up to four names or whole numbers"),
        (("matmul", "A, C"), {}, "after '->'"),
        (("matmul", "C -> C"), {}, "names C twice"),
        (("matmul", "A[M] -> C"), {"multiple_of": {"K": 2}}, "multiple_of names 'K'"),
        (("matmul", "A[M] -> C"), {"multiple_of": {"M": 0}}, "must be a positive int"),
        (("matmul", "A -> C"), {"grid": (1, 70000)}, "grid must give up to three counts"),
    ],
)
def test_a_wrong_description_is_refused_before_compiling(arguments, keywords, message):
    with pytest.raises(ValueError, match=message):
        pytk.load_kernel(EXAMPLE_TEXT, *arguments, **keywords)


def test_a_member_left_unnamed_does_not_compile():
    with pytest.raises(pytk.CompileError, match="globals has a member that the signature does not name"):
        pytk.load_kernel(EXAMPLE_TEXT, "matmul", "A, B -> C")


def test_an_error_inside_thunderkittens_points_at_the_authors_line():
    wrong = "tma::load_async(args.input.b, args.globals.A,"
    text = EXAMPLE_TEXT.replace("tma::load_async(args.input.b, args.globals.B,", wrong)
    with pytest.raises(pytk.CompileError) as raised:
        pytk.load_kernel(text, "matmul", "A, B, scale -> C")
    assert raised.value.file == "<string>" and wrong in text.splitlines()[raised.value.line - 1]


def test_spills_and_serialised_wgmma_warn_on_every_load():
    text = EXAMPLE_TEXT
    for right, wrong in {
        "warpgroup::mma_async_wait();": "if (args.iter % 2) warpgroup::mma_async_wait();",
        "rt_fl<16, 128> total;": "rt_fl<16, 128> total, more, most;",
        "add(args.state.total, args.state.total, step);": "auto& [a, b, c] = args.state;"
        "add(c, c, step); mul(b, b, c); add(a, a, b);",
    }.items():
        text = text.replace(right, wrong)
    for _ in range(2):
        with pytest.warns(pytk.KernelWarning) as warned:
            pytk.load_kernel(text, "matmul", "A, B, scale -> C")
        notes = " ".join(str(one.message) for one in warned)
        assert "serialized" in notes and "spills" in notes
        assert {one.filename for one in warned} == {__file__}


@pytest.mark.parametrize(
    ("axis", "cluster", "grid", "driver"),
    [
        (2, 1, None, "thunderkittens"),
        (1, 4, None, "thunderkittens"),
        (0, 1, (5, 3, 2), "thunderkittens"),
        (1, 4, None, "overlap"),
    ],
)
def test_every_kind_of_member_arrives(axis, cluster, grid, driver, device):
    kernel = scaled_rows(axis, cluster, grid and (lambda sizes: (sizes["B"] // 16 + 3, *grid[1:])), driver)
    place = "meta" if device == "cpu" else device
    x, weights = torch.randint(-9, 9, (32, 16, 48, 64)).float(), torch.arange(64.0)
    out, blocks = kernel(x.to(place), weights.to(place), 0.5, -3, True)
    assert (out.shape, blocks.shape, blocks.dtype) == (x.shape, (), torch.int32)
    if device == "cuda":
        assert torch.equal(out.cpu(), -(x * 0.5 - 3) * weights)
        most = 30 if grid else 2 * torch.cuda.get_device_properties().multi_processor_count
        assert int(blocks) == most if cluster == 1 else int(blocks) % cluster == 0 and int(blocks) <= most


@pytest.mark.gpu
def test_streams_and_graphs(matmul):
    a, b = ternary(256, 512, device="cuda"), ternary(128, 512, device="cuda")
    late, graph, stream = torch.zeros_like(a), torch.cuda.CUDAGraph(), torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        torch.cuda._sleep(50_000_000)
        out = matmul(late.copy_(a), b, 1)
    stream.synchronize()
    oracle.assert_exact(out, a, b)
    with torch.cuda.graph(graph):
        out = matmul(a, b, 2)
    a.copy_(ternary(256, 512, device="cuda"))
    graph.replay()
    oracle.assert_exact(out, a, b, x_scale=2)


def test_compile_traces_it_whole(matmul, device):
    place, backend = ("meta", "aot_eager") if device == "cpu" else (device, "inductor")
    compiled = torch.compile(lambda a, b, scale: matmul(a, b, scale) + 1, fullgraph=True, backend=backend)
    for m, scale in (16, 1.0), (200, 0.5), (33, 2.0):
        a, b = ternary(m, 128, device=place), ternary(64, 128, device=place)
        out = compiled(a, b, scale)
        assert out.shape == (m, 64)
        if device == "cuda":
            oracle.assert_exact(out, a, b, x_scale=scale, bias=1.0)


def test_a_backward_pass_raises(matmul, device):
    place = "meta" if device == "cpu" else device
    a = torch.ones(16, 128, device=place, requires_grad=True)
    out = matmul(a.to(E4M3), ternary(64, 128, device=place), 1)
    assert out.requires_grad
    if device == "cuda":
        with pytest.raises(RuntimeError, match="has no gradient"):
            out.sum().backward()


def kittens_matmul(name):
    """From the submodule, or else from the archive that the build takes its headers from."""
    wanted = f"kernels/matmul/{name}/matmul.cu"
    places = [ROOT / "thunderkittens" / wanted, ROOT / "build/thunderkittens" / wanted]
    if not any(place.exists() for place in places):
        with tempfile.TemporaryDirectory() as scratch:
            try:
                archive = thunderkittens._download(Path(scratch))
            except Exception as error:  # a missing unearth, or any of the ways a network fails
                pytest.fail(
                    f"cannot fetch {wanted} ({error}); check out the submodule, or copy it to {places[1]}"
                )
            with tarfile.open(archive) as tar:
                member = next(member for member in tar if member.name.endswith(f"tk/{wanted}"))
                thunderkittens.write_if_changed(places[1], tar.extractfile(member).read())
    return next(place for place in places if place.exists())


@pytest.mark.parametrize(
    ("name", "template", "b_dims", "dtype"),
    [
        ("FP8", "matmul_template<8>", "N, K", E4M3),
        ("H100", "matmul_template<2, 4, 8>", "K, N", torch.bfloat16),
    ],
)
@pytest.mark.parametrize("driver", ["thunderkittens", "overlap"])
def test_thunderkittens_own_files_bind_unchanged(name, template, b_dims, dtype, driver, device):
    signature, multiples = f"A[M, K], B[{b_dims}] -> C[M, N]", {"M": 128, "N": 256}
    kernel = pytk.load_kernel(kittens_matmul(name), template, signature, multiple_of=multiples, driver=driver)
    place = "meta" if device == "cpu" else device
    a, w = ternary(2176, 384, device=place, dtype=dtype), ternary(2304, 384, device=place, dtype=dtype)
    b = w if b_dims == "N, K" else w.T.contiguous()
    with pytest.raises(ValueError, match="M = 144; it must be a multiple of 128"):
        kernel(a[:144], b)
    out = kernel(a, b)
    assert (out.shape, out.dtype) == ((2176, 2304), dtype)
    if device == "cuda":
        oracle.assert_exact(out, a, w)
