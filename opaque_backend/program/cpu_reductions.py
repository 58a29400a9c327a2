"""Reductions in the forms that XLA's CPU kernels run fastest.

YNNPACK's kernel is fast on a long array that is already stored. XLA's own loop is fast on few
terms, and computes them on the way.
"""

import math
from typing import Any

from jaxlib.mlir import ir
from jaxlib.mlir.dialects import stablehlo

from opaque_backend.program.barriers import (
    TRANSCENDENTAL,
    formula,
    rounded_once,
    store_for_all,
    stored,
)
from opaque_backend.program.emit import reduced, reshaped, scalar

_MIN_ELEMENTS = 1 << 13
# XLA cuts up a longer loop, and stores its terms first.
_MAX_TERMS = 32
_FOLDS, _VECTOR = range(8, 2, -1), 8
# The bits of the exponent and of the mantissa.
_FORMATS = {"f32": (8, 23), "f64": (11, 52)}
_STARTS = {"add": 0.0, "maximum": -math.inf, "minimum": math.inf}
# YNNPACK would store each of these first.
_AWKWARD = {"select", "compare", "bitcast_convert", "slice"}


def faster_reduction(reduce: Any) -> Any:
    body = reduce.body.blocks[0]
    combine, *rest = body.operations
    kind = combine.name.removeprefix("stablehlo.")
    if kind not in _STARTS or len(rest) != 1 or set(combine.operands) != set(body.arguments):
        return None
    if kind != "add" and isinstance(reduce.result.type.element_type, ir.FloatType):
        rounded_once(reduce.operands[0])
    (x, start), dims = reduce.operands, list(reduce.dimensions)
    if str(x.type.element_type) not in _FORMATS or math.prod(x.type.shape) < _MIN_ELEMENTS:
        return None
    ops, sources = formula(x, reduce)
    short = len(dims) == 1 and x.type.shape[dims[0]] <= _MAX_TERMS
    # YNNPACK rounds otherwise than a loop, and an extreme may be compared with a loop's result.
    awkward = ops & _AWKWARD or (ops and kind != "add")
    cheap = ops and not ops & TRANSCENDENTAL
    narrow = x.type.rank - 1 not in dims and 1 < x.type.shape[-1] < _VECTOR
    split = _even_split(x.type.shape, dims) if awkward or cheap or narrow else None
    if short or split:
        # The loop would compute them again, in whichever order it reads.
        for source in sources:
            store_for_all(source)
        x = reduce.operands[0]
    if short:
        return _in_a_loop(kind, x, start, dims[0])
    if split:
        reduce.operands[0] = _folded(kind, x, *split)
    elif awkward:
        reduce.operands[0] = stored(x)
    return None


def _even_split(shape: list[int], dims: list[int]) -> tuple[int, int] | None:
    """One of the dimensions, and a number of parts that each fill a vector."""
    splits = ((dim, count) for count in _FOLDS for dim in dims if shape[dim] % count == 0)
    return next(((d, n) for d, n in splits if math.prod(shape[d:]) >= n * _VECTOR), None)


def _folded(kind: str, x: Any, dim: int, count: int) -> Any:
    shape = x.type.shape
    parts = reshaped(x, *shape[:dim], count, shape[dim] // count, *shape[dim + 1 :])
    return _in_a_loop(kind, parts, scalar(x, _STARTS[kind]), dim)


def _in_a_loop(kind: str, x: Any, start: Any, dim: int) -> Any:
    def combine(*two: Any) -> Any:
        # This rounds nothing, but YNNPACK takes only a reduction of a single op.
        exact = getattr(stablehlo, kind)(*two)
        return stablehlo.reduce_precision(exact, *_FORMATS[str(x.type.element_type)])

    return stored(reduced(x, start, dim, combine))
