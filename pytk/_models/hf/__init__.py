"""transformers. This file imports none of it, and the others are imported only once it is in use."""

import os
import sys
from collections.abc import Iterable
from typing import Any

import torch

from pytk._models.hf import experts_function
from pytk.nn import Linear
from pytk.nn._quantized_experts import QuantizedExperts

_OLDEST = (5, 17)
experts_function.register()


def _is_recent(version: str) -> bool:
    return tuple(map(int, version.split(".")[:2])) >= _OLDEST


def is_transformers_model(module: object) -> bool:
    """Of a version whose hooks pytk knows. Older models are treated as any other torch module."""
    library = sys.modules.get("transformers.modeling_utils")
    return (
        library is not None
        and isinstance(module, library.PreTrainedModel)
        and _is_recent(sys.modules["transformers"].__version__)
    )


def _new_saver() -> Any:
    from pytk._models.hf.saving import Saver

    return Saver()


# Pickled models name this function, so the name must outlive any move of this module.
_new_saver.__module__ = "pytk"


def attach_saver(model: torch.nn.Module) -> None:
    """Makes `save_pretrained` write a standard checkpoint, in the model and in the models inside it."""
    for module in filter(is_transformers_model, model.modules()):
        if any(isinstance(inner, Linear | QuantizedExperts) for inner in module.modules()):
            module.hf_quantizer = _new_saver()


def from_pretrained(
    name_or_folder: str | os.PathLike[str],
    scheme: str | None = None,
    *,
    model_class: Any = None,
    skip: str | Iterable[str] = (),
    group_size: int | None = None,
    **transformers_options: Any,
) -> Any:
    """Loads a transformers model, from the hub or a folder, with pytk's layers.

    Args:
        scheme: quantises a float checkpoint as it loads, one layer at a time. A quantised checkpoint runs as
            it is stored, and needs none; "int4-fp8" or "mxfp4-fp8" gives such weights FP8 activations.
        model_class: such as `AutoModelForCausalLM`. By default, the class that the checkpoint names.
        skip: modules to leave in floats, as in `quantize_model`.
        group_size: for quantising to INT4, as in `quantize_weight`.
        transformers_options: those of transformers' `from_pretrained`, such as `device_map` and `dtype`.
    """
    try:
        import transformers
    except ModuleNotFoundError as error:
        raise ImportError("from_pretrained needs transformers: pip install 'pytk-kernels[models]'") from error
    if not _is_recent(transformers.__version__):
        raise ImportError(
            f"from_pretrained needs transformers 5.17 or later; this is {transformers.__version__}"
        )
    from pytk._models.hf.loading import load

    return load(
        os.path.expanduser(name_or_folder), scheme, group_size, model_class, skip, transformers_options
    )
