"""Sizes that depend on a call's inputs, as plain data."""

import dataclasses
import functools
import math
import operator
from collections.abc import Callable, Mapping
from typing import Any

import torch


@dataclasses.dataclass(frozen=True)
class Expr:
    """An integer expression. `Expr("symbol", (name,))` is a leaf."""

    op: str
    args: tuple[Any, ...]

    def __str__(self) -> str:
        """Python source, given `OPERATIONS` and the symbols as names."""
        if self.op == "symbol":
            return str(self.args[0])
        if self.op in _INFIX:
            return "(" + _INFIX[self.op].join(map(str, self.args)) + ")"
        return f"{self.op}({', '.join(map(str, self.args))})"


# None is a size that only the data decides.
type Size = int | Expr | None


def symbol(name: str) -> Expr:
    return Expr("symbol", (name,))


def _folding(operation: Callable[[Any, Any], Any]) -> Callable[..., Any]:
    return lambda *args: functools.reduce(operation, args)


# Keyed by the names of sympy's and torch's expression classes.
OPERATIONS: dict[str, Callable[..., Any]] = {
    "Add": _folding(operator.add),
    "Mul": _folding(operator.mul),
    "Pow": operator.pow,
    "FloorDiv": operator.floordiv,
    "CleanDiv": operator.floordiv,
    "Mod": operator.mod,
    "PythonMod": operator.mod,
    "Max": _folding(torch.sym_max),
    "Min": _folding(torch.sym_min),
    "IntTrueDiv": operator.truediv,
    "FloatTrueDiv": operator.truediv,
    "ToFloat": torch.sym_float,
    "CeilToInt": math.ceil,
    "FloorToInt": math.floor,
    "TruncToInt": math.trunc,
    "Equality": operator.eq,
    "Unequality": operator.ne,
    "LessThan": operator.le,
    "StrictLessThan": operator.lt,
    "GreaterThan": operator.ge,
    "StrictGreaterThan": operator.gt,
    "And": _folding(operator.and_),
    "Or": _folding(operator.or_),
}
_INFIX = {"Add": "+", "Mul": "*", "FloorDiv": "//", "CleanDiv": "//", "Mod": "%", "PythonMod": "%"}
_INFIX |= {"Equality": "==", "Unequality": "!=", "LessThan": "<=", "GreaterThan": ">="}


def evaluate(
    size: Any, symbols: Mapping[str, Any], operations: Mapping[str, Any] = OPERATIONS
) -> Any:
    """Substitutes `symbols`, which may be ints or another library's symbolic sizes."""
    if not isinstance(size, Expr):
        return size
    if size.op == "symbol":
        return symbols[size.args[0]]
    return operations[size.op](*(evaluate(arg, symbols, operations) for arg in size.args))


class SizeTable:
    """Translates torch's symbolic ints, given the ones that have a name."""

    def __init__(self) -> None:
        self._known: dict[Any, Any] = {}
        self._shape_env: Any = None

    def name(self, size: torch.SymInt, name: str) -> tuple[int, int]:
        """Names `size`, or `s` if it is `scale * s + offset`. Returns that scale and offset."""
        self._shape_env = size.node.shape_env
        offset, term = size.node.expr.as_coeff_Add()
        scale, inner = term.as_coeff_Mul()
        if not (inner.is_Symbol and scale.is_Integer and offset.is_Integer):
            inner, scale, offset = size.node.expr, 1, 0
        self._known[inner] = symbol(name)
        return int(scale), int(offset)

    def size(self, size: int | torch.SymInt | torch.SymBool) -> Size:
        return size if isinstance(size, int) else self.translate(size.node.expr)

    def assumptions(self) -> list[Expr]:
        """What tracing took to hold of the named sizes."""
        guards = self._shape_env.guards if self._shape_env else []
        found = (self.translate(self._shape_env.replace(guard.expr)) for guard in guards)
        return [condition for condition in found if isinstance(condition, Expr)]

    def translate(self, expr: Any) -> Any:
        if expr in self._known:
            return self._known[expr]
        if expr.is_Integer:
            return int(expr)
        if expr.is_Boolean and expr.is_Atom:
            return bool(expr)
        if expr.is_Float:
            return float(expr)
        if type(expr).__name__ not in OPERATIONS:
            return None
        args = tuple(self.translate(arg) for arg in expr.args)
        if None in args:
            return None
        translated = self._known[expr] = Expr(type(expr).__name__, args)
        return translated
