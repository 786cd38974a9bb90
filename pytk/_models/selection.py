"""Which of a model's layers can be quantised, why the others cannot, and the report of both."""

import sys
import warnings
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable
from fnmatch import fnmatchcase
from typing import Any

import torch

from pytk._formats import Format, format_named
from pytk._tensor import QuantizedTensor
from pytk.nn._experts import experts_obstacle, is_experts, weight_names
from pytk.nn._holder import WeightHolder
from pytk.nn._layer import QuantizedLayer
from pytk.nn._linear import Linear, class_before_conversion, is_conv1d
from pytk.nn._slot import local_of

# A subclass that has its own version of one of these would lose it.
_REPLACED_METHODS = {
    name for name, member in (vars(WeightHolder) | vars(QuantizedLayer)).items() if callable(member)
}
# Their forward is torch.nn.Linear's, written another way.
_PLAIN_SUBCLASSES = {"FalconLinear"}
NO_LAYER = "no linear layer"


def check_model(model: object) -> None:
    if not isinstance(model, torch.nn.Module):
        raise TypeError(f"model must be a torch.nn.Module; got {type(model).__name__}")


def obstacle(module: torch.nn.Module) -> str | None:
    """Why this module can never become a quantised layer, or None if it can."""
    if isinstance(module, Linear):
        return None
    if is_experts(module):
        return experts_obstacle(module)
    if not (isinstance(module, torch.nn.Linear) or is_conv1d(module)):
        return NO_LAYER
    if module._parameters.get("weight") is None:
        return "computed weights"
    if isinstance(module, torch.nn.modules.linear.NonDynamicallyQuantizableLinear):
        return "never called by its owner"
    if isinstance(module, torch.nn.Linear):
        classes = class_before_conversion(module).__mro__
        for kind in classes[: classes.index(torch.nn.Linear)]:
            own = _REPLACED_METHODS & vars(kind).keys()
            if own - ({"forward"} if kind.__name__ in _PLAIN_SUBCLASSES else set()):
                return f"has its own {min(own)}"
    return "no matrix" if module.weight.dim() != 2 else None  # type: ignore[operator]


def weights_of(module: Any) -> dict[str, Any]:
    """The parameters to quantise in a layer, or in a module of experts."""
    return {
        leaf: getattr(module, leaf) for leaf in (weight_names(module) if is_experts(module) else ["weight"])
    }


def is_transposed(module: Any) -> bool:
    return module.is_transposed if is_experts(module) else is_conv1d(module)


def format_for(module: Any, weight: torch.Tensor, scheme: str, group_size: int | None) -> Format:
    return format_named(scheme, group_size, weight.shape[-2 if is_transposed(module) else -1])


def _skipped(model: torch.nn.Module, skip: str | Iterable[str]) -> set[torch.nn.Module]:
    skipped: set[torch.nn.Module] = set()
    modules = list(model.named_modules(remove_duplicate=False))
    for pattern in [skip] if isinstance(skip, str) else skip:
        if not isinstance(pattern, str):
            raise TypeError(f"skip must hold names or patterns of names; got {pattern!r}")
        matches = [
            m for name, m in modules if fnmatchcase(name, pattern) or fnmatchcase(name, f"*.{pattern}")
        ]
        if not matches:
            raise ValueError(f"skip has {pattern!r}, which matches no module's name")
        skipped.update(inner for module in matches for inner in module.modules())
    return skipped


def _adapters(model: torch.nn.Module) -> set[torch.nn.Module]:
    """peft's layers say which of their children are adapters."""
    adapters: set[torch.nn.Module] = set()
    for module in model.modules():
        lists = [getattr(type(module), name, ()) for name in ("adapter_layer_names", "other_param_names")]
        for name, child in module.named_children():
            if name == "prompt_encoder" or any(name in names for names in lists):
                adapters.update(child.modules())
    return adapters


def spared_modules(model: torch.nn.Module, skip: str | Iterable[str]) -> dict[torch.nn.Module, str]:
    """With the reason for each."""
    return dict.fromkeys(_adapters(model), "adapter") | dict.fromkeys(_skipped(model, skip), "skipped")


def _memory_of(tensor: torch.Tensor) -> int:
    is_opaque = tensor.is_meta or tensor.numel() == 0 or type(tensor.data) is not torch.Tensor
    return id(tensor) if is_opaque else tensor.data_ptr()


class Selection:
    """`layers` are the modules to quantise, by name. `tied` names weights that are yet to be tied."""

    def __init__(
        self,
        model: torch.nn.Module,
        scheme: str,
        skip: str | Iterable[str],
        tied: Collection[str] = (),
        group_size: int | None = None,
    ) -> None:
        self.model, self.scheme = model, scheme
        self.layers: dict[str, Any] = {}
        self.reasons: dict[torch.nn.Module, str] = {}
        spared = spared_modules(model, skip)
        owners = Counter(
            _memory_of(p) for module in model.modules() for p in module.parameters(recurse=False)
        )
        module: Any
        for name, module in model.named_modules():
            if reason := spared.get(module) or obstacle(module):
                self.reasons[module] = reason
                continue
            weights = weights_of(module)
            leaf, weight = next(iter(weights.items()))
            if isinstance(module, Linear) or isinstance(weight, QuantizedTensor):
                own = module._weight_format if isinstance(module, Linear) else weight._store.format
                wanted = own if group_size is None else format_for(module, weight, scheme, group_size)
                if (own.scheme, own.scale_block) != (scheme, wanted.scale_block):
                    raise ValueError(f"{name or 'model'} is already quantised, as {own.key}; skip it")
            elif type(weight.data) is not torch.Tensor:
                raise TypeError(f"{name}.{leaf} is a {type(weight.data).__name__}; quantise before sharding")
            elif any(owners[_memory_of(w)] > 1 or f"{name}.{leaf}" in tied for leaf, w in weights.items()):
                self.reasons[module] = "tied"
            else:
                self.layers[name] = module
        # Where some layers were frozen, the rest were chosen for training, as an adapter's are.
        trained = [
            name
            for name, layer in self.layers.items()
            if any(w.requires_grad for w in weights_of(layer).values())
        ]
        if len(trained) < len(self.layers):
            self.reasons |= {self.layers.pop(name): "trainable beside frozen layers" for name in trained}

    def report(self, progress: bool, stacklevel: int) -> None:
        """After the layers were converted. It counts values, and each tied weight once."""
        converted, seen = 0, set()
        left: dict[str, list[tuple[int, str]]] = defaultdict(list)
        for prefix, module in self.model.named_modules():
            for name, parameter in module.named_parameters(prefix, recurse=False):
                if parameter in seen:
                    continue
                seen.add(parameter)
                if isinstance(local_of(parameter), QuantizedTensor):
                    converted += parameter.numel()
                elif parameter.dim() < 2 or name.endswith("_bias"):
                    left["biases and norms"].append((parameter.numel(), name))
                else:
                    kind = f"{type(module).__name__}, {self.reasons.get(module, 'not in the checkpoint')}"
                    left[kind].append((parameter.numel(), name))
        sizes = Counter({kind: sum(size for size, _ in found) for kind, found in left.items()})
        total = max(converted + sizes.total(), 1)
        lines = [f"pytk quantised {converted / total:.1%} of the model's {total:,} weights to {self.scheme}"]
        lines[0] += ", and left:" if left else "."
        for kind, size in sizes.most_common():
            more = f" and {len(left[kind]) - 1} more" if len(left[kind]) > 1 else ""
            lines.append(f"{size / total:7.1%}  {left[kind][0][1]}{more} ({kind})")
        # Experts are most of a model, so none is left in silence.
        left_experts = any(
            "expert" in name
            and reason != "skipped"
            and any(p.dim() == 3 for p in module.parameters(recurse=False))
            for name, module in self.model.named_modules()
            if (reason := self.reasons.get(module))
        )
        if 2 * converted < total or left_experts:
            warnings.warn("\n".join(lines), stacklevel=stacklevel + 1)
        elif progress:
            print("\n".join(lines), file=sys.stderr)
