"""The fused forwards. Each falls back, step by step, to the modules that it cannot skip."""

import copy
import copyreg
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.compiler import is_dynamo_compiling

import pytk._C as _C
from pytk._linear.product import Product
from pytk._linear.steps import Finish, Result, run_steps
from pytk._models.fusion.conditions import can_skip, is_plain_call, is_watched, obstacle
from pytk._models.fusion.joining import join
from pytk._models.fusion.patterns import StandIn
from pytk._ops.checks import WIDE_TYPES, needs_gradient
from pytk._ops.norm import rms_norm
from pytk.nn._layer import Projections


def _multiply(layers: Sequence[Any], x: torch.Tensor, x_scale: Any, finish: Finish) -> Result:
    weights, biases = [layer._parameters["weight"] for layer in layers], [layer.bias for layer in layers]
    if not is_dynamo_compiling():
        launchable = tuple([weight._store.launchable() for weight in weights])
        if (result := _C._linear(x, launchable, tuple(biases), x_scale, *finish.options())) is not None:
            return result
    products = [
        Product(x, x_scale, bias, weight._format_key, weight.shape[0], weight._stored_parts())
        for weight, bias in zip(weights, biases, strict=True)
    ]
    return run_steps(products, finish)


def _quantizing_for(layer: Any) -> tuple[Any, str | None]:
    """The type and the granularity in which a layer takes its input. Both are None for floats."""
    format = layer._parameters["weight"]._store.format
    return (format.activation_types[0], format.activations) if format.activations else (None, None)


def _takes(layers: Sequence[Any], x: Any) -> bool:
    """A wrong input goes to the layers themselves, which name the fault."""
    if not (is_plain_call(x) and can_skip(layers, x)):
        return False
    weight = layers[0]._parameters["weight"]
    return x.dtype in WIDE_TYPES and x.shape[-1:] == weight.shape[1:] and x.device == weight.device


class Fused(torch.nn.Module):
    """The first base of a fused module's class. The second is the class that it had."""

    _unfused: Any
    _joined: tuple[str, ...] = ()  # the layers that take the module's input

    def _layers(self) -> list[Any]:
        return [self._modules[name] for name in self._joined]

    def _join(self) -> None:
        if len(self._joined) > 1 and obstacle(layers := self._layers()) is None:
            join(layers)

    def _apply(self, fn: Callable[[torch.Tensor], torch.Tensor], recurse: bool = True) -> Any:
        super()._apply(fn, recurse)
        self._join()
        return self

    def __deepcopy__(self, memo: dict[int, Any]) -> "Fused":
        memo[id(self)] = twin = object.__new__(type(self))
        twin.__setstate__(copy.deepcopy(vars(self), memo))
        twin._join()
        return twin

    def __reduce_ex__(self, protocol: Any) -> Any:
        """Saved files hold the module as it was, so that they depend on nothing here."""
        return copyreg._reconstructor, (self._unfused, object, None), self.__getstate__()  # type: ignore[attr-defined]


class FusedAttention(Fused):
    def forward(self, hidden_states: Any, *arguments: Any, **named: Any) -> Any:
        if _takes(self._layers(), hidden_states):
            hidden_states = self._project(hidden_states, None, hidden_states.dtype)
        return super().forward(hidden_states, *arguments, **named)

    def _project(self, x: torch.Tensor, x_scale: Any, dtype: torch.dtype) -> Projections:
        layers = self._layers()
        sizes = [layer._parameters["weight"].shape[0] for layer in layers]
        results = _multiply(layers, x, x_scale, Finish(dtype)).split_with_sizes(sizes, -1)
        return Projections(x.shape, layers, results)


class FusedMlp(Fused):
    # Its name in the module, its class, and pytk's name for it with a gate.
    _activation: tuple[str, type, str]

    def forward(self, *arguments: Any, **named: Any) -> Any:
        if len(arguments) == 1 and not named and self._can_run(x := arguments[0]):
            return self._run(x, None, x.dtype, None)
        return super().forward(*arguments, **named)

    def _can_run(self, x: Any) -> bool:
        activation: Any = self._modules[self._activation[0]]
        is_same = type(activation) is self._activation[1] and not is_watched(activation)
        return is_same and _takes(self._layers(), x) and can_skip([self._modules["down_proj"]], x)

    def _run(self, x: torch.Tensor, x_scale: Any, dtype: torch.dtype, residual: torch.Tensor | None) -> Any:
        down = self._modules["down_proj"]
        narrow, granularity = _quantizing_for(down)
        gated = Finish(dtype, self._activation[2], None, narrow, granularity, may_round=True)
        hidden = _multiply(self._layers(), x, x_scale, gated)
        data, scale = hidden if granularity else (hidden, None)
        return _multiply([down], data, scale, Finish(dtype, None, residual, may_round=True))


class _Blank:
    def __add__(self, other: Any) -> "_Blank":
        return self


class _Rehearsal(StandIn):
    """Stands in for a block in its own forward, to learn what that passes on to attention.

    Defaults, and names that transformers has deprecated, are then exactly the block's.
    """

    def __init__(self) -> None:
        self.options: dict[str, Any] = {}

    def self_attn(self, hidden_states: _Blank, **options: Any) -> tuple[_Blank, None]:
        self.options = options
        return hidden_states, None

    def _same(self, x: _Blank) -> _Blank:
        return x

    input_layernorm = post_attention_layernorm = mlp = resid_attn_dropout = resid_mlp_dropout = _same


class FusedBlock(Fused):
    _norms: tuple[type, ...]  # the classes that are known to be RMSNorm
    _dropouts: tuple[str, ...]

    def forward(self, hidden_states: Any, *arguments: Any, **named: Any) -> Any:
        x, modules = hidden_states, self._modules
        if not is_plain_call(x) or needs_gradient(x) or self._may_drop() or self._checkpoints():
            return self._unfused.forward(self, x, *arguments, **named)
        rehearsal = _Rehearsal()
        self._unfused.forward(rehearsal, _Blank(), *arguments, **named)
        attention: Any = modules["self_attn"]
        attended, _ = attention(hidden_states=self._attention_input(attention, x), **rehearsal.options)
        return self._feed_forward(attended, x)

    def _may_drop(self) -> bool:
        dropouts: Any = [self._modules[name] for name in self._dropouts]
        return any(type(d) is not torch.nn.Dropout or (d.training and d.p) or is_watched(d) for d in dropouts)

    def _checkpoints(self) -> bool:
        """A checkpoint's first run may need no gradient, but must give the bits of its second."""
        return self.training and getattr(self, "gradient_checkpointing", False)

    def _can_skip_norm(self, norm: Any, x: torch.Tensor) -> bool:
        if type(norm) not in self._norms or is_watched(norm):
            return False
        weight = norm.weight
        fits = weight.dtype == x.dtype and weight.shape == x.shape[-1:] and weight.device == x.device
        is_whole = type(weight) in (torch.nn.Parameter, torch.Tensor)
        return fits and is_whole and x.dtype in WIDE_TYPES and not needs_gradient(x, weight)

    def _attention_input(self, attention: Any, x: torch.Tensor) -> Any:
        norm: Any = self._modules["input_layernorm"]
        if not self._can_skip_norm(norm, x):
            return norm(x)
        if isinstance(attention, FusedAttention) and not is_watched(attention):
            layers = attention._layers()
            if _takes(layers, x):
                data, scale, _ = _normed(norm, x, None, *_quantizing_for(layers[0]))
                return attention._project(data, scale, x.dtype)
        return _normed(norm, x, None)[0]

    def _feed_forward(self, attended: torch.Tensor, x: torch.Tensor) -> Any:
        norm: Any = self._modules["post_attention_layernorm"]
        mlp: Any = self._modules["mlp"]
        is_like_x = type(attended) is type(x) and attended.shape == x.shape and attended.dtype == x.dtype
        if not (is_like_x and self._can_skip_norm(norm, attended)):
            x = x + attended
            return x + mlp(norm(x))
        if isinstance(mlp, FusedMlp) and not is_watched(mlp) and mlp._can_run(attended):
            data, scale, x = _normed(norm, attended, x, *_quantizing_for(mlp._layers()[0]))
            return mlp._run(data, scale, x.dtype, x)
        rows, _, x = _normed(norm, attended, x)
        return x + mlp(rows)


def _normed(norm: Any, x: torch.Tensor, residual: Any, narrow: Any = None, granularity: Any = None) -> Any:
    return rms_norm(x, norm.weight, norm.variance_epsilon, residual, narrow or x.dtype, granularity)
