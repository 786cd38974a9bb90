"""Which modules compute what pytk's fused forwards do.

A class's name proves nothing, since transformers changes its models and users subclass them. So each forward
is run on symbols, and its operations are compared with those of a known formula.
"""

import ast
import functools
import inspect
import textwrap
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

from pytk._moe.activations import activate
from pytk._ops.norm import plain_norm

DROPOUTS = "resid_attn_dropout", "resid_mlp_dropout"
NORMS = "input_layernorm", "post_attention_layernorm"


class StandIn:
    """Takes a module's place in its own forward. transformers' wrapper of a block's forward reads these."""

    forward, gradient_checkpointing = None, False


class _Symbol:
    """Stands for a tensor or a module, and logs what is done with it."""

    def __init__(self, text: str, log: list[str]) -> None:
        self._text, self._log = text, log

    def __repr__(self) -> str:
        return self._text

    def _logged(self, text: str) -> "_Symbol":
        self._log.append(text)
        return _Symbol(text, self._log)

    def __getattr__(self, name: str) -> "_Symbol":
        return _Symbol(f"{self}.{name}", self._log)

    def __call__(self, *arguments: Any, **named: Any) -> "_Symbol":
        return self._logged(f"{self}{arguments}{sorted(named.items())}")

    def __add__(self, other: Any) -> "_Symbol":
        return self._logged("({} + {})".format(*sorted(map(repr, (self, other)))))

    def __mul__(self, other: Any) -> "_Symbol":
        return self._logged("({} * {})".format(*sorted(map(repr, (self, other)))))

    def __iter__(self) -> Iterator["_Symbol"]:
        return (_Symbol(f"{self}[{index}]", self._log) for index in range(2))

    def __bool__(self) -> bool:
        raise TypeError("a forward that branches on a value has no one formula")

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, arguments: Any, named: Any = None) -> "_Symbol":
        return _Symbol(function.__name__, arguments[0]._log)(*arguments, **(named or {}))


def _operations(forward: Callable[..., Any], members: Sequence[str]) -> list[str] | None:
    """What `forward(self, x)` does and returns, if it needs nothing of `self` but these."""
    log: list[str] = []
    module: Any = StandIn()
    vars(module).update({name: _Symbol(name, log) for name in members})
    if "self_attn" in members:
        # Attention's other arguments pass through whatever they are, unless the layer has computed them.
        attend = module.self_attn
        module.self_attn = lambda **named: attend(**{k: v for k, v in named.items() if type(v) is _Symbol})
    try:
        parameters = list(inspect.signature(forward).parameters.values())[2:]
        required = [p.name for p in parameters if p.default is p.empty and p.kind == p.POSITIONAL_OR_KEYWORD]
        result = forward(module, _Symbol("x", log), **dict.fromkeys(required))
    except Exception:  # whatever else it needs, no known formula has
        return None
    return [*sorted(log), repr(result)]


def _computes(kind: Any, formula: Callable[..., Any], members: Sequence[str]) -> bool:
    return _operations(kind.forward, members) == _operations(formula, members)


@functools.cache
def is_rms_norm(kind: type) -> bool:
    def formula(norm: Any, x: Any) -> Any:
        return plain_norm(x, norm.weight, norm.variance_epsilon)

    return _computes(kind, formula, ("weight", "variance_epsilon"))


@functools.cache
def is_gated_mlp(kind: type, projections: tuple[str, ...], activation: str) -> bool:
    def formula(mlp: Any, x: Any) -> Any:
        products = [getattr(mlp, name)(x) for name in projections]
        gate, up = products if len(products) == 2 else products[0].chunk(2, dim=-1)
        return mlp.down_proj(getattr(mlp, activation)(gate) * up)

    return _computes(kind, formula, (*projections, activation, "down_proj"))


@functools.cache
def is_pre_norm_block(kind: type, dropouts: tuple[str, ...]) -> bool:
    def formula(block: Any, x: Any) -> Any:
        first, second = [getattr(block, name) for name in dropouts] or [lambda same: same] * 2
        attended, _ = block.self_attn(hidden_states=block.input_layernorm(x))
        x = x + first(attended)
        return x + second(block.mlp(block.post_attention_layernorm(x)))

    return _computes(kind, formula, (*NORMS, "self_attn", "mlp", *dropouts))


@functools.cache
def only_projects(kind: Any, projections: tuple[str, ...]) -> bool:
    """Whether attention's forward uses its input only for its shape, and as that of these layers.

    Attention has too many branches to run on symbols, so this reads its source.
    """
    try:
        (function,) = ast.parse(textwrap.dedent(inspect.getsource(kind.forward))).body
    except (OSError, TypeError, SyntaxError, ValueError):
        return False
    if not isinstance(function, ast.FunctionDef):
        return False
    allowed = {"hidden_states.shape", *(f"self.{name}(hidden_states)" for name in projections)}
    uses = {
        ast.unparse(node)
        for node in ast.walk(function)
        for child in ast.iter_child_nodes(node)
        if isinstance(child, ast.Name) and child.id == "hidden_states"
    }
    takes_it_first = [argument.arg for argument in function.args.args[:2]] == ["self", "hidden_states"]
    return takes_it_first and uses | {"hidden_states.shape"} == allowed


@torch.no_grad()
def gate_of(activation: Any) -> str | None:
    """The gated activation that applies this module to its gate. It is found by what the module computes."""
    if not isinstance(activation, torch.nn.Module) or activation.state_dict():
        return None
    sizes = torch.logspace(-3, 5, 200, dtype=torch.float64, device="cpu")
    gates = torch.cat([-sizes, sizes])
    found, both = activation.forward(gates.clone()), torch.cat([gates, torch.ones_like(gates)])
    fitting = (n for n in ("swiglu", "geglu") if torch.allclose(found, activate(both, n, False), 1e-9, 1e-9))
    return next(fitting, None)
