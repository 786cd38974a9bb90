import json
import re

import pytest
import torch

from pytk._bench.contest import Contest, Row, checked_errors, geometric_mean
from pytk._bench.report import table, write_json, write_plot
from pytk._bench.suites import select
from pytk._cli import main


def test_doctor_reports_error_and_speed(capsys):
    assert main(["doctor"]) == 0
    report = capsys.readouterr().out
    assert "relative to float64: ok" in report and "FLOPS" in report
    assert torch.cuda.is_available() or "No kernel runs" in report


def test_explain_needs_no_gpu(capsys):
    assert main(["explain", "4096", "4096", "4096", "--fast-accum", "--max-sms", "100"]) == 0
    assert 90 <= int(re.search(r"(\d+) blocks", capsys.readouterr().out)[1]) <= 100


@pytest.mark.parametrize(
    ("argv", "message"),
    [
        (["explain", "0", "8", "8"], "'0' is not a whole number"),
        (["explain", "8", "8", "200000", "--dtype", "int8"], "could overflow"),
        (["bench", "larg"], "no suite 'larg'"),
    ],
)
def test_bad_arguments_exit_with_the_cause(capsys, argv, message):
    with pytest.raises(SystemExit, match="2"):
        main(argv)
    assert message in capsys.readouterr().err


def test_reports(tmp_path):
    rows = [
        Row((m, 8, 8), {"pytk": 2, "a": 9, "b": peer, "read": 1}, {}, 4_000_000)
        for m, peer in [(1, 1), (2, 8)]
    ]
    assert [row.ratio for row in rows] == [0.5, 4]
    results = [(suite, rows) for suite in select(["decode", "sweep"])]
    assert "geometric mean 1.414, worst 0.500" in table(*results[0])
    write_json(tmp_path / "results.json", {"card": "a card"}, results)
    saved = json.loads((tmp_path / "results.json").read_text())
    assert saved["suites"]["sweep"]["geometric_mean"] == geometric_mean(rows)
    write_plot(tmp_path / "results.png", "a card", results)
    assert (tmp_path / "results.png").read_bytes().startswith(b"\x89PNG")


def test_the_unseen_suites_follow_the_seed():
    first, again, other = ([suite.shapes for suite in select(["unseen"], seed)] for seed in (5, 5, 6))
    assert first == again != other and [len(shapes) for shapes in first] == [48] * 4
    rows, *widths = zip(
        *(shape for seed in range(50) for shape in select(["unseen"], seed)[0].shapes), strict=True
    )
    assert min(rows) == 1 and 64 < sorted(rows)[len(rows) // 2] < 128 and 8000 < max(rows) <= 8192
    assert {*widths[0], *widths[1]} == set(range(1024, 32769, 128))


def test_a_contestant_that_writes_nothing_is_not_timed():
    out = torch.empty(4)
    contestants = {"honest": [lambda: out.fill_(1)], "idle": [lambda: out]}
    with pytest.raises(RuntimeError, match="idle is wrong"):
        checked_errors(Contest(contestants, lambda result: float((result - 1).norm()), 0, 1, 1), "a test")


@pytest.mark.gpu
def test_bench_runs(tmp_path, capsys):
    assert main(["bench", "host", "--rounds", "1", "--out", str(tmp_path)]) == 0
    assert "geometric mean" in capsys.readouterr().out
    assert {path.name for path in tmp_path.iterdir()} == {"results.json", "results.png"}
