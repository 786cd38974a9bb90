"""The architectures that each needed something of their own. tests/architectures.py runs them all."""

import architectures
import pytest

CASES = {
    "fp8": "gpt2 t5 qwen3_moe llava",
    "fp8-block": "mamba deepseek_v3 qwen2_5_vl",
    "int8": "jamba gpt_oss gpt_neox mistral3",
    "nvfp4": "falcon mixtral gemma3",
}


@pytest.mark.parametrize(("name", "scheme"), [(n, s) for s, names in CASES.items() for n in names.split()])
def test_quantise_run_save_and_load(name, scheme, device, tmp_path):
    assert architectures.check(name, scheme, tmp_path, device) > 0.05
