"""pytk.nn.Linear."""

import copy
from collections.abc import Callable
from types import MethodType
from typing import Any

import torch

from pytk._ops.checks import WIDE_TYPES, check_device, check_tensor, check_type
from pytk.nn._schemes import SCHEMES, Weights, quantized, scheme_named

_VERSION = 1


# An op, because torch.compile lets a backward pass ask nothing about its tensors' layouts.
@torch.library.custom_op("pytk::layer_weight", mutates_args=())
def _layer_weight(
    weight: torch.Tensor, weight_scale: torch.Tensor, global_scale: torch.Tensor | None,
    scheme: str, n: int, k: int, dtype: torch.dtype,
) -> torch.Tensor:  # fmt: skip
    return SCHEMES[scheme].dequantize(Weights(weight, weight_scale, global_scale), n, k, dtype).contiguous()


_layer_weight.register_fake(lambda weight, _, __, scheme, n, k, dtype: weight.new_empty(n, k, dtype=dtype))


class _Multiply(torch.autograd.Function):
    """The gradient passes straight through the rounding of x."""

    @staticmethod
    def forward(
        x: torch.Tensor, bias: torch.Tensor | None, scheme: str, n: int, *weights: Any
    ) -> torch.Tensor:
        return SCHEMES[scheme].multiply(x, Weights(*weights), bias, n)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: torch.Tensor) -> None:
        ctx.scheme, ctx.n, ctx.k = inputs[2], inputs[3], inputs[0].shape[-1]
        ctx.save_for_backward(*inputs[4:])

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        of_x = of_bias = None
        if ctx.needs_input_grad[0]:
            of_x = gradient @ torch.ops.pytk.layer_weight(
                *ctx.saved_tensors, ctx.scheme, ctx.n, ctx.k, gradient.dtype
            )
        if ctx.needs_input_grad[1]:
            of_bias = gradient.sum(0, dtype=torch.float32)
        return of_x, of_bias, None, None, None, None, None


class Linear(torch.nn.Linear):
    """`torch.nn.Linear` with a frozen, quantised weight. The output has the input's type.

    `scheme` is "fp8", "fp8-block", "int8" or "nvfp4". Gradients flow to the input and the bias.
    """

    # Saved models name the class, so the name must outlive any move of this module.
    __module__ = "pytk.nn"

    scheme: str
    weight_scale: torch.Tensor
    global_scale: torch.Tensor | None
    # Tensor parallelism sets these.
    _shard = ""
    _adds_bias = True

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
        *,
        scheme: str = "fp8",
    ) -> None:
        chosen = scheme_named(scheme)
        super().__init__(in_features, out_features, bias, device, dtype)
        check_weight("the weight", self.weight)
        convert(self, scheme, quantized(self.weight, chosen))

    @classmethod
    def from_linear(cls, linear: torch.nn.Linear, scheme: str = "fp8") -> "Linear":
        """A quantised copy of `linear`, which is left as it is."""
        if not isinstance(linear, torch.nn.Linear) or isinstance(linear, Linear):
            raise TypeError(f"linear must be an unquantised torch.nn.Linear; got {linear!r}")
        check_weight("linear.weight", linear.weight)
        layer = cls(linear.in_features, linear.out_features, False, "meta", scheme=scheme)
        convert(layer, scheme, quantized(linear.weight, SCHEMES[scheme]))
        layer.bias = copy.deepcopy(linear.bias)
        return layer.train(linear.training)

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        check_tensor("input", input, WIDE_TYPES)
        if input.dim() == 0 or input.shape[-1] != self.in_features:
            raise ValueError(f"input must be [..., {self.in_features}]; got shape {list(input.shape)}")
        weights, bias = self._weights(), self.bias if self._adds_bias else None
        check_device("input", input, "the weight", weights.weight)
        if not input.is_meta and torch.is_autocast_enabled(device := input.device.type):
            input = input.to(torch.get_autocast_dtype(device))
        leading = input.shape[:-1]
        rows = input if len(leading) == 1 else input.reshape(leading.numel(), self.in_features)
        if torch.is_grad_enabled() and (input.requires_grad or (bias is not None and bias.requires_grad)):
            out = _Multiply.apply(rows, bias, self.scheme, self.out_features, *weights)
        else:
            out = SCHEMES[self.scheme].multiply(rows, weights, bias, self.out_features)
        return out if len(leading) == 1 else out.view(*leading, self.out_features)

    def dequantized_weight(self, dtype: torch.dtype = torch.float32) -> torch.Tensor:
        """The `[out_features, in_features]` matrix that the stored tensors stand for."""
        check_type("dtype", dtype, WIDE_TYPES)
        return _layer_weight(*self._weights(), self.scheme, self.out_features, self.in_features, dtype)

    def reset_parameters(self) -> None:
        if "weight" in self._parameters:
            return super().reset_parameters()
        fresh = torch.nn.Linear(self.in_features, self.out_features, device=self.weight.device)
        convert(self, self.scheme, quantized(fresh.weight, SCHEMES[self.scheme]))
        if self.bias is not None:
            self.bias.detach().copy_(fresh.bias.detach())

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, scheme={self.scheme!r}"

    def _weights(self) -> Weights:
        stored: Any = self._buffers
        return Weights(stored["weight"], stored["weight_scale"], stored["global_scale"])

    def _apply(self, fn: Callable[[torch.Tensor], torch.Tensor], recurse: bool = True) -> "Linear":
        """Behind `.to`, `.half` and the rest. The stored tensors follow every move, but no cast."""
        stored = {id(tensor) for tensor in self._weights()}

        def keeping_bits(tensor: torch.Tensor) -> torch.Tensor:
            if id(tensor) not in stored:
                return fn(tensor)
            bits = fn(tensor.view({1: torch.int8, 4: torch.int32}[tensor.element_size()]))
            is_cast = bits.is_floating_point() or bits.element_size() != tensor.element_size()
            return tensor.to(bits.device) if is_cast else bits.view(tensor.dtype)

        return super()._apply(keeping_bits, recurse)

    def _format(self) -> list[int]:
        return [_VERSION, list(SCHEMES).index(self.scheme), self.out_features, self.in_features]

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix + self._shard, keep_vars)
        destination[f"{prefix}{self._shard}format"] = torch.tensor(self._format(), device="cpu")

    def _load_from_state_dict(self, state_dict: Any, prefix: str, *rest: Any) -> None:
        prefix, errors = prefix + self._shard, rest[-1]
        header, weight = state_dict.pop(f"{prefix}format", None), state_dict.get(f"{prefix}weight")
        try:
            if header is None and weight is not None and f"{prefix}weight_scale" not in state_dict:
                self._quantize_entry(state_dict, prefix)
            elif header is not None or weight is not None:
                self._check_entry(state_dict, prefix, header)
        except (TypeError, ValueError) as error:
            return errors.append(str(error))
        super()._load_from_state_dict(state_dict, prefix, *rest)

    def _quantize_entry(self, state: Any, prefix: str) -> None:
        """Takes the state of a torch.nn.Linear."""
        weight, shape = state[f"{prefix}weight"], [self.out_features, self.in_features]
        check_weight(f"{prefix}weight", weight)
        if list(weight.shape) != shape:
            raise ValueError(f"{prefix}weight has shape {list(weight.shape)}; the layer needs {shape}")
        weights = quantized(weight, SCHEMES[self.scheme])._asdict()
        state.update({prefix + name: tensor for name, tensor in weights.items() if tensor is not None})

    def _check_entry(self, state: Any, prefix: str, header: torch.Tensor | None) -> None:
        found = [] if header is None else header.flatten().tolist()
        if found[:1] != [_VERSION]:
            raise ValueError(
                f"{prefix}format gives version {found[0] if found else 'none'}, and this pytk reads version "
                f"{_VERSION}; upgrade pytk, or use load_checkpoint for other libraries' files"
            )
        if found != self._format():
            scheme = dict(enumerate(SCHEMES)).get(sum(found[1:2]), "an unknown scheme")
            raise ValueError(
                f"{prefix}weight was saved as {scheme} {found[2:]}; "
                f"the layer is {self.scheme} {self._format()[2:]}"
            )
        # torch would cast a wrong type, and would load some tensors though others are missing.
        for name, own in self._weights()._asdict().items():
            if own is not None:
                check_tensor(prefix + name, given := state.get(prefix + name), (own.dtype,))
                if given.shape != own.shape:
                    raise ValueError(
                        f"{prefix}{name} has shape {list(given.shape)}; it must be {list(own.shape)}"
                    )


def check_weight(name: str, weight: torch.Tensor) -> None:
    check_tensor(name, weight, WIDE_TYPES)
    if weight.is_meta or weight.numel() == 0:
        return
    if not all(extreme.isfinite() for extreme in weight.detach().aminmax()):
        raise ValueError(f"{name} holds a NaN or an infinity, so it cannot be quantised")


def convert(layer: torch.nn.Linear, scheme: str, weights: Weights) -> None:
    """Makes a layer quantised where it stands, so its hooks and every reference to it stay good."""
    if not isinstance(layer, Linear):
        layer.__class__ = Linear
    layer._parameters.pop("weight", None)
    layer.scheme = scheme  # type: ignore[assignment]
    for name, tensor in weights._asdict().items():
        layer.register_buffer(name, tensor)
    if "_old_forward" in vars(layer):  # what accelerate's device hook calls
        layer._old_forward = MethodType(Linear.forward, layer)  # type: ignore[assignment]


def leave_fused_paths(model: torch.nn.Module) -> None:
    """torch's own encoder would hand the stored weights to a fused kernel and never call the layers."""
    for module in model.modules():
        is_encoder = isinstance(module, torch.nn.TransformerEncoder | torch.nn.TransformerEncoderLayer)
        if is_encoder and any(isinstance(inner, Linear) for inner in module.modules()):
            vars(module).update(activation_relu_or_gelu=0, use_nested_tensor=False)
