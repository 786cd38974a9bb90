"""`quant_method` "mxfp4", in which gpt-oss has its experts as 3-D tensors and all else as floats."""

import torch

from pytk._formats.base import matrices
from pytk._models.checkpoint.layouts.base import Entries, Layout
from pytk._models.checkpoint.layouts.mxfp4 import Mxfp4Blocks
from pytk._models.checkpoint.methods.base import Config, Rule, SavedStack, Writer, own_scheme
from pytk._ops.pieces.mxfp4 import BLOCK
from pytk._tensor.store import Store


def rules(config: Config) -> list[Rule]:
    return [Rule(Mxfp4Blocks(own_scheme(config, "mxfp4")))]


class GptOssWriter(Writer):
    def layout_for(self, store: Store) -> Layout | None:
        return None

    def layout_for_experts(self, stacks: list[SavedStack]) -> Layout | None:
        layout = next(iter(self.experts), Mxfp4Blocks(stacks[0].store.format.scheme))
        holds = layout.scheme.startswith("mxfp4") and all(
            stack.store.format.scheme == layout.scheme and stack.store.shape[-1] % BLOCK == 0
            for stack in stacks
        )
        return layout if holds else None

    def _stack_as_codes(self, layout: Layout, stack: SavedStack) -> Entries:
        store = stack.store
        self.experts[layout].append(stack.name)
        experts = [
            self._write(stack.name, layout, store.format.unpack(parts, store.shape[1:]), store, stack.dtype)
            for _, parts in matrices(store.parts, store.shape)
        ]
        return {f"{stack.name}_{leaf}": torch.stack([one[leaf] for one in experts]) for leaf in experts[0]}

    def _config(self, floats: list[str], float_experts: list[str]) -> Config:
        return {
            "quant_method": "mxfp4",
            "modules_to_not_convert": floats + float_experts,
            "pytk": {"scheme": next(iter(self.experts)).scheme},
        }
