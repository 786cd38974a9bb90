"""Whole mixture-of-experts layers on the peers' GEMMs. Each has several forms, and all of them compete."""

import json
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import torch
import triton.language as tl

from pytk._bench import moe_glue as glue
from pytk._bench import peers
from pytk._bench.weights import Weight
from pytk._ops.plain import GROUP

# Takes x, the ids and the routing weights.
Layer = Callable[[torch.Tensor, torch.Tensor, torch.Tensor], torch.Tensor]


class Case(NamedTuple):
    first: Weight
    second: Weight
    ids: torch.Tensor  # an example
    out: torch.Tensor

    @property
    def experts(self) -> int:
        return len(self.first.data)

    def results(self, *rows: int) -> list[torch.Tensor]:
        return [self.out.new_zeros(*rows, w.data.shape[1]) for w in (self.first, self.second)]


def _deep_gemm_layer(case: Case, masked: bool) -> Layer:
    (tokens, top_k), library = case.ids.shape, peers.deep_gemm()
    pad = -(-tokens // 256) * 256 if masked else 128
    sort = glue.Sorter(case.ids, case.experts, pad, 1, fixed=masked)
    rows = (case.experts, pad) if masked else (sort.rows,)
    results = case.results(*rows)
    inputs = [
        (w.data.new_zeros(*rows, k), peers.rows_side_by_side(case.out.new_ones(*rows, k // GROUP).float()))
        for w in (case.first, case.second)
        for k in w.data.shape[2:]
    ]

    def layer(x: torch.Tensor, ids: torch.Tensor, weights: torch.Tensor) -> torch.Tensor:
        order = sort(ids)
        for source, a, w, result in zip((x, results[0]), inputs, case[:2], results, strict=True):
            glue.prepare(source, *a, order)
            if masked:
                mean = -(-ids.numel() // case.experts)
                library.fp8_m_grouped_gemm_nt_masked(a, w[:2], result, order.counts, mean)
            else:
                library.m_grouped_fp8_gemm_nt_contiguous(a, w[:2], result, order.expert_of_tile)
        return glue.add_up(results[1], case.out, top_k, weights, order)

    return layer


def _humming_layer(case: Case, gemms: list[Any], kind: str) -> Layer:
    """The kind "indexed" gathers rows in the GEMM, and "grouped_contiguous" takes them sorted."""
    pairs, top_k, gathers = case.ids.numel(), case.ids.shape[1], kind == "indexed"
    chosen = [peers.humming_choice(gemm, pairs, gemm_type=kind) for gemm in gemms]
    heights = [choice[0][2]["block_shape"][0] if gathers else 1 for choice in chosen]
    sorts = {height: glue.Sorter(case.ids, case.experts, height, height) for height in heights}
    results = case.results(pairs)

    def multiply(which: int, source: torch.Tensor, order: glue.Order, **preparing: Any) -> None:
        codes, scales, _ = peers.humming().forward.may_process_input(
            gemms[which].humming_config, source, **preparing
        )
        tables: dict[str, Any] = {"expert_layout": order.starts}
        if gathers:
            tables = {"sorted_ids": order.pair_of_row, "expert_ids": order.expert_of_tile}
            tables |= {"num_tokens_padded": order.starts[-1:], "top_k": 1 if which else top_k}
        gemms[which](
            inputs=codes, input_scale=scales, outputs=results[which], valid_shape_m=pairs, **tables,
            compute_config=json.dumps({"gemm_type": kind}), tuning_config=json.dumps(chosen[which]),
        )  # fmt: skip

    def layer(x: torch.Tensor, ids: torch.Tensor, weights: torch.Tensor) -> torch.Tensor:
        orders = {height: sort(ids) for height, sort in sorts.items()}
        first, second = (orders[height] for height in heights)
        scatter = {} if gathers else {"layout": "scatter", "scatter_idx": first.row_of_pair.view(ids.shape)}
        multiply(0, x, first, **scatter)
        swiglu = "__fdividef(a, 1.f + __expf(-a)) * b"
        multiply(1, results[0], second, activation_type="binary_split", activation_impl=swiglu)
        return glue.add_up(results[1], case.out, top_k, weights, None if gathers else first)

    return layer


def _vllm_tiles(case: Case) -> list[dict[str, int]]:
    """Its default, and what each of its tables for this shape on a Hopper card says."""
    (tokens, top_k), (experts, hidden, inner) = case.ids.shape, case.second.data.shape
    kind, block = (None, None) if case.first.scale is None else ("fp8_w8a8", [GROUP, GROUP])
    tiles = [peers.vllm_moe().get_default_config(tokens, experts, inner, hidden, top_k, kind, block)]
    ending = f",dtype={kind},block_shape=[{GROUP},{GROUP}]" if kind else ""
    for path in sorted(
        peers.vllm_moe().folder.glob(f"configs/E={experts},N={inner},device_name=NVIDIA_H[12]00*")
    ):
        if "".join(path.stem.partition(",dtype")[1:]) == ending:
            table = json.loads(path.read_text())
            tiles.append(table[min(filter(str.isdigit, table), key=lambda key: abs(int(key) - tokens))])
    return tiles


def _vllm_layer(case: Case, tile: dict[str, int]) -> Layer:
    (tokens, top_k), pairs, height = case.ids.shape, case.ids.numel(), tile["BLOCK_SIZE_M"]
    is_fp8, sort = case.first.scale is not None, glue.Sorter(case.ids, case.experts, height, height)
    unsorted_rows, results = case.ids.new_full((1,), pairs * height), case.results(pairs)
    inputs = [
        (w.data.new_empty(rows, k), case.out.new_empty(rows, k // GROUP).float() if is_fp8 else None)
        for rows, w in ((tokens, case.first), (pairs, case.second))
        for k in w.data.shape[2:]
    ]
    invoke = partial(
        peers.vllm_moe().invoke_fused_moe_triton_kernel, config=tile, compute_type=tl.bfloat16,
        use_fp8_w8a8=is_fp8, use_int8_w8a8=False, use_int8_w8a16=False, use_int4_w4a16=False,
        per_channel_quant=False, block_shape=[GROUP, GROUP] if is_fp8 else None,
    )  # fmt: skip

    def layer(x: torch.Tensor, ids: torch.Tensor, weights: torch.Tensor) -> torch.Tensor:
        if is_fp8:
            glue.prepare(x, *inputs[0])
        # vLLM's own rule for leaving out the sort.
        if 4 * pairs <= case.experts:
            tables = None, ids.view(-1), unsorted_rows
        else:
            order = sort(ids)
            tables = order.pair_of_row, order.expert_of_tile, order.starts[-1:]  # type: ignore[assignment]
        first, second = (result.view(tokens, top_k, -1) for result in results)
        codes, scales = inputs[0] if is_fp8 else (x, None)
        invoke(codes, case.first.data, first, scales, case.first.scale, None, *tables, False, top_k)
        glue.prepare(results[0], *inputs[1])
        invoke(
            inputs[1][0], case.second.data, second, inputs[1][1], case.second.scale, weights, *tables, True, 1
        )
        return glue.add_up(results[1], case.out, top_k, None)

    return layer


def peer_layers(case: Case) -> Iterator[tuple[str, Layer]]:
    """Those of the installed peers."""
    scheme = case.first.scheme
    if scheme in (None, "fp8-block") and peers.vllm_moe():
        for index, tile in enumerate(_vllm_tiles(case)):
            yield "vLLM" + " tuned" * index, _vllm_layer(case, tile)
    if scheme == "fp8-block" and peers.deep_gemm():
        yield "DeepGEMM", _deep_gemm_layer(case, masked=False)
        # Every expert has room for all the tokens.
        if len(case.ids) <= 256:
            yield "DeepGEMM masked", _deep_gemm_layer(case, masked=True)
    if scheme and peers.humming():
        gemms = [w.for_humming() for w in (case.first, case.second)]
        yield "Humming", _humming_layer(case, gemms, "indexed")
        yield "Humming sorted", _humming_layer(case, gemms, "grouped_contiguous")
