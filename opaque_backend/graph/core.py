"""The core ops: the small, strict language between torch's meaning and StableHLO.

Operands of an elementwise op have one shape and one dtype, every dimension is explicit, and
each op has one result. `SPEC` is the whole contract between the rules and the lowerers.
"""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import torch

FLOAT_UNARY = (
    *("exp", "expm1", "log", "log1p", "sqrt", "rsqrt"),
    *("sin", "cos", "tan", "tanh", "floor", "ceil"),
)
ARITHMETIC = ("add", "sub", "mul", "div", "rem", "pow", "atan2", "max", "min")
BITWISE = ("and", "or", "xor", "shift_left", "shift_right")
COMPARISONS = ("eq", "ne", "lt", "le", "gt", "ge")
ELEMENTWISE = frozenset(
    (*FLOAT_UNARY, "neg", "abs", "not", *ARITHMETIC, *BITWISE, *COMPARISONS)
    + ("select", "convert", "bitcast")
)

# Each op, with the names of its attributes.
SPEC: dict[str, tuple[str, ...]] = dict.fromkeys(sorted(ELEMENTWISE), ()) | {
    "parameter": ("position",),
    # A scalar, as text: 0.0 and -0.0 must not compare equal, and NaN must equal itself.
    "constant": ("text",),
    # A symbolic size as a scalar. Only exports with dynamic shapes have one.
    "size": ("size",),
    "iota": ("dim",),
    "broadcast": ("dims",),
    "reshape": (),
    "transpose": ("permutation",),
    "slice": ("starts", "limits", "steps"),
    "concatenate": ("dim",),
    # Operands: array, scalar. Widths are (low, high, interior) for each dimension.
    "pad": ("widths",),
    # Operands: array, and the part that replaces some of it. The starts are numbers.
    "update": ("starts",),
    "reverse": ("dims",),
    # `combine` is add, mul, max, min, and, or. Max and min keep NaN.
    "reduce": ("combine", "dims"),
    "cumsum": ("dim",),
    # Stable and ascending, on integers.
    "argsort": ("dim",),
    # The result has the batch dimensions, then the left's free ones, then the right's.
    "dot": ("contracting", "batch", "precision"),
    # Channels last, with the kernel as (..., in, out).
    "convolution": ("strides", "padding", "input_dilation", "dilation", "groups", "precision"),
    # Takes rows of the operand. The indices have a last dimension of size 1.
    "gather": (),
    # Operands: array, indices as for gather, updates. `combine` is set, add, mul, max, min.
    "scatter": ("combine",),
}


class Instr(NamedTuple):
    op: str
    operands: tuple[int, ...]
    attrs: tuple[Any, ...]
    shape: tuple[Any, ...]
    dtype: torch.dtype


class Function(NamedTuple):
    """Instructions that name their operands by position. The parameters come first."""

    body: tuple[Instr, ...]
    outputs: tuple[int, ...]

    @property
    def parameters(self) -> list[Instr]:
        return [instr for instr in self.body if instr.op == "parameter"]


def constant_value(text: str, dtype: torch.dtype) -> float | int:
    return float(text) if dtype.is_floating_point else int(text)


def identity(combine: str, dtype: torch.dtype) -> float | int:
    """The value that a reduction starts from."""
    if combine in ("add", "or", "mul", "and"):
        return int(combine in ("mul", "and"))
    if dtype.is_floating_point:
        return float("-inf" if combine == "max" else "inf")
    return torch.iinfo(dtype).min if combine == "max" else torch.iinfo(dtype).max


def permuted(items: Sequence[Any], permutation: Iterable[int]) -> tuple[Any, ...]:
    return tuple(items[dim] for dim in permutation)


def inverse(permutation: Sequence[int]) -> tuple[int, ...]:
    return tuple(sorted(range(len(permutation)), key=permutation.__getitem__))
