"""pytk.QuantizedTensor and pytk.quantize_weight."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from numbers import Real
from typing import Any

import numpy as np
import torch

from pytk._formats import VARIANTS, Parts, format_named, format_of_parts
from pytk._formats.base import Launchable, as_integers, plain_launchable
from pytk._ops.checks import WIDE_TYPES, check_tensor, check_type, scale_as_tensor
from pytk._ops.coded import GROUPED_KEYWORDS, CodedTensor
from pytk._ops.four_bit import CODE_TYPES
from pytk._tensor.callers import DTENSOR, FSDP, called_from
from pytk._tensor.store import FLOAT_TYPES, Store, lasting

_PICKLE_VERSION = 1
_set_data = torch._C.TensorBase.data.__set__  # type: ignore[attr-defined]


def _part(name: str) -> property:
    """torch's tracers reach a subclass's inner tensors as attributes."""
    index = Parts._fields.index(name)

    def replace_part(self: "QuantizedTensor", part: torch.Tensor) -> None:
        self._store.set_part(name, part)

    return property(lambda self: self._store.parts[index], replace_part)


class QuantizedTensor(CodedTensor):
    """A weight of shape `[N, K]` or `[E, N, K]`, stored as codes and scales.

    To torch it is a tensor of the float values that these stand for. Reading it dequantises, and writing to
    it or to a view of it quantises, in the same memory. `quantize_weight` and `from_parts` make one.
    """

    # Saved files name the class, so the name must outlive any move of this module.
    __module__ = "pytk"
    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    # pytk._tensor.dispatch sets __torch_dispatch__.
    _store: Store
    _data, _scale, _global_scale, _order = map(_part, Parts._fields[:4])

    def __new__(cls, *arguments: Any, requires_grad: bool | None = None) -> Any:
        """accelerate puts a value in a module as `type(old)(value, requires_grad=...)`. This marks the value,
        so that the layer that receives it knows it for a new weight."""
        if len(arguments) != 1 or requires_grad is None:
            raise TypeError("make a QuantizedTensor with pytk.quantize_weight or QuantizedTensor.from_parts")
        parameter = torch.nn.Parameter(arguments[0], requires_grad)
        parameter._is_new_weight = True  # type: ignore[attr-defined]
        return parameter

    def __init__(self, *arguments: Any, requires_grad: bool | None = None) -> None:
        pass

    @classmethod
    def _over(
        cls, store: Store, dtype: torch.dtype, shape: Sequence[int] | None = None,
        strides: Sequence[int] | None = None, offset: int | None = None,
    ) -> "QuantizedTensor":  # fmt: skip
        """The store's dense tensor, or the view of it that has this shape, strides and offset."""
        shape = store.dense_shape if shape is None else shape
        with torch.inference_mode(False):
            tensor = torch.Tensor._make_wrapper_subclass(
                cls, shape, strides, offset, dtype=dtype, device=store.parts.data.device
            )
        tensor._store = store
        return tensor

    @staticmethod
    def from_parts(
        scheme: str,
        data: torch.Tensor,
        scale: torch.Tensor | float,
        *,
        zero_point: torch.Tensor | None = None,
        global_scale: torch.Tensor | float | None = None,
        group_size: int | None = None,
        dtype: torch.dtype = torch.bfloat16,
        in_features: int | None = None,
        transposed: bool = False,
        g_idx: torch.Tensor | None = None,
    ) -> "QuantizedTensor":
        """A weight from codes and scales in the plain layout. They are copied, and kept exactly.

        Args:
            zero_point: INT4's, shaped like `scale`. It is 8 if absent.
            group_size: INT4's: 32, 64, 128, or -1 for a whole row. If absent, the scale's shape says it.
            dtype: the float type that the weight stands for.
            in_features: K, where `data` is padded to a whole byte or scale block.
            transposed: the weight is `[K, N]`, though `data` has a row for each of the N outputs.
            g_idx: GPTQ's, `[K]`. Column k of an INT4 matrix then belongs to the group `g_idx[k]`.
        """
        check_type("dtype", dtype, FLOAT_TYPES)
        if not isinstance(data, torch.Tensor):
            raise TypeError(f"data must be a torch.Tensor; got {type(data).__name__}")
        given = {"scale": scale, "global_scale": global_scale}
        scales: Any = {n: scale_as_tensor(n, s, data) if isinstance(s, Real) else s for n, s in given.items()}
        plain = Parts(data, **scales, zero_point=zero_point, g_idx=g_idx)
        format, plain, shape = format_of_parts(scheme, plain, group_size, in_features)
        with lasting():
            parts = format.pack(plain, shape)
        return QuantizedTensor._over(Store(format, parts, shape, bool(transposed)), dtype)

    @property
    def scheme(self) -> str:
        return self._store.format.scheme

    @property
    def _format_key(self) -> str:
        """Of a view that compiled code makes, torch.compile can read a string but not the store."""
        return self._store.format.key

    def dequantize(self, dtype: torch.dtype | None = None) -> torch.Tensor:
        """The values as a plain tensor, in `dtype` or else in this tensor's type."""
        check_type("dtype", self.dtype if dtype is None else dtype, FLOAT_TYPES)
        return torch.ops.pytk.dequantize_weight(self.detach(), dtype or self.dtype)

    def parts(self) -> dict[str, Any]:
        """The arguments with which `from_parts` makes this weight again, bit for bit."""
        store = self._store
        if not self._is_whole() or type(store) is not Store:
            raise ValueError(f"this is a view or a shard of {store.name}, and only a whole weight has parts")
        format, k = store.format, store.shape[-1]
        parts: dict[str, Any] = {"scheme": self.scheme, "global_scale": None, "zero_point": None}
        parts |= format.unpack(store.parts, store.shape).present() | {"group_size": format.group_size(k)}
        if k % format.padded_to:
            parts["in_features"] = k
        return parts | {"dtype": self.dtype} | ({"transposed": True} if store.transposed else {})

    def _is_whole(self) -> bool:
        return self.shape == self._store.dense_shape and self.is_contiguous() and self.storage_offset() == 0

    def _stored_parts(self) -> Parts:
        # torch.export follows inner tensors only through the attributes that the subclass declares.
        if torch.compiler.is_compiling():
            return Parts(self._data, self._scale, self._global_scale, self._order)
        return self._store.parts

    def _matrix_parts(self, name: str) -> Parts:
        """Of `[N, K]` or `[E, N, K]`: the stored weight, or one or a range of a stored stack's matrices."""
        store, parts = self._store, self._stored_parts()
        *leading, n, k = store.shape
        size = max(n * k, 1)
        strides = store.strides[-self.dim() :]
        first = self.storage_offset() // size
        fits = self.dim() <= len(store.shape) and self.shape[-2:] == (n, k)
        dims = zip(self.shape, self.stride(), strides, strict=True)
        if (
            not (fits and self.storage_offset() == first * size)
            or type(store) is not Store
            or (self.numel() and any(extent > 1 and own != stored for extent, own, stored in dims))
        ):
            raise ValueError(
                f"{name} is a view that cuts or reorders the quantised matrices; only a range of whole "
                "experts keeps its codes. Quantise the view with pytk.quantize_weight"
            )
        if self.dim() == 2:
            return parts.map(lambda part: part[first]) if leading else parts
        count = self.shape[0]
        return parts if count == leading[0] else parts.map(lambda part: part[first : first + count])

    def _grouped_keywords(self, x: torch.Tensor, x_scale: Any) -> dict[str, Any]:
        if self.dim() != 3:
            raise ValueError(f"w must be [G, N, K]; got shape {list(self.shape)}")
        format, (_, n, k) = VARIANTS[self._format_key], self.shape
        keywords = format.weight_keywords(self._matrix_parts("w"), n, k)
        # The binding refuses the first, and checks a packed x against w's format itself.
        if not isinstance(x, torch.Tensor) or x.dtype in CODE_TYPES:
            return keywords
        if x.dim() != 2:
            raise ValueError(f"x must be [rows, K]; got shape {list(x.shape)}")
        if x.shape[1] != k:
            raise ValueError(f"x has K = {x.shape[1]} (shape {list(x.shape)}) but w has K = {k}")
        if x.element_size() == 1:
            return keywords | {"x": format.coded_input(x)}
        if x_scale is not None:
            raise TypeError(f"x_scale is only for an x that is already quantised, and x is {x.dtype}")
        check_tensor("x", x, WIDE_TYPES)
        return keywords | format.input_keywords(x)

    def _like(self, store: Store, dtype: torch.dtype | None = None) -> "QuantizedTensor":
        return self._over(store, dtype or self.dtype, self.shape, self.stride(), int(self.storage_offset()))

    def _become(self, other: "QuantizedTensor") -> None:
        _set_data(self, other)
        self._store = other._store

    def _converted(self, fn: Callable[[torch.Tensor], torch.Tensor]) -> "QuantizedTensor":
        """The weight after `Module.to` or its kin: its tensors move, and a cast changes only its type."""

        def keeping_bits(part: torch.Tensor) -> torch.Tensor:
            bits = fn(original := as_integers(part))
            if bits is original:
                return part
            return bits.view(part.dtype) if bits.dtype == original.dtype else part.to(bits.device)

        dtype = fn(self._data.new_empty(0, dtype=self.dtype)).dtype
        store = self._store.map(keeping_bits)
        has_moved = store.parts.data is not self._data
        return self._like(store if has_moved else self._store, dtype if dtype in FLOAT_TYPES else None)

    def _successor(self, new: torch.Tensor) -> "QuantizedTensor":
        """`new` as a weight in this one's place, and if it can be, in its memory, where graphs read.

        This weight and its views then keep their values in a copy, as they would if `new` had its own memory.
        """
        old = self._store
        if isinstance(new, QuantizedTensor) and new._is_whole() and new._store.transposed == old.transposed:
            if new._store is old:
                return new._like(old)
            store = replace(new._store, name=old.name)
        else:
            values = new.dequantize(torch.float32) if isinstance(new, QuantizedTensor) else new.detach()
            check_new_values(old.name, values)
            if values.shape == old.dense_shape and values.device == self.device:
                (store := old.map(torch.clone)).write(values)
            else:
                store = Store.of_values(old.format, values, old.transposed, f"the new value of {old.name}")
                store.name = old.name
        if store.has_layout_of(old) and store.parts.data.device == self.device and not self.is_meta:
            incoming, store.parts, old.parts = store.parts, old.parts, old.map(torch.clone).parts
            store.parts.copy_(incoming)
        return self._over(store, new.dtype)

    @property
    def data(self) -> torch.Tensor:
        return self.detach()

    @data.setter
    def data(self, new: torch.Tensor) -> None:
        if not self._is_whole():
            raise RuntimeError(f"cannot rebind a view of {self._store.name}; write into it with copy_")
        self._become(self._successor(new))

    def requires_grad_(self, requires_grad: bool = True) -> "QuantizedTensor":
        # When FSDP moves a tensor subclass to the mesh's device, it forgets that the parameter was frozen.
        if not (requires_grad and called_from(FSDP, "_move_states_to_device")):
            super().requires_grad_(requires_grad)
        return self

    def contiguous(self, memory_format: torch.memory_format = torch.contiguous_format) -> torch.Tensor:
        # distribute_tensor hands its pieces to the backend in nested lists, where dispatch does not look.
        if called_from(DTENSOR, "distribute_tensor"):
            return self.dequantize().contiguous(memory_format=memory_format)
        return super().contiguous(memory_format=memory_format)

    def data_ptr(self) -> int:
        """No memory holds the values. This number tells weights apart, and faults if a kernel reads there."""
        return 0 if self.is_meta else self._data.data_ptr() + int(self.storage_offset()) | 1 << 62

    @property
    def nbytes(self) -> int:  # type: ignore[override]
        """Of the codes and scales."""
        stored = sum(part.nbytes for part in self._store.parts.present().values())
        return stored if self._is_whole() else self.numel() * self.element_size()

    def tolist(self) -> Any:
        return self.dequantize().tolist()

    def numpy(self, *, force: bool = False) -> np.ndarray:
        """Read-only, since writes could not reach the weight."""
        array = self.dequantize().numpy(force=force)
        array.flags.writeable = False
        return array

    def share_memory_(self) -> "QuantizedTensor":
        self._store.parts.map(torch.Tensor.share_memory_)
        return self

    def is_shared(self) -> bool:
        return self._data.is_shared()

    def __dlpack__(self, *arguments: Any, **options: Any) -> Any:
        raise BufferError(f"no memory holds the values of {self._store.name}; export its dequantize()")

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        facts = f"shape={list(self.shape)}, dtype={self.dtype}, device='{self.device}'"
        return f"QuantizedTensor({self.scheme!r}, {facts})"

    def __tensor_flatten__(self) -> tuple[list[str], tuple[Any, ...]]:
        store = self._store
        names = [f"_{name}" for name in store.parts.present()]
        return names, (store.format.key, store.shape, store.transposed, self.dtype, self.storage_offset())

    @staticmethod
    def __tensor_unflatten__(
        inner: dict[str, torch.Tensor], context: tuple[Any, ...], shape: Sequence[int], strides: Sequence[int]
    ) -> "QuantizedTensor":
        key, stored_shape, transposed, dtype, offset = context
        parts = Parts(**{name[1:]: part for name, part in inner.items()})
        store = Store(VARIANTS[key], parts, stored_shape, transposed)
        return QuantizedTensor._over(store, dtype, shape, strides, offset)

    def __deepcopy__(self, memo: dict[int, Any]) -> torch.Tensor:
        copy = self._like(self._store.map(torch.clone))
        memo[id(self)] = torch.nn.Parameter(copy, self.requires_grad) if _is_parameter(self) else copy
        return memo[id(self)]

    def __reduce_ex__(self, protocol: Any) -> Any:
        store = self._store
        if not self._is_whole() or type(store) is not Store:
            return self.dequantize().__reduce_ex__(protocol)
        # pickle and multiprocessing cannot carry FP8 tensors, but they can carry bytes.
        parts = {name: as_integers(part) for name, part in store.parts.present().items()}
        facts = store.format.key, store.shape, store.transposed, store.name, self.dtype, _is_parameter(self)
        return _rebuild_quantized_tensor, (_PICKLE_VERSION, parts, *facts)


GROUPED_KEYWORDS[QuantizedTensor] = QuantizedTensor._grouped_keywords


def launchable(weight: Any) -> Launchable | None:
    """A weight that the binding may be tried on before any check. Views and trainable codes are not."""
    if type(weight) is not QuantizedTensor:
        is_matrix = isinstance(weight, torch.Tensor) and not weight.is_nested and weight.dim() > 1
        return plain_launchable(weight) if is_matrix else None
    store = weight._store
    if type(store) is not Store or weight.shape != store.shape or weight.stride() != store.strides:
        return None
    return None if weight.requires_grad and torch.is_grad_enabled() else store.launchable()


def _is_parameter(tensor: torch.Tensor) -> bool:
    return isinstance(tensor, torch.nn.Parameter)


def _rebuild_quantized_tensor(version: int, *saved: Any) -> torch.Tensor:
    if version != _PICKLE_VERSION:
        raise ValueError(
            f"this QuantizedTensor was saved in version {version}, and this pytk reads version "
            f"{_PICKLE_VERSION}; upgrade pytk"
        )
    bits, key, shape, transposed, name, dtype, is_parameter = saved
    if (format := VARIANTS.get(key)) is None:
        raise ValueError(f"{name} was saved as {key}, which this pytk does not know; upgrade pytk")
    expected = format.like(shape, bits.get("global_scale")).present()
    if {n: part.shape for n, part in bits.items()} != {n: part.shape for n, part in expected.items()}:
        raise ValueError(f"{name} is damaged: its tensors do not fit {key} {list(shape)}")
    parts = Parts(**{n: bits[n].view(part.dtype) for n, part in expected.items()})
    weight = QuantizedTensor._over(Store(format, parts, shape, transposed, name).map(own_memory), dtype)
    return torch.nn.Parameter(weight, requires_grad=False) if is_parameter else weight


_rebuild_quantized_tensor.__module__ = "pytk"
torch.serialization.add_safe_globals([_rebuild_quantized_tensor])


def own_memory(part: torch.Tensor) -> torch.Tensor:
    """A tensor from outside, fit to be part of a store. Call it through `Store.map`."""
    return (
        part.clone(memory_format=torch.contiguous_format)
        if part.is_inference()
        else part.detach().contiguous()
    )


def check_new_values(name: str, values: torch.Tensor) -> None:
    if values.element_size() == 1 and values.dtype != torch.bool:
        raise TypeError(
            f"{name} was given {values.dtype} codes without their scales. Give it float values or a "
            "QuantizedTensor (see from_parts), or use load_state_dict"
        )


def quantize_weight(weight: torch.Tensor, scheme: str, *, group_size: int | None = None) -> QuantizedTensor:
    """Quantises an fp32, bf16 or fp16 weight of shape `[N, K]` or `[E, N, K]`. The result keeps its type.

    `scheme` names a format, such as "fp8"; docs/models.md lists them. For INT4, `group_size` is 32, 64, 128
    (the default), or -1 for a whole row. The other schemes fix theirs.
    """
    check_tensor("weight", weight, WIDE_TYPES)
    if weight.dim() not in (2, 3):
        raise ValueError(f"weight must be [N, K] or [E, N, K]; got shape {list(weight.shape)}")
    format = format_named(scheme, group_size, weight.shape[-1])
    values = weight.dequantize(torch.float32) if isinstance(weight, QuantizedTensor) else weight
    store = Store.of_values(format, values, False, "weight")
    return QuantizedTensor._over(replace(store, name=Store.name), weight.dtype)
