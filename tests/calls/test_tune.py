"""pytk.tune, and the entries that it leaves in the cache."""

import json
import os
from types import SimpleNamespace

import oracle
import pytest
import torch
from inputs import assert_runs, full, normal, ternary
from nvfp4_oracle import Operand

import pytk
import pytk._C as _C
from pytk._jit import cache
from pytk._timing import winners
from pytk._timing.candidates import input_sets

CARD = "NVIDIA H100 with 132 SMs"


@pytest.fixture(autouse=True)
def own_cache(tmp_path, monkeypatch):
    monkeypatch.setenv(cache.VARIABLE, str(tmp_path / "cache"))
    winners._stored.cache_clear()
    yield
    winners._stored.cache_clear()
    _C._set_tuning(winners._find)


def candidates(m=300, **options):
    x, w = (torch.empty(rows, 4096, dtype=torch.bfloat16, device="meta") for rows in (m, 2048))
    return _C._CheckedGemm({"x": x, "w": w, **options}).configs()


def keep(config):
    winners.keep(SimpleNamespace(card=CARD, sizes=(1, 300, 2048, 4096)), config)
    winners._stored.cache_clear()  # as in a later process


def find(configs, card=CARD):
    return winners._find(card, configs[0].workload, lambda: [config.name for config in configs])


def test_an_entry_serves_only_its_own_card_version_and_call(monkeypatch):
    configs = candidates()
    assert len({config.name for config in configs}) == len(configs)
    keep(configs[5])
    keep(configs[7])
    assert find(configs) == 7
    assert find(configs, "NVIDIA H200 with 132 SMs") is None
    for others in candidates(301), candidates(batch_invariant=True), candidates(out_dtype=torch.float32):
        assert find(others) is None
    monkeypatch.setattr(winners, "file_digest", lambda path: "other kernels")
    monkeypatch.setattr(winners, "_prefix", winners._prefix.__wrapped__)
    assert find(configs) is None


@pytest.mark.parametrize(
    "damage",
    [
        lambda entry: b"",
        lambda entry: b"\xff\xfe\x00",
        lambda entry: b"[" * 100_000,
        lambda entry: b"[1, 2]",
        lambda entry: json.dumps(entry).encode()[:-9],
        lambda entry: json.dumps(entry | {"config": "gemm_bf16_bf16_direct_1x1 1x1x1"}).encode(),
        lambda entry: json.dumps(entry | {"workload": "plain plain 1"}).encode(),
        lambda entry: json.dumps(entry | {"format": 2}).encode(),
    ],
)
def test_a_damaged_entry_is_ignored_with_one_warning(damage):
    configs = candidates()
    keep(configs[5])
    (path,) = cache.entries()
    path.write_bytes(damage(json.loads(path.read_text())))
    with pytest.warns(UserWarning, match=f"damaged tuning entry .*{path.name}") as warned:
        assert find(configs) is None and find(configs) is None
    assert len(warned) == 1 and list(cache.entries()) == [path]
    keep(configs[6])
    assert find(configs) == 6


def test_the_cache_lists_and_clears_entries():
    configs = candidates()
    keep(configs[5])
    assert list(cache.entries().values()) == [f"tuned 300x2048x4096 on {CARD}"]
    assert find(configs) == 5 and cache.clear() == 1 and find(configs) is None


def test_a_cache_that_others_can_write_to_is_not_read():
    configs = candidates()
    keep(configs[5])
    cache.cache_folder().chmod(0o777)
    assert find(configs) is None


def test_with_no_kernel_to_choose_it_only_checks_the_call():
    x = ternary(8, 32, device="cpu")
    assert "plain torch" in pytk.tune(pytk.fp8_gemm, x, x).path and not cache.entries()
    with pytest.raises(ValueError, match="meta device"):
        pytk.tune(pytk.fp8_gemm, x.to("meta"), x.to("meta"))
    with pytest.raises(ValueError, match="x_scale"):
        pytk.tune(pytk.fp8_gemm, x, x, x_scale=torch.ones(3))
    with pytest.raises(TypeError, match="fn must be"):
        pytk.tune(torch.mm, x, x)


def test_rotated_inputs_keep_their_values_strides_and_alignment(device):
    x = normal(3, 70, 41, device=device, dtype=torch.float16)[1:, 5:, 3:]
    w = normal(38, 1, device=device, dtype=torch.float16).expand(38, 9).T
    first, second, *_ = input_sets({"x": x, "w": w})
    for given, copy in zip(first.values(), second.values(), strict=True):
        assert torch.equal(given, copy) and given.stride() == copy.stride()
        assert given.data_ptr() != copy.data_ptr() and (given.data_ptr() - copy.data_ptr()) % 16 == 0


@pytest.mark.gpu
def test_each_kind_of_call_is_tuned_and_stays_right():
    x, w = ternary(77, 2048, device="cuda"), ternary(3, 900, 2048, device="cuda")
    half, coded = x.bfloat16(), Operand.random(900, 2048, device="cuda").aligned()
    offsets, out = torch.tensor([9, 40, 77], device="cuda").int(), full(5, 77, 900, device="cuda").float()
    calls = [
        (pytk.fp8_gemm, (x, w[0], out), {"x_scale": 2.0}, 2 * oracle.gemm(x, w[0])[0]),
        (pytk.gemm, (half[:, 1:], w[1].bfloat16()[:, 1:], out), {}, oracle.gemm(x[:, 1:], w[1, :, 1:])[0]),
        (pytk.grouped_gemm, (x, w, offsets, out), {}, oracle.grouped_gemm(x, w, [9, 40, 77])),
        (pytk.nvfp4_gemm, (half, pytk.pack_nvfp4(*coded), out), {}, oracle.gemm(x, coded.values())[0]),
    ]
    for fn, args, keywords, expected in calls:
        assert not pytk.explain(fn, *args, **keywords).tuned
        assert pytk.tune(fn, *args, **keywords).tuned and bool((out == 5).all())
        assert fn(*args, **keywords).tolist() == expected.tolist()
        out.fill_(5)
    assert len(cache.entries()) == len(calls)


@pytest.mark.gpu
def test_tuning_keeps_the_promise_of_batch_invariant():
    x, w = normal(40, 8192, device="cuda"), normal(256, 8192, device="cuda")
    options = {"batch_invariant": True, "out_dtype": torch.float32}
    for given in {}, options:
        pytk.tune(pytk.fp8_gemm, x[:3], w, **options | {"batch_invariant": bool(given)})
    assert torch.equal(pytk.fp8_gemm(x[:3], w, **options), pytk.fp8_gemm(x, w, **options)[:3])


@pytest.mark.gpu
def test_a_later_process_follows_the_entry_until_it_is_damaged():
    x, w = ternary(200, 1024, device="cuda"), ternary(512, 1024, device="cuda")
    pytk.tune(pytk.fp8_gemm, x, w)
    (path,) = cache.entries()
    slowest = _C._CheckedGemm({"x": x, "w": w}).configs()[-1]
    path.write_text(json.dumps(json.loads(path.read_text()) | {"config": slowest.name}))
    code = """
        import oracle, pytk, warnings
        from inputs import ternary
        x, w = ternary(200, 1024, device="cuda"), ternary(512, 1024, device="cuda")
        with warnings.catch_warnings(record=True) as warned:
            oracle.assert_exact(pytk.fp8_gemm(x, w), x, w)
        how = pytk.explain(pytk.fp8_gemm, x, w)
        print(how.tuned, how.kernel, *(warning.message for warning in warned))
    """
    assert assert_runs(code, env=dict(os.environ)).split() == ["True", slowest.kernel]
    path.write_text("{")
    report = assert_runs(code, env=dict(os.environ))
    assert report.startswith("False") and "damaged tuning entry" in report


@pytest.mark.gpu
def test_tuning_inside_a_capture_is_refused():
    x = ternary(64, 256, device="cuda")
    with torch.cuda.graph(torch.cuda.CUDAGraph()):
        pytk.fp8_gemm(x, x)
        with pytest.raises(RuntimeError, match="during a graph capture"):
            pytk.tune(pytk.fp8_gemm, x, x)
