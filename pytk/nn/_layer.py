"""What every quantised layer does, whichever class it was made from."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch.compiler import is_dynamo_compiling

import pytk._C as _C
from pytk._formats import VARIANTS, Format
from pytk._linear.gradients import run_product
from pytk._linear.product import Product
from pytk._ops.checks import WIDE_TYPES, check_device, check_tensor, check_type
from pytk._tensor import QuantizedTensor
from pytk._tensor.callers import STATE_DICT_API, called_from
from pytk._tensor.dispatch import cannot_broadcast
from pytk._tensor.frozen import RefuseTraining
from pytk._tensor.store import Store
from pytk._tensor.tensor import check_new_values
from pytk.nn import _state
from pytk.nn._holder import WeightHolder
from pytk.nn._slot import Parameters, as_parameter, is_dtensor, local_of, own_share, replacement


def _stored(name: str) -> Any:
    def part(layer: "QuantizedLayer") -> torch.Tensor | None:
        # Arithmetic on the bytes of a private layout would ruin the weight in silence.
        return None if is_private(layer) else getattr(local_of(layer.weight), f"_{name}", None)

    def is_private(layer: "QuantizedLayer") -> bool:
        return name == "scale" and not layer._weight_format.lends_codes

    def write(layer: "QuantizedLayer", value: torch.Tensor) -> None:
        if is_private(layer):
            raise TypeError(
                f"an {layer.scheme} layer has no weight_scale to set; change the scale in weight.parts(), "
                "and assign QuantizedTensor.from_parts of those to weight"
            )
        if (own := part(layer)) is not None and own is not value:
            own.copy_(value.detach())

    return property(part, write)


class Projections:
    """Stands in for an input that some layers have been applied to already, in one GEMM."""

    def __init__(self, shape: torch.Size, layers: Sequence[Any], results: Sequence[torch.Tensor]) -> None:
        self.shape, self.layers, self.results = shape, layers, results

    def of(self, layer: Any) -> torch.Tensor:
        for known, result in zip(self.layers, self.results, strict=True):
            if known is layer:
                return result
        raise RuntimeError("a fused module's layer was replaced during its forward")


class QuantizedLayer(WeightHolder):
    weight: Any
    bias: Any
    in_features: int
    out_features: int
    scheme: str
    weight_scale = _stored("scale")
    global_scale = _stored("global_scale")
    weight_order = _stored("order")

    # The weight is [in_features, out_features].
    _transposed = False
    # pytk.nn.parallel sets these. The first is a prefix of the state dict's keys.
    _shard = ""
    _split: Any = None
    _adds_bias = True
    # transformers' tensor parallelism then calls forward with plain tensors.
    _hf_quantized_needs_local_tp = True

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        if isinstance(input, Projections):
            return input.of(self)
        weight: Any = self._parameters.get("weight")
        is_plain = type(weight) is QuantizedTensor and self._adds_bias and not self._shard
        if is_plain and not (
            is_dynamo_compiling() or weight.requires_grad or torch.is_autocast_enabled("cuda")
        ):
            out = _C._linear(input, (weight._store.launchable(),), (self.bias,))
            if out is not None:
                return out
        return self._checked_forward(input, weight)

    def _checked_forward(self, input: torch.Tensor, weight: Any) -> torch.Tensor:
        given = weight
        if type(weight) is not QuantizedTensor:
            weight = self._quantized_for_one_call(given := self.weight)
        n, k = weight._store.shape
        check_tensor("input", input, WIDE_TYPES)
        if input.dim() == 0 or input.shape[-1] != k:
            raise ValueError(f"input must be [..., {k}]; got shape {list(input.shape)}")
        check_device("input", input, "the weight", weight)
        device = "cuda" if input.is_cuda else input.device.type  # which is slow to ask
        if device != "meta" and torch.is_autocast_enabled(device):
            input = input.to(torch.get_autocast_dtype(device))
        leading = input.shape[:-1]
        rows = input if len(leading) == 1 else input.reshape(leading.numel(), k)
        bias = self.bias if self._adds_bias else None
        bias = own_share(bias) if self._shard else bias
        product = Product(rows, None, bias, weight._store.format.key, n, weight._stored_parts())
        out = run_product(product, rows.dtype)
        if torch.is_grad_enabled() and given.requires_grad:
            out = RefuseTraining.apply(out, given, weight._store.name)
        return out if len(leading) == 1 else out.view(*leading, n)

    def _quantized_for_one_call(self, weight: torch.Tensor) -> QuantizedTensor:
        """For floats that stand in for the weight, as under functional_call, pruning or a parametrisation."""
        name = vars(self).get("_weight_name", Store.name)
        if is_dtensor(weight):
            raise RuntimeError(
                f"{name} is sharded; call the module that fully_shard was given, which gathers it"
            )
        check_new_values(name, weight)
        return QuantizedTensor._over(
            Store.of_values(self._weight_format, weight, self._transposed, name), weight.dtype
        )

    @property
    def _weight_format(self) -> Format:
        """It outlasts the weight, for which floats may stand in. Older pickles have only a scheme."""
        return VARIANTS[vars(self).get("_format_key", self.scheme)]

    def _note_format(self, format: Format) -> None:
        vars(self).update(scheme=format.scheme, _format_key=format.key)

    def _scheme_repr(self) -> str:
        return self._weight_format.key.replace(self.scheme, f"scheme={self.scheme!r}")

    def dequantized_weight(self, dtype: torch.dtype = torch.float32) -> torch.Tensor:
        """The `[out_features, in_features]` matrix that the weight stands for."""
        check_type("dtype", dtype, WIDE_TYPES)
        weight = self.weight.detach().mT if self._transposed else self.weight.detach()
        return torch.empty_like(weight, dtype=dtype).copy_(weight)

    @property
    def format(self) -> torch.Tensor:
        """The state dict's header. torch's distributed checkpoints want each key to be an attribute."""
        store = local_of(self.weight)._store
        return _state.header(store.format, store.shape, store.transposed)

    def _install(self, store: Store, dtype: torch.dtype, name: str) -> None:
        """Makes this the weight, in the store's own memory."""
        vars(self).update(_parameters=Parameters(self._parameters), _weight_name=name)
        self._note_format(store.format)
        self._parameters["weight"] = as_parameter(QuantizedTensor._over(replace(store, name=name), dtype))

    def __setattr__(self, name: str, value: Any) -> None:
        if (
            name == "weight"
            and isinstance(value, torch.Tensor)
            and isinstance(self._parameters.get(name), QuantizedTensor)
        ):
            return self.register_parameter(name, value)  # type: ignore[arg-type]
        super().__setattr__(name, value)

    def register_parameter(self, name: str, param: torch.nn.Parameter | None) -> None:
        if name != "weight" or "scheme" not in vars(self) or param is None:
            return super().register_parameter(name, param)
        old = self._parameters.get(name)
        if isinstance(old, QuantizedTensor) and param.dim() != 2:
            raise ValueError(f"{old._store.name} must be a matrix; got shape {list(param.shape)}")
        if name not in self._parameters:  # pruning and parametrisations put their result back as floats
            param = as_parameter(
                param if isinstance(param, QuantizedTensor) else self._quantized_for_one_call(param)
            )
        self._parameters[name] = new = replacement(old, param)
        if isinstance(new, QuantizedTensor):
            self._note_format(new._store.format)

    def _is_sharded(self) -> bool:
        return self._split is not None or is_dtensor(self._parameters.get("weight"))

    def _key_prefix(self) -> str:
        """A tensor-parallel shard's keys differ by rank, so no file can take one rank's for another's.

        torch's distributed state dicts ask on every rank at once, so they get the whole weight's keys.
        """
        return "" if self._split is not None and called_from(STATE_DICT_API) else self._shard

    def _entries(self) -> dict[str, torch.Tensor]:
        weight = local_of(self._parameters.get("weight"))
        if not isinstance(weight, QuantizedTensor):
            return {}
        if not self._is_sharded():
            return _state.entries(weight._store)
        from pytk.nn import _sharded

        return _sharded.entries(self, of_whole=not self._key_prefix())

    def _listed_entries(self) -> dict[str, torch.Tensor]:
        entries = self._entries()
        return entries | {_state.HEADER: entries[_state.HEADER].to(self.weight.device)} if entries else {}

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        prefix += (shard := self._key_prefix())
        super()._save_to_state_dict(destination, prefix, keep_vars)
        if not keep_vars:
            destination.update({prefix + key: entry for key, entry in self._entries().items()})
        if shard and self.bias is not None and not is_dtensor(self.weight):
            destination[f"{prefix}bias"] = local_of(destination[f"{prefix}bias"])

    def _load_from_state_dict(self, state_dict: Any, prefix: str, *rest: Any) -> None:
        is_whole = not self._shard or f"{prefix}weight" in state_dict
        prefix, errors = prefix + ("" if is_whole else self._shard), rest[-1]
        try:
            if isinstance(local_of(self._parameters.get("weight")), QuantizedTensor):
                self._join_entries(state_dict, prefix, is_whole)
        except (TypeError, ValueError) as error:
            return errors.append(str(error))
        super()._load_from_state_dict(state_dict, prefix, *rest)

    def _join_entries(self, state: Any, prefix: str, is_whole: bool) -> None:
        """Turns the weight's entries into one tensor like the layer's own, for torch to copy or assign."""
        own: Store = local_of(self.weight)._store
        shape, fetch = own.shape, lambda entry: entry
        if is_sharded := self._is_sharded():
            from pytk._tensor.collectives import gathered
            from pytk.nn import _sharded

            shape, fetch = _sharded.whole_shape(self) if is_whole else own.shape, gathered
            if is_dtensor(self.bias) and isinstance(bias := state.get(f"{prefix}bias"), torch.Tensor):
                state[f"{prefix}bias"] = _sharded.bias_like(self.bias, bias, is_whole)
        given, store = state.get(f"{prefix}weight"), None
        if _state.holds_codes(state, prefix):
            if is_dtensor(given) and given.dim() != local_of(given).dim():
                raise TypeError(cannot_broadcast(own.name))
            _, format, *saved = _state.described(prefix, state.get(prefix + _state.HEADER))
            _check_layout(prefix, self._with_order_of(own, format), shape, format, *saved)
            store = _state.read(prefix, lambda key: fetch(state.get(prefix + key)))
        elif given is not None and given is not self.weight:
            like = self._with_order_of(own, given._store.format) if type(given) is QuantizedTensor else own
            store = store_of(f"{prefix}weight", fetch(given), like, shape)
        for key in (_state.HEADER, *list(_state.KEYS.values())[1:]):
            state.pop(prefix + key, None)
        if store is not None:
            store = replace(store, name=own.name)
            if store.format is not own.format:
                self._adopt(store)
            dtype = given.dtype if given.element_size() > 1 else self.weight.dtype
            state[f"{prefix}weight"] = (
                _sharded.own_share(self, store, is_whole)
                if is_sharded
                else QuantizedTensor._over(store, dtype)
            )

    def _with_order_of(self, own: Store, other: Format) -> Store:
        """No argument makes a layer with a g_idx, so a whole layer takes that from its state."""
        is_akin = (other.scheme, other.scale_block) == (own.format.scheme, own.format.scale_block)
        return replace(own, format=other) if is_akin and not self._is_sharded() else own

    def _adopt(self, store: Store) -> None:
        """Gives the weight another format's tensors, since copying into its own would quantise again."""
        weight = self.weight
        store = store.map(lambda part: torch.empty_like(part, device=weight.device).copy_(part))
        weight._become(QuantizedTensor._over(store, weight.dtype))
        self._note_format(store.format)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        if "weight" in self._buffers:  # version 1 kept the codes and scales as buffers, and no float type
            entries = {key: self._buffers.pop(key, None) for key in _state.KEYS.values()}
            entries[_state.HEADER] = torch.tensor(
                [1, list(VARIANTS).index(self.scheme), self.out_features, self.in_features], device="cpu"
            )
            dtype = torch.float32 if self.bias is None else self.bias.dtype
            self._install(_state.read("", entries.get), dtype, f"the weight of {self!r}")


def _check_layout(prefix: str, own: Store, shape: tuple[int, ...], *saved: Any) -> None:
    def shown(format: Any, shape: tuple[int, ...], transposed: bool) -> str:
        return f"{format.key} {list(shape)}{', transposed' * transposed}"

    if saved != (own.format, shape, own.transposed):
        raise ValueError(
            f"{prefix}weight was saved as {shown(*saved)}; "
            f"the layer is {shown(own.format, shape, own.transposed)}"
        )


def store_of(name: str, given: Any, own: Store, shape: tuple[int, ...]) -> Store:
    """Takes the weight of a float layer, or a QuantizedTensor."""
    wanted = [*shape[:-2], shape[-1], shape[-2]] if own.transposed else list(shape)
    if list(given.shape) != wanted:
        raise ValueError(f"{name} has shape {list(given.shape)}; the layer needs {wanted}")
    if isinstance(given, QuantizedTensor):
        if given._is_whole() and given._store.has_layout_of(replace(own, shape=shape)):
            return given._store
        given = given.dequantize(torch.float32)
    return Store.of_values(own.format, given, own.transposed, name)
