import os
import re
import subprocess
import sys

from inputs import ROOT


def torchrun(script):
    command = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr", "127.0.0.1"]
    env = {
        **os.environ,
        "PYTHONPATH": os.pathsep.join([str(ROOT), str(ROOT / "tests"), os.environ.get("PYTHONPATH", "")]),
    }
    result = subprocess.run(
        [*command, "--nproc-per-node=2", ROOT / script], capture_output=True, text=True, timeout=600, env=env
    )
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def test_two_ranks_agree_with_the_unsharded_layers():
    assert torchrun("tests/models/two_ranks.py").count("passed") == 2


def test_the_example():
    differences = re.findall(r": (\S+) from the unsharded", torchrun("examples/tensor_parallel.py"))
    assert len(differences) == 2 and max(map(float, differences)) < 1e-3
