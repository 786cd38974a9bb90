"""pytk's quantiser for transformers' loader.

transformers reads, renames, casts, places and shards every tensor. Each layer waits for its weight and
becomes a quantised layer as that arrives. transformers is told that the checkpoint is not quantised, since it
then loads one tensor at a time, and casts each to the type of its place in the model.
"""

import re
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch
from transformers.core_model_loading import WeightRenaming
from transformers.quantizers.auto import register_quantization_config, register_quantizer
from transformers.utils.quantization_config import QuantizationConfigMixin

from pytk._formats import FORMATS, Format
from pytk._models.checkpoint.config import Description
from pytk._models.checkpoint.experts import StackReader
from pytk._models.checkpoint.files import Tensors
from pytk._models.checkpoint.layers import NOT_NEEDED, LayerReader
from pytk._models.checkpoint.layouts.base import COMPANIONS
from pytk._models.convert import adapt_owners, install
from pytk._models.hf.names import Renamer
from pytk._models.hf.saving import Saver, forget_quantization
from pytk._models.hf.stacks import Diversion
from pytk._models.selection import Selection, format_for, is_transposed, weights_of
from pytk._tensor import QuantizedTensor
from pytk._tensor.store import Store
from pytk.nn._accelerate import offloaded_weights
from pytk.nn._experts import is_experts
from pytk.nn._linear import convert
from pytk.nn._quantized_experts import put_weight
from pytk.nn._slot import as_parameter, is_dtensor

_METHOD = "pytk"


@dataclass
class Job:
    name: str
    scheme: str | None
    group_size: int | None
    skip: list[str]
    description: Description | None
    files: ExitStack

    def __deepcopy__(self, memo: Any) -> "Job":
        return self


@register_quantization_config(_METHOD)
class LoadingConfig(QuantizationConfigMixin):
    """It lives only while a model loads. No checkpoint names this method."""

    def __init__(self, job: Job) -> None:
        self.quant_method, self.job = _METHOD, job

    def to_dict(self) -> dict[str, Any]:
        return {"quant_method": _METHOD, "scheme": self.job.scheme}


class _Waiting(dict[str, Any]):
    """A float module's `_parameters`, until transformers has put its loaded weights there."""

    arrivals: dict[str, Callable[[Any], None]]

    def __setitem__(self, name: str, new: Any) -> None:
        if name in self.arrivals and getattr(new, "_is_hf_initialized", False) and not new.is_meta:
            return self.arrivals.pop(name)(new)
        super().__setitem__(name, new)


@dataclass
class _Layer:
    """One weight of a layer, or of a module of experts."""

    name: str
    module: Any
    format: Format
    like: torch.Tensor  # the float weight, on the meta device
    # The tensor that transformers brings, where that holds codes. Its device says where the weight goes.
    like_codes: torch.Tensor | None = None
    # It takes that place, and that tensor. None where the checkpoint has plain floats.
    read: Callable[..., Store] | None = None
    leaf: str = "weight"

    @property
    def key(self) -> str:
        return f"{self.name}.{self.leaf}"


@register_quantizer(_METHOD)
class Loader(Saver):
    def __init__(self, quantization_config: LoadingConfig, **options: Any) -> None:
        super().__init__()
        self.quantization_config, self.job = quantization_config, quantization_config.job
        self.pre_quantized = False
        self.waiting: dict[str, _Layer] = {}
        self.selection: Selection | None = None

    def _process_model_before_weight_loading(
        self, model: Any, checkpoint_files: Any = None, **options: Any
    ) -> None:
        self.model = model
        self.paths = [Path(file) for file in checkpoint_files or () if str(file).endswith(".safetensors")]
        self.shapes = {name: tensor.shape for name, tensor in model.state_dict().items()}
        self.distribution = getattr(model.config, "distributed_config", None)
        if (getattr(self.distribution, "fsdp_size", None) or 1) > 1:
            raise ValueError(
                "pytk.from_pretrained takes no fsdp_size; load the model, then call fully_shard on it"
            )
        if self.job.description and not self.paths:
            raise ValueError(
                f"{self.job.name} is quantised, and pytk reads such checkpoints only as safetensors"
            )

    def update_weight_conversions(self, weight_conversions: list[Any], *model: Any) -> list[Any]:
        """The first hook that knows how the checkpoint's keys are renamed."""
        tensors, renamer = Tensors(self.paths, self.job.files), Renamer(self.model, weight_conversions)
        stacks = renamer.stacks(tensors, self.job.description)
        renamer.rename(tensors, stacks)
        self.reader = LayerReader(self.model, tensors, self.job.description, renamer.layer, self.job.scheme)
        self.reader.check_floats(stacks)
        self.stacks = [StackReader(stack, self.reader) for stack in stacks.values()]
        for layer in self._layers():
            self._wait_for(layer)
        self.ignored = self.model._keys_to_ignore_on_load_unexpected
        if self.reader.layers or stacks:
            patterns = [rf"\.({COMPANIONS.pattern}|scales|pytk_\w+)$", f"^({NOT_NEEDED.pattern})$"]
            patterns += [f"^{re.escape(key)}$" for key in self.reader.zero_biases]
            self.model._keys_to_ignore_on_load_unexpected = {*(self.ignored or ()), *patterns}
        # transformers brings one tensor of each stack, and pytk reads the rest itself.
        table = {key: "a.pytk_stack" for stack in stacks.values() for key in stack.keys}
        table |= {reader.first_key: reader.stack.name for reader in self.stacks}
        self.renamings = [
            Diversion(table),
            *(WeightRenaming(rf"\.{leaf}$", ".weight") for leaf in ("weight_packed", "qweight")),
        ]
        return [*self.renamings, *weight_conversions]

    def _layers(self) -> list[_Layer]:
        job, reader = self.job, self.reader
        layers = [
            _Layer(
                name, module, reader.format_of(name), module.weight,
                reader.like_codes(name) if reader.has_codes(name) else None, partial(reader.read, name),
            )
            for name, module in reader.layers.items()
        ]  # fmt: skip
        for one in self.stacks:
            if self.distribution is not None:
                raise ValueError(
                    f"{one.stack.name} is quantised, and transformers' plans cannot shard it; load the model "
                    "whole, and use pytk.nn.parallel.ExpertParallel"
                )
            stack, codes = one.stack, reader.tensors.like(one.first_key) if one.has_codes else None
            layers.append(
                _Layer(stack.module_name, stack.module, one.format, stack.like, codes, one.read, stack.leaf)
            )
        if formats := {layer.format for layer in layers}:
            reader.check_scheme(job.name, formats)
            sizes = {format.scale_block[1] or -1 for format in formats}
            if job.skip or job.group_size not in (None, *sizes):
                raise ValueError(
                    f"{job.name} is already quantised, as {' and '.join(sorted(f.key for f in formats))}, "
                    "and runs as it is stored; leave out skip and group_size"
                )
            return layers
        if job.scheme is None:
            raise ValueError(f"{job.name} has no quantised layer; pass a scheme, one of {', '.join(FORMATS)}")
        tied = self.model.all_tied_weights_keys
        self.selection = Selection(self.model, job.scheme, job.skip, {*tied, *tied.values()}, job.group_size)
        for name, module in self.selection.layers.items():
            if is_experts(module) and self.distribution is not None:
                self.selection.reasons[module] = "sharded by transformers"
                continue
            layers += [
                _Layer(name, module, format_for(module, w, job.scheme, job.group_size), w, leaf=leaf)
                for leaf, w in weights_of(module).items()
            ]
        return layers

    def _wait_for(self, layer: _Layer) -> None:
        module = layer.module
        if layer.like_codes is not None:
            # With the codes' own shape and type in their place, transformers neither casts nor refuses them.
            setattr(module, layer.leaf, codes := as_parameter(layer.like_codes))
            codes._is_hf_initialized = True
        if not isinstance(module._parameters, _Waiting):
            vars(module)["_parameters"] = _Waiting(module._parameters)
            module._parameters.arrivals = {}
        module._parameters.arrivals[layer.leaf] = partial(self._arrive, layer)
        if self.distribution is not None:
            # Tensor parallelism keeps the forward that it finds, and the layer's class is yet to change.
            module.forward = partial(_forward, module)
        self.waiting[layer.key] = layer

    def _arrive(self, layer: _Layer, given: Any) -> None:
        del self.waiting[layer.key]
        module = layer.module
        if is_dtensor(given):
            self._arrive_sharded(layer, given)
        elif module._parameters.arrivals:  # converting it now would end the wait for its other weight
            put_weight(module, layer.leaf, self._store(layer, given.detach()), layer.like.dtype, layer.name)
        else:
            install(module, layer.leaf, self._store(layer, given.detach()), layer.like.dtype, layer.name)
        getattr(module, layer.leaf)._is_hf_initialized = True

    def _store(self, layer: _Layer, given: torch.Tensor, is_whole: bool = True) -> Store:
        if layer.read is not None:
            return layer.read(given.device, given if is_whole else None)
        if given.shape != layer.like.shape:
            raise ValueError(
                f"{layer.key} has shape {list(given.shape)}; the model needs {list(layer.like.shape)}"
            )
        return Store.of_values(layer.format, given, is_transposed(layer.module), layer.key)

    def _arrive_sharded(self, layer: _Layer, given: Any) -> None:
        """The whole weight is quantised or read first, so the shards have the scales that one GPU would."""
        from torch.distributed.tensor import Shard

        from pytk._tensor.collectives import gathered, spread
        from pytk._tensor.split import Split

        whole = (
            self._store(layer, given._local_tensor, False)
            if layer.like_codes is not None
            else self._store(layer, gathered(given))
        )
        placement, *others = given.placements
        if others:
            raise ValueError(
                f"the tp_plan shards {layer.name} over several mesh dimensions, and pytk shards over one; "
                "give it the plain colwise or rowwise style"
            )
        split = Split(given.device_mesh, Shard(placement.dim - 1) if given.dim() == 3 else placement)
        try:
            convert(layer.module, split.share(whole), layer.like.dtype, layer.name)
        except ValueError as error:
            remedy = "use fewer ranks" + ", or name the layer in skip" * (self.selection is not None)
            raise ValueError(f"{layer.name}: {error}; {remedy}") from None
        # transformers' styles read the whole layer's sizes here.
        layer.module.out_features, layer.module.in_features = whole.shape
        local: QuantizedTensor = layer.module.weight.detach()
        layer.module._parameters["weight"] = as_parameter(
            spread(local, split.mesh, [split.placement], whole.shape)
        )

    def param_element_size(self, model: Any, param_name: str, param: torch.Tensor) -> float:
        if (layer := self.waiting.get(param_name)) is None:
            return param.element_size()
        like = layer.like.mT if is_transposed(layer.module) else layer.like
        parts = layer.format.empty(like.shape, "meta").present()
        return sum(part.nbytes for part in parts.values()) / max(param.numel(), 1)

    def _process_model_after_weight_loading(self, model: Any, **options: Any) -> Any:
        for layer in self.waiting.values():
            self._settle(layer)
        for name, tensor in model.state_dict(keep_vars=True).items():
            # transformers leaves this check to the quantiser.
            if self.shapes.get(name, tensor.shape) != tensor.shape:
                raise ValueError(
                    f"{name} has shape {list(tensor.shape)}; the model needs {list(self.shapes[name])}"
                )
        # From here on it is the same as a model from quantize_model.
        model._keys_to_ignore_on_load_unexpected = self.ignored
        model._weight_conversions = [
            entry for entry in model._weight_conversions if all(entry is not own for own in self.renamings)
        ]
        for name in ("is_quantized", "quantization_method", "hf_quantizer"):
            vars(model).pop(name, None)
        forget_quantization(model.config)
        adapt_owners(model)
        if self.selection is not None:
            self.selection.report(progress=True, stacklevel=1)
        return model

    def _settle(self, layer: _Layer) -> None:
        """Its weight never arrived: it stays on disk, or is new and so presumably there to be trained."""
        module = layer.module
        if isinstance(module._parameters, _Waiting):
            vars(module)["_parameters"] = dict(module._parameters)
        if not getattr(module, layer.leaf).is_meta:
            return
        store = Store.of_values(layer.format, layer.like, is_transposed(module), layer.name)
        install(module, layer.leaf, store, layer.like.dtype, layer.name)
        if (source := offloaded_weights(module)) is None:
            return
        source.weights[layer.leaf] = layer.like.dtype, layer.like.shape[:-2]
        if layer.like_codes is not None and layer.read is not None:
            self.job.files.pop_all()  # the layer reads them on each call
            source.readers[layer.leaf] = partial(layer.read, torch.device("cpu"))


def _forward(module: Any, *arguments: Any, **options: Any) -> Any:
    return type(module).forward(module, *arguments, **options)
