"""pytk.quantize_model."""

from collections.abc import Iterable
from typing import TypeVar

import torch
from tqdm.auto import tqdm

from pytk._formats import format_named
from pytk._models.checkpoint.buffers import fill_when_loaded
from pytk._models.hf import attach_saver
from pytk._models.selection import Selection, check_model
from pytk._tensor.store import Store, check_values
from pytk.nn._linear import Linear, convert, is_conv1d

Model = TypeVar("Model", bound=torch.nn.Module)


def adapt_owners(model: torch.nn.Module) -> None:
    """Tells the modules around quantised layers what they need to know."""
    for module in model.modules():
        # torch's own encoder would hand the weights to a fused kernel and never call the layers.
        is_encoder = isinstance(module, torch.nn.TransformerEncoder | torch.nn.TransformerEncoderLayer)
        if is_encoder and any(isinstance(inner, Linear) for inner in module.modules()):
            vars(module).update(activation_relu_or_gelu=0, use_nested_tensor=False)
    attach_saver(model)


def quantize_model(
    model: Model, scheme: str, *, skip: str | Iterable[str] = (), progress: bool = True
) -> Model:
    """Turns the model's linear layers into `pytk.nn.Linear`, in place, and returns the model.

    Args:
        scheme: a name that `quantize_weight` takes, such as "fp8".
        skip: shell patterns, such as "lm_head" or "layers.0.*". Each is matched against the end of a module's
            dotted name, and spares everything inside that module.
        progress: show a bar, and then what was converted and what was left, on standard error.

    Tied weights, adapters and subclasses with a `forward` of their own are left alone. If under half of the
    model's weights end up quantised, it warns.
    """
    check_model(model)
    format = format_named(scheme)
    selection = Selection(model, scheme, skip)
    for name, layer in selection.layers.items():
        check_values(f"{name}.weight", layer.weight)
    try:
        for name, layer in tqdm(
            selection.layers.items(), f"quantising to {scheme}", unit="layer", disable=not progress
        ):
            store = Store.of_values(format, layer.weight, is_conv1d(layer), f"{name}.weight")
            convert(layer, store, layer.weight.dtype, name)
    finally:
        adapt_owners(model)
    fill_when_loaded(model)
    selection.report(progress, stacklevel=2)
    return model
