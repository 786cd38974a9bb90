"""The forward of transformers' experts on `grouped_linear`. The module applies its own activation."""

import inspect
from typing import Any

import torch

from pytk.nn._experts import weight_names
from pytk.train._grouped import grouped_linear
from pytk.train._module import FORWARDS, Trained


class Experts(Trained):
    def forward(self: Any, *arguments: Any, **named: Any) -> torch.Tensor:
        # Models differ in what they call the tokens, the ids and the weights.
        if named:
            signature = inspect.signature(self._converted_from.forward)
            arguments = tuple(signature.bind(self, *arguments, **named).arguments.values())[1:]
        x, ids, weights = arguments
        first, second = weight_names(self)
        count, (tokens, top_k) = getattr(self, first).shape[0], ids.shape
        # An id that names no expert here sorts last, where grouped_linear leaves rows out.
        has_expert = (ids >= 0) & (ids < count)
        expert_of_row, pair_of_row = torch.where(has_expert, ids, count).flatten().sort(stable=True)
        experts = torch.arange(count, dtype=ids.dtype, device=ids.device)
        ends = torch.searchsorted(expert_of_row, experts, right=True, out_int32=True)

        def multiply(rows: torch.Tensor, name: str) -> torch.Tensor:
            w = getattr(self, name)
            result = grouped_linear(rows, w.mT if self.is_transposed else w, ends, self.recipe)
            if not self.has_bias:
                return result
            return result + getattr(self, f"{name}_bias")[expert_of_row.clamp(max=count - 1)].to(result.dtype)

        hidden = multiply(x[pair_of_row // top_k], first)
        rows = multiply(self._apply_gate(hidden) if self.has_gate else self.act_fn(hidden), second)
        by_pair = rows[pair_of_row.argsort()].view(tokens, top_k, rows.shape[1])
        return (by_pair * torch.where(has_expert, weights, 0)[..., None]).sum(1).to(x.dtype)


FORWARDS["experts"] = Experts
