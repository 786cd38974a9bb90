"""What torch's operations do with a QuantizedTensor. Any that is not listed here runs on its float values."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch.utils._python_dispatch import _disable_current_modes, return_and_correct_aliasing
from torch.utils._pytree import tree_leaves, tree_map_only

from pytk._formats.base import as_integers
from pytk._tensor.callers import DDP_START, STATE_DICT_API, called_from, caller
from pytk._tensor.store import FLOAT_TYPES, Store
from pytk._tensor.tensor import QuantizedTensor, check_new_values

aten = torch.ops.aten
_HANDLERS: dict[Any, Callable[..., Any]] = {}


# An op, so that tracers see the dequantising. It only ever runs through its handler below.
@torch.library.custom_op("pytk::dequantize_weight", mutates_args=())
def _dequantize_weight(weight: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    return weight.to(dtype, copy=True)


def _handles(*ops: Any) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    def register(handler: Callable[..., Any]) -> Callable[..., Any]:
        _HANDLERS.update(dict.fromkeys(ops, handler))
        return handler

    return register


def _in_view_of(weight: QuantizedTensor, dense: torch.Tensor, start: int = 0) -> torch.Tensor:
    return dense.as_strided(
        weight.shape, weight.stride(), dense.storage_offset() + weight.storage_offset() - start
    )


def _values(weight: QuantizedTensor, dtype: torch.dtype | None = None) -> torch.Tensor:
    """In `dtype` if that is a float type of 16 bits or more, and otherwise in the weight's own."""
    dtype = dtype if dtype is not None and dtype in FLOAT_TYPES else weight.dtype
    if weight._is_whole():
        return weight._store.read(dtype)
    if weight.numel() == 0:
        return weight._data.new_empty(weight.shape, dtype=dtype)
    first = int(weight.storage_offset())
    last = first + sum(
        (size - 1) * stride for size, stride in zip(weight.shape, weight.stride(), strict=True)
    )
    store, start = weight._store.around(first, last)
    return _in_view_of(weight, store.read(dtype), start)


def _codes(weight: QuantizedTensor) -> torch.Tensor:
    store = weight._store
    if not store.format.lends_codes:
        raise TypeError(
            f"{store.name} is {weight.scheme}, whose codes no call takes beside a scale; pass it alone to "
            "pytk.linear or pytk.grouped_gemm, or use its parts() for the codes"
        )
    codes = store.parts.data.mT.contiguous() if store.transposed else store.parts.data
    if weight._is_whole() and not store.transposed:
        return codes
    if codes.shape != store.dense_shape:
        raise TypeError(f"the codes of {store.name} are packed, so a view has none; use its dequantize()")
    return _in_view_of(weight, codes)


@_handles(torch.ops.pytk.dequantize_weight)
def _(op: Any, weight: QuantizedTensor, dtype: torch.dtype) -> torch.Tensor:
    return _values(weight, dtype)


@_handles(torch.ops.pytk.codes)
def _(op: Any, weight: QuantizedTensor) -> torch.Tensor:
    return _codes(weight)


@_handles(aten._scaled_mm, aten._scaled_mm_v2, aten._scaled_grouped_mm, aten._int_mm)
def _on_codes(op: Any, *args: Any, **kwargs: Any) -> Any:
    """These take only codes, and leave the scales to their caller."""
    return op(*tree_map_only(QuantizedTensor, _codes, args), **kwargs)


@_handles(aten.clone)
def _(op: Any, weight: QuantizedTensor, **options: Any) -> torch.Tensor:
    return (
        weight._like(weight._store.map(torch.clone)) if weight._is_whole() else op(_values(weight), **options)
    )


@_handles(aten._to_copy)
def _(op: Any, weight: QuantizedTensor, **options: Any) -> torch.Tensor:
    """A move keeps the weight quantised. A cast gives plain values, since callers cast to gain precision."""
    dtype = options.get("dtype") or weight.dtype
    if dtype != weight.dtype or not weight._is_whole():
        return op(_values(weight, dtype), **options)
    return weight._like(weight._store.map(lambda part: op(part, **options | {"dtype": part.dtype})))


@_handles(aten._pin_memory)
def _(op: Any, weight: QuantizedTensor, *args: Any) -> torch.Tensor:
    return weight._like(weight._store.map(lambda part: op(part, *args)))


@_handles(aten.is_pinned, aten.record_stream)
def _(op: Any, weight: QuantizedTensor, *args: Any) -> Any:
    answer, *_ = (op(part, *args) for part in weight._store.parts.present().values())
    return answer


@_handles(
    *(aten.empty_like, aten.zeros_like, aten.ones_like, aten.full_like, aten.rand_like, aten.randn_like),
    *(aten.new_empty, aten.new_zeros, aten.new_ones, aten.new_full, aten.new_empty_strided),
)
def _(op: Any, weight: QuantizedTensor, *args: Any, **kwargs: Any) -> torch.Tensor:
    """These read no values."""
    return op(weight._data.new_empty((), dtype=weight.dtype).expand(weight.shape), *args, **kwargs)


@_handles(aten.copy_)
def _(op: Any, target: torch.Tensor, source: torch.Tensor, non_blocking: bool = False) -> torch.Tensor:
    if not isinstance(target, QuantizedTensor):
        assert isinstance(source, QuantizedTensor)
        return target.copy_(_values(source, target.dtype), non_blocking)
    store = target._store
    _check_frozen(target)
    if not isinstance(source, QuantizedTensor):
        if target._is_whole() and (start := caller(*DDP_START)):
            # DDP has sent the first rank's values in a bucket of floats. Quantised again, they could differ.
            group, rank = start.f_locals["process_group"], start.f_locals["src"]
            for part in store.parts.present().values():
                torch.distributed.broadcast(as_integers(part), group=group, group_src=rank)
            return target
        if source.element_size() == 1 and called_from(STATE_DICT_API):
            raise TypeError(cannot_broadcast(store.name))
        check_new_values(store.name, source)
    elif target._is_whole() and source._is_whole() and store.has_layout_of(source._store):
        store.parts.copy_(source._store.parts)
        return target
    if not target._is_whole():
        return _on_values(op, target, source)
    values = _values(source, torch.float32) if isinstance(source, QuantizedTensor) else source
    store.write(
        (values if values.is_floating_point() else values.float()).to(target.device).expand(target.shape)
    )
    return target


def _view(op: Any, weight: QuantizedTensor, *args: Any, **kwargs: Any) -> Any:
    """Views share the store, so that writes through them reach the weight. torch works out their geometry."""
    size = max(math.prod(weight._store.dense_shape), weight.numel())
    with _disable_current_modes():
        dense = torch.empty(size, dtype=weight.dtype, device="meta")
        views = op(_in_view_of(weight, dense), *args, **kwargs)

    def wrapped(view: torch.Tensor) -> torch.Tensor:
        if view.dtype != weight.dtype or view.is_neg():
            raise TypeError(
                f"{weight._store.name} holds no {weight.dtype} bits to view as {view.dtype}; use its "
                "dequantize() for the values, or its parts() for the codes"
            )
        return weight._over(weight._store, view.dtype, view.shape, view.stride(), int(view.storage_offset()))

    return return_and_correct_aliasing(
        op, (weight, *args), kwargs, tree_map_only(torch.Tensor, wrapped, views)
    )


def _check_frozen(weight: QuantizedTensor) -> None:
    if weight.requires_grad and weight.is_leaf and weight.grad is not None:
        raise RuntimeError(cannot_train(weight._store.name))


def cannot_train(name: str) -> str:
    return (
        f"{name} requires a gradient, but pytk cannot train a quantised weight: small updates would be "
        "rounded away. Freeze it with requires_grad_(False) and train an adapter, or name the layer in `skip`"
    )


def cannot_broadcast(name: str) -> str:
    return (
        f"{name} is sharded by FSDP, and broadcast_from_rank0 cuts codes as if they were values. Give every "
        "rank the state dict, or load a distributed checkpoint"
    )


def _written(op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[QuantizedTensor]:
    given = dict(zip((argument.name for argument in op._schema.arguments), args, strict=False)) | kwargs
    # Collectives write to their arguments without saying so.
    names = [
        a.name
        for a in op._schema.arguments
        if op.namespace == "c10d" or (a.alias_info and a.alias_info.is_write)
    ]
    return [
        leaf for leaf in tree_leaves([given.get(name) for name in names]) if isinstance(leaf, QuantizedTensor)
    ]


def _on_values(op: Any, *args: Any, **kwargs: Any) -> Any:
    written = _written(op, args, kwargs)
    dense: dict[Store, torch.Tensor] = {}
    for weight in written:
        if torch.Tag.inplace_view in op.tags:
            raise RuntimeError(
                f"{op} cannot reshape or rebind {weight._store.name}; use the out-of-place form"
            )
        _check_frozen(weight)
        dense[weight._store] = weight._store.read(weight.dtype)
    originals = {}

    def plain(weight: QuantizedTensor) -> torch.Tensor:
        values = _in_view_of(weight, dense[weight._store]) if weight._store in dense else _values(weight)
        originals[id(values)] = values, weight
        return values

    result = op(*tree_map_only(QuantizedTensor, plain, args), **tree_map_only(QuantizedTensor, plain, kwargs))
    if not written:
        return result
    _wait(result)
    for store, values in dense.items():
        store.write(values)
    return tree_map_only(torch.Tensor, lambda out: originals.get(id(out), (out, out))[1], result)


def _wait(result: Any) -> None:
    for leaf in tree_leaves(result):
        # NCCL returns no work for a synchronous call, which it has already ordered on the current stream.
        if isinstance(leaf, torch.ScriptObject) and (work := torch.distributed.Work.unbox(leaf)) is not None:
            work.wait()


def _broadcast(op: Any, tensors: list[QuantizedTensor], *args: Any) -> Any:
    """Sends a whole weight's codes and scales, so that every rank ends with the same bits."""
    (weight,) = tensors
    if not (weight.is_contiguous() and weight.numel() == math.prod(weight._store.dense_shape)):
        return _on_values(op, tensors, *args)
    for part in weight._store.parts.present().values():
        _wait(result := op([as_integers(part)], *args))
    return tensors, result[1]


if torch.distributed.is_available():
    _handles(torch.ops.c10d.broadcast_)(_broadcast)


def _dispatch(cls: type, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
    kwargs = kwargs or {}
    # Inference mode skips autograd, which is where torch would have broken these into simpler operations.
    if op.namespace == "aten" and (result := op.decompose(*args, **kwargs)) is not NotImplemented:
        return result
    if handler := _HANDLERS.get(op.overloadpacket):
        return handler(op, *args, **kwargs)
    return (_view if op.is_view else _on_values)(op, *args, **kwargs)


QuantizedTensor.__torch_dispatch__ = classmethod(_dispatch)  # type: ignore[assignment]
