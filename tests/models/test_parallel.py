import os
import re
import subprocess
import sys

import pytest
from inputs import ROOT


def torchrun(device, *arguments, ranks=None):
    """By default two ranks on gloo, or one on NCCL."""
    command = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr", "127.0.0.1"]
    command.append(f"--nproc-per-node={ranks or (2 if device == 'cpu' else 1)}")
    path = os.pathsep.join([str(ROOT), os.environ.get("PYTHONPATH", "")])
    env = os.environ | {"PYTHONPATH": path, "PYTK_TEST_DEVICE": device, "PYTEST_ADDOPTS": ""}
    result = subprocess.run([*command, *arguments], capture_output=True, text=True, timeout=800, env=env)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def test_ranks_agree_with_the_unsharded_models(device):
    names = "tensor_parallel", "data_parallel", "expert_parallel", "checkpoints", "four_bit", "training"
    files = [ROOT / f"tests/models/ranks/{name}.py" for name in names]
    print(output := torchrun(device, "-m", "pytest", "-qx", "--tb=short", "-p", "no:cacheprovider", *files))
    assert output.count(" passed") == (2 if device == "cpu" else 1)


def test_fsdp_with_one_rank():
    """It then takes a path of its own, with no collective."""
    file, chosen = ROOT / "tests/models/ranks/data_parallel.py", "fsdp and (nvfp4 or block)"
    assert " passed" in torchrun(
        "cpu", "-m", "pytest", "-qx", "-p", "no:cacheprovider", file, "-k", chosen, ranks=1
    )


@pytest.mark.parametrize(("name", "bound"), [("tensor_parallel", 1e-3), ("expert_parallel", 0.02)])
def test_the_examples(name, bound):
    differences = re.findall(r": (\S+) from the unsharded", torchrun("cpu", ROOT / f"examples/{name}.py"))
    assert len(differences) == 2 and max(map(float, differences)) < bound
