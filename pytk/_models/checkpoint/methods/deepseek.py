"""`quant_method` "fp8", of DeepSeek, Qwen and Mistral."""

from pytk._models.checkpoint.layouts.base import Layout
from pytk._models.checkpoint.layouts.eight_bit import EightBit
from pytk._models.checkpoint.methods.base import Config, Rule, SavedStack, Writer, one_by_one, unsupported
from pytk._tensor.store import Store

_BLOCKS = EightBit("fp8-block", "weight_scale_inv")


def rules(config: Config) -> list[Rule]:
    if config.get("fmt") not in (None, "e4m3"):
        raise unsupported(f"fmt {config['fmt']!r}", "e4m3")
    if config.get("weight_block_size") not in (None, [128, 128]):
        raise unsupported(f"weight_block_size {config['weight_block_size']}", [128, 128])
    return [Rule(_BLOCKS if config.get("weight_block_size") else EightBit("fp8"))]


class DeepSeekWriter(Writer):
    """The only format in which transformers reads experts with block scales."""

    def layout_for(self, store: Store) -> Layout | None:
        # transformers finds a block's size by dividing, which a partial last block would make wrong.
        is_whole = all(size < 128 or size % 128 == 0 for size in store.shape)
        return _BLOCKS if store.format.scheme == "fp8-block" and is_whole and not store.transposed else None

    def layout_for_experts(self, stacks: list[SavedStack]) -> Layout | None:
        are_whole = all(stack.rows % 128 == stack.store.shape[-1] % 128 == 0 for stack in stacks)
        has_blocks = stacks[0].store.format.scheme == "fp8-block"
        return _BLOCKS if one_by_one(stacks) and has_blocks and are_whole else None

    def _config(self, floats: list[str], float_experts: list[str]) -> Config:
        return {
            "quant_method": "fp8",
            "fmt": "e4m3",
            "activation_scheme": "dynamic",
            "weight_block_size": [128, 128],
            "modules_to_not_convert": floats + float_experts,
        }
