"""pytk.quantize_model."""

from collections.abc import Iterable
from typing import Any, TypeVar

import torch
from tqdm.auto import tqdm

from pytk._formats import format_named
from pytk._models.checkpoint.buffers import fill_when_loaded
from pytk._models.hf import attach_saver
from pytk._models.selection import Selection, check_model, format_for, is_transposed, weights_of
from pytk._tensor.store import Store, check_values
from pytk.nn._experts import is_experts
from pytk.nn._linear import Linear, convert
from pytk.nn._quantized_experts import convert_experts, put_weight

Model = TypeVar("Model", bound=torch.nn.Module)


def install(module: Any, leaf: str, store: Store, dtype: torch.dtype, name: str) -> None:
    """Makes the store one of the module's weights, and converts the module."""
    if is_experts(module):
        put_weight(module, leaf, store, dtype, name)
        convert_experts(module)
    else:
        convert(module, store, dtype, name)


def adapt_owners(model: torch.nn.Module) -> None:
    """Tells the modules around quantised layers what they need to know."""
    for module in model.modules():
        # torch's own encoder would hand the weights to a fused kernel and never call the layers.
        is_encoder = isinstance(module, torch.nn.TransformerEncoder | torch.nn.TransformerEncoderLayer)
        if is_encoder and any(isinstance(inner, Linear) for inner in module.modules()):
            vars(module).update(activation_relu_or_gelu=0, use_nested_tensor=False)
    attach_saver(model)


def quantize_model(
    model: Model,
    scheme: str,
    *,
    skip: str | Iterable[str] = (),
    progress: bool = True,
    group_size: int | None = None,
) -> Model:
    """Quantises the model's linear layers and experts, in place, and returns the model.

    Args:
        scheme: a name that `quantize_weight` takes, such as "fp8".
        skip: shell patterns, such as "lm_head" or "layers.0.*". Each is matched against the end of a module's
            dotted name, and spares everything inside that module.
        progress: show a bar, and then what was converted and what was left, on standard error.
        group_size: for INT4, as in `quantize_weight`.

    Tied weights, adapters and subclasses with a `forward` of their own are left alone. If under half of the
    model's weights end up quantised, it warns.
    """
    check_model(model)
    format_named(scheme)
    selection = Selection(model, scheme, skip, group_size=group_size)
    for name, layer in selection.layers.items():
        for leaf, weight in weights_of(layer).items():
            format_for(layer, weight, scheme, group_size)
            check_values(f"{name}.{leaf}", weight)
    try:
        for name, layer in tqdm(
            selection.layers.items(), f"quantising to {scheme}", unit="layer", disable=not progress
        ):
            stores = {
                leaf: Store.of_values(
                    format_for(layer, weight, scheme, group_size),
                    weight,
                    is_transposed(layer),
                    f"{name}.{leaf}",
                )
                for leaf, weight in weights_of(layer).items()
            }
            for leaf, store in stores.items():
                install(layer, leaf, store, getattr(layer, leaf).dtype, name)
    finally:
        adapt_owners(model)
    fill_when_loaded(model)
    selection.report(progress, stacklevel=2)
    return model
