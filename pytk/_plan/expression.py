"""An epilogue as the user wrote it. It is parsed and written out afresh, so none of its text reaches C++."""

import ast
import functools
import math
import operator
import re
from collections.abc import Callable
from functools import reduce
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.nn import functional

NAMED = {name: f"{name}(x)" for name in ("relu", "gelu", "gelu_tanh", "silu")} | {"swiglu": "silu(gate) * up"}
_LONGEST, _DEEPEST = 2000, 100


class _Operation(NamedTuple):
    cuda: str
    plain: Callable[..., torch.Tensor]


class _Term(NamedTuple):
    cuda: str
    plain: Callable[[dict[str, torch.Tensor]], torch.Tensor]


def _compared(symbol: str, compare: Callable[..., torch.Tensor]) -> _Operation:
    return _Operation(f"float({{}} {symbol} {{}})", lambda a, b: compare(a, b).double())


_FUNCTIONS = {
    "abs": _Operation("fabsf({})", torch.abs),
    "min": _Operation("minimum({}, {})", torch.minimum),
    "max": _Operation("maximum({}, {})", torch.maximum),
    "clamp": _Operation("clamp({}, {}, {})", torch.clamp),
    "pow": _Operation("powf({}, {})", torch.pow),
    "round": _Operation("rintf({})", torch.round),
    "gelu": _Operation("gelu({})", lambda x: torch.where(x.isinf(), x.relu(), functional.gelu(x))),
    "gelu_tanh": _Operation("gelu_tanh({})", functools.partial(functional.gelu, approximate="tanh")),
    "where": _Operation("({} != 0 ? {} : {})", lambda test, a, b: torch.where(test != 0, a, b)),
    **{name: _Operation(f"{name}({{}})", getattr(functional, name)) for name in ("relu", "silu", "sigmoid")},
    **{
        name: _Operation(f"{name}f({{}})", getattr(torch, name))
        for name in ("exp", "exp2", "log", "log1p", "sqrt", "rsqrt", "tanh", "erf", "floor", "ceil")
    },
}
_OPERATORS: dict[type[ast.AST], _Operation] = {
    ast.Add: _Operation("({} + {})", operator.add),
    ast.Sub: _Operation("({} - {})", operator.sub),
    ast.Mult: _Operation("({} * {})", operator.mul),
    ast.Div: _Operation("({} / {})", operator.truediv),
    ast.Pow: _FUNCTIONS["pow"],
    ast.USub: _Operation("(-{})", operator.neg),
    ast.UAdd: _Operation("{}", operator.pos),
    ast.Lt: _compared("<", operator.lt),
    ast.LtE: _compared("<=", operator.le),
    ast.Gt: _compared(">", operator.gt),
    ast.GtE: _compared(">=", operator.ge),
    ast.Eq: _compared("==", operator.eq),
    ast.NotEq: _compared("!=", operator.ne),
}
_SQUARE = _Operation("square({})", torch.square)
_VARIABLES = ("x", "gate", "up")


def _refuse(node: ast.AST) -> ValueError:
    return ValueError(
        f"epilogue has {ast.unparse(node)!r}. It must be one of {', '.join(NAMED)}, or a Python expression "
        "in x (or in gate and up) of numbers, + - * / **, comparisons, if-else and "
        + ", ".join(sorted(_FUNCTIONS))
    )


def _number(node: ast.Constant) -> _Term:
    if not isinstance(node.value, int | float) or isinstance(node.value, bool):
        raise _refuse(node)
    if not (node.value == 0 or 2.0**-149 <= node.value <= torch.finfo(torch.float32).max):
        raise ValueError(f"epilogue has {node.value}, which is outside float32's range")
    value = np.float32(node.value)
    return _Term(f"{value!s}f", lambda given: next(iter(given.values())).new_full((), float(value)))


def _chain(comparisons: list[ast.cmpop]) -> _Operation | None:
    """`a < b < c`. A lambda names each operand once, so nested chains cannot double the source."""
    links = [_OPERATORS[type(link)] for link in comparisons if type(link) in _OPERATORS]
    if len(links) < len(comparisons):
        return None
    names = [f"v{index}" for index in range(len(links) + 1)]
    parameters = ", ".join(f"float {name}" for name in names)
    product = " * ".join(link.cuda.format(*pair) for link, pair in zip(links, pairwise(names), strict=True))
    return _Operation(
        f"[]({parameters}) {{{{ return {product}; }}}}({', '.join('{}' for _ in names)})",
        lambda *values: reduce(
            torch.mul, (link.plain(*pair) for link, pair in zip(links, pairwise(values), strict=True))
        ),
    )


def _operation(node: ast.expr) -> tuple[_Operation | None, list[ast.expr]]:
    match node:
        case ast.BinOp(left, ast.Pow(), ast.Constant(2)):
            return _SQUARE, [left]
        case ast.BinOp(left, op, right) | ast.Compare(left, [op], [right]):
            return _OPERATORS.get(type(op)), [left, right]
        case ast.Compare(left, comparisons, others):
            return _chain(comparisons), [left, *others]
        case ast.UnaryOp(sign, operand):
            return _OPERATORS.get(type(sign)), [operand]
        case ast.IfExp(test, body, orelse):
            return _FUNCTIONS["where"], [test, body, orelse]
        case ast.Call(ast.Name(name), arguments, []):
            # CUDA's spellings, such as fmaxf and tanhf, are taken too.
            return _FUNCTIONS.get(name) or _FUNCTIONS.get(re.sub(r"^f(?=abs|m)|f$", "", name)), arguments
    return None, []


def _check_depth(tree: ast.AST) -> None:
    """Without recursion, and before anything that recurses."""
    level = [tree]
    for _ in range(_DEEPEST + 1):
        level = [child for node in level for child in ast.iter_child_nodes(node)]
    if any(isinstance(child, ast.expr) for node in level for child in ast.iter_child_nodes(node)):
        raise ValueError(f"epilogue is nested more than {_DEEPEST} deep")


def _term(node: ast.expr) -> _Term:
    if isinstance(node, ast.Constant):
        return _number(node)
    if isinstance(node, ast.Name) and node.id in _VARIABLES:
        return _Term(node.id, operator.itemgetter(node.id))
    if isinstance(node, ast.Name) and node.id == "pi":
        return _number(ast.Constant(math.pi))
    operation, operands = _operation(node)
    if operation is None or operation.cuda.count("{}") != len(operands):
        raise _refuse(node)
    terms = [_term(operand) for operand in operands]
    return _Term(
        operation.cuda.format(*(term.cuda for term in terms)),
        lambda given: operation.plain(*(term.plain(given) for term in terms)),
    )


class Epilogue:
    def __init__(self, given: Any) -> None:
        if not isinstance(given, str | None):
            raise TypeError(f"epilogue must be a str or None; got {given!r}")
        # It may span lines, as if in brackets. A comment ends with its line, and no string can hold a #.
        text = "x" if given is None else " ".join(re.sub(r"#[^\r\n]*", "", given).split())
        text = NAMED.get(text.lower(), text)
        if len(text) > _LONGEST:
            raise ValueError(f"epilogue has {len(text)} characters; the most is {_LONGEST}")
        try:
            tree = ast.parse(
                re.sub(r"(?<![\w.])((?:\d+\.?\d*|\.\d+)(?:e[-+]?\d+)?)f\b", r"\1", text), mode="eval"
            )
        except (RecursionError, MemoryError):
            raise ValueError(f"epilogue is nested more than {_DEEPEST} deep") from None
        except (SyntaxError, ValueError) as error:
            raise ValueError(f"epilogue {given!r} is not a Python expression: {error}") from None
        _check_depth(tree)
        self._term = _term(tree.body)
        used = {node.id for node in ast.walk(tree) if isinstance(node, ast.Name)} & set(_VARIABLES)
        self.gated = bool(used - {"x"})
        if not used or (self.gated and "x" in used):
            raise ValueError(f"epilogue must use either x, or gate and up; got {given!r}")
        self.cuda = self._term.cuda

    def apply(self, values: torch.Tensor) -> torch.Tensor:
        """In plain torch."""
        if not self.gated:
            return self._term.plain({"x": values})
        half = values.shape[-1] // 2
        return self._term.plain({"gate": values[..., :half], "up": values[..., half:]})
