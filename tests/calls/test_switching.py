"""Runs the snippets of docs/switching.md. The peers' lines need a GPU, so a CPU runs only pytk's."""

import ast
import re

import numpy as np
import oracle
import pytest
import torch
from inputs import ROOT

START, *BLOCKS = re.findall(r"```python\n(.*?)```", (ROOT / "docs/switching.md").read_text(), re.DOTALL)
SECTIONS = dict(zip(["torch", "deep_gemm", "torchao"], BLOCKS, strict=True))


def distance(got, wanted):
    return np.linalg.norm(got - wanted) / np.linalg.norm(wanted)


@pytest.mark.parametrize("peer", SECTIONS)
def test_each_pair_computes_the_same(peer, device):
    if device == "cuda":
        pytest.importorskip(peer)
    names, pairs = {}, 0
    exec(re.sub(r"(?m)^device = .*", f"device = {device!r}", START), names)
    x, w, stack = names["x"], names["w"], names["stack"]

    def result(name):
        return oracle.values(names[name](x) if isinstance(names[name], torch.nn.Module) else names[name])

    for line in map(ast.unparse, ast.parse(SECTIONS[peer]).body):
        if device == "cuda" or not re.search("theirs|deep_gemm|torchao", line):
            exec(line, names)
        if line.startswith("ours = "):
            exact = oracle.grouped_gemm(x, stack, [128, 256]) if "offsets" in line else oracle.gemm(x, w)[0]
            assert distance(result("ours"), exact) < 0.045, line
            if device == "cuda":
                # torchao rounds the operands for itself, and the others are given pytk's.
                assert distance(result("theirs"), result("ours")) < (0.06 if peer == "torchao" else 0.005), (
                    line
                )
            pairs += 1
    assert pairs == SECTIONS[peer].count("\nours = ") > 0
