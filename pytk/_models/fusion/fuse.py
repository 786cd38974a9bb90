"""pytk.fuse: finding the modules to fuse, and saying what was done."""

import functools
import sys
import warnings
from collections import defaultdict
from collections.abc import Callable
from typing import Any

import torch

from pytk._models.convert import Model
from pytk._models.fusion import patterns
from pytk._models.fusion.conditions import obstacle
from pytk._models.fusion.forwards import Fused, FusedAttention, FusedBlock, FusedMlp
from pytk._models.selection import check_model


class _LeftAlone(Exception):
    """It says why."""


@functools.cache
def _fused_class(fused: type, original: type, **members: Any) -> type:
    # transformers and accelerate know the modules that must stay on one device by their classes' names.
    return type(original.__name__, (fused, original), {"_unfused": original, **members})


def _present(module: Any, *choices: tuple[str, ...]) -> tuple[str, ...]:
    """The first of these sets of children that the module has."""
    return next((names for names in choices if all(module._modules.get(n) is not None for n in names)), ())


def _check_joinable(module: Any, names: tuple[str, ...]) -> None:
    layers = [module._modules[name] for name in names]
    if reason := obstacle(layers):
        raise _LeftAlone(reason)
    format = layers[0].weight._store.format
    if any(layer.out_features % (unit := max(format.stored_rows)) for layer in layers[:-1]):
        raise _LeftAlone(f"{format.scheme} weights join only at multiples of {unit} rows")


def _attention(module: Any, kind: type) -> tuple[type, str] | None:
    if not (names := _present(module, ("q_proj", "k_proj", "v_proj"), ("qkv_proj",))):
        return None
    if not patterns.only_projects(kind, names):
        raise _LeftAlone("its forward does more with its input than project it")
    _check_joinable(module, names)
    return _fused_class(FusedAttention, kind, _joined=names), "q, k and v in one GEMM"


def _mlp(module: Any, kind: type) -> tuple[type, str] | None:
    names = _present(module, ("gate_proj", "up_proj", "down_proj"), ("gate_up_proj", "down_proj"))[:-1]
    if not names:
        return None
    (name,) = _present(module, ("act_fn",), ("activation_fn",)) or ("",)
    if not (name and patterns.is_gated_mlp(kind, names, name)):
        raise _LeftAlone("its forward is not down(activation(gate(x)) * up(x))")
    if not (gate := patterns.gate_of(module._modules[name])):
        raise _LeftAlone("its activation is neither SiLU nor GELU with tanh")
    _check_joinable(module, names)
    _check_joinable(module, ("down_proj",))
    activation: Any = name, type(module._modules[name]), gate
    done = "gate and up in one GEMM, with their activation"
    return _fused_class(FusedMlp, kind, _joined=names, _activation=activation), done


def _block(module: Any, kind: type) -> tuple[type, str] | None:
    if not _present(module, ("self_attn",)):
        return None
    dropouts = _present(module, patterns.DROPOUTS)
    if not (_present(module, (*patterns.NORMS, "mlp")) and patterns.is_pre_norm_block(kind, dropouts)):
        raise _LeftAlone("its forward is not a norm before attention and one before an MLP, with residuals")
    norms: Any = tuple(type(module._modules[name]) for name in patterns.NORMS)
    if not all(map(patterns.is_rms_norm, norms)):
        raise _LeftAlone("its norms are not Llama's RMSNorm")
    if not any(isinstance(module._modules[name], Fused) for name in ("self_attn", "mlp")):
        raise _LeftAlone("neither its attention nor its MLP is fused")
    done = "norms joined with their residuals and quantisers"
    return _fused_class(FusedBlock, kind, _norms=norms, _dropouts=dropouts), done


def _fuse_one(module: Any, plan: Callable[[Any, type], tuple[type, str] | None]) -> str | None:
    """It says what it fused, or nothing for a module of another kind."""
    if not (found := plan(module, module._unfused if isinstance(module, Fused) else type(module))):
        return None
    if "forward" in vars(module):
        raise _LeftAlone("its forward has been replaced, as accelerate's device hooks do")
    if not isinstance(module, Fused):
        module.__class__ = found[0]
    module._join()
    return found[1]


def _report(outcomes: dict[str, dict[str, list[str]]]) -> str:
    lines = []
    for title, groups in outcomes.items():
        lines.append(f"pytk {title}:" if groups else f"pytk {title} no block, attention or gated MLP.")
        for what, names in groups.items():
            lines.append(f"  {names[0]}{f' and {len(names) - 1} more' * (len(names) > 1)} ({what})")
    return "\n".join(lines)


def fuse(model: Model, *, report: bool = True) -> Model:
    """Fuses a quantised transformer's blocks, in place, and returns the model.

    q, k and v become one GEMM, gate and up another with their activation, and each norm joins the quantiser
    after it. Modules, weights and state-dict keys stay as they are. A step that has hooks or an adapter, or
    that needs a gradient, runs as it did before.

    Args:
        report: say on standard error what was fused, and what was left alone and why. If nothing was fused,
            it warns in any case.
    """
    check_model(model)
    fused: dict[str, list[str]] = defaultdict(list)
    left: dict[str, list[str]] = defaultdict(list)
    modules: list[tuple[str, torch.nn.Module]] = list(model.named_modules())
    # A block is worth fusing only around what has been fused already.
    for plan in _attention, _mlp, _block:
        for name, module in modules:
            try:
                if done := _fuse_one(module, plan):
                    fused[f"{type(module).__name__}: {done}"].append(name or "model")
            except _LeftAlone as reason:
                left[f"{type(module).__name__}: {reason}"].append(name or "model")
    text = _report({"fused": fused, "left alone": left})
    if not fused:
        warnings.warn(text, stacklevel=2)
    elif report:
        print(text, file=sys.stderr)
    return model
