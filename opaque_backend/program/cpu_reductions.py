"""Reductions in the forms that XLA's CPU kernels run fastest."""

import functools
import math
from typing import Any

from jaxlib.mlir import ir
from jaxlib.mlir.dialects import stablehlo

from opaque_backend.program.barriers import made_by, rounded_once, stored
from opaque_backend.program.emit import added_parts, equal_parts

_MIN_ELEMENTS = 1 << 13
_FOLDS = range(8, 2, -1)
_MAX_TERMS, _MAX_ADJACENT_TERMS = 16, 4
# The kernel for sums computes these itself on the way.
_IN_THE_SUM = {
    *("add", "subtract", "multiply", "divide", "maximum", "minimum", "power", "negate", "abs"),
    *("exponential", "exponential_minus_one", "log", "log_plus_one", "tanh", "sqrt", "rsqrt"),
    *("floor", "ceil", "convert", "reshape"),
}
_BEFORE_THE_SUM = ("select", "compare", "bitcast_convert")


def faster_reduction(reduce: Any) -> Any:
    combine, *rest = reduce.body.blocks[0].operations
    if len(reduce.results) > 1 or not isinstance(reduce.result.type.element_type, ir.FloatType):
        return None
    if combine.name in ("stablehlo.maximum", "stablehlo.minimum"):
        rounded_once(reduce.operands[0])
    elif combine.name == "stablehlo.add" and len(rest) == 1 and _has_few_terms(reduce):
        return _term_by_term(reduce)
    elif combine.name == "stablehlo.add" and _multiplies_a_slice(reduce.operands[0]):
        _fold_rows(reduce)
    elif combine.name == "stablehlo.add" and _would_store_parts(reduce):
        reduce.operands[0] = stored(reduce.operands[0])
    return None


def _would_store_parts(total: Any) -> bool:
    """Whether XLA would cut up the formula that is summed. One loop computes it faster."""
    size = math.prod(total.operands[0].type.shape)
    inside, pending = {total.operation}, [total.operands[0]]
    while pending and size >= _MIN_ELEMENTS:
        value = pending.pop()
        private = all(use.owner.operation in inside for use in value.uses)
        if not private or math.prod(value.type.shape) < size:
            continue
        if made_by(value) in _BEFORE_THE_SUM:
            return True
        if made_by(value) in _IN_THE_SUM and value.owner.operation not in inside:
            inside.add(value.owner.operation)
            pending += value.owner.operands
    return False


def _has_few_terms(total: Any) -> bool:
    shape, dims = total.operands[0].type.shape, list(total.dimensions)
    limit = _MAX_ADJACENT_TERMS if len(shape) - 1 in dims else _MAX_TERMS
    large = math.prod(shape) >= _MIN_ELEMENTS
    return large and len(dims) == 1 and shape[dims[0]] <= limit


def _term_by_term(total: Any) -> Any:
    """The kernel for sums would first store what is broadcast, and is slow on short rows."""
    (x, start), (dim,), type = total.operands, total.dimensions, total.result.type
    terms = [stablehlo.reshape(type, part) for part in equal_parts(x, dim, x.type.shape[dim])]
    return stored(
        functools.reduce(stablehlo.add, terms, stablehlo.broadcast_in_dim(type, start, []))
    )


def _multiplies_a_slice(x: Any) -> bool:
    """As in the gradient of a depthwise kernel."""
    return made_by(x) == "multiply" and "slice" in map(made_by, x.owner.operands)


def _fold_rows(total: Any) -> None:
    """The kernel for sums would store the slice first. A loop that adds up some rows does not."""
    x, dims = total.operands[0], list(total.dimensions)
    shape = x.type.shape
    if len(shape) - 1 in dims or math.prod(shape) < _MIN_ELEMENTS:
        return
    for count, dim in ((n, dim) for n in _FOLDS for dim in dims if shape[dim] % n == 0):
        total.operands[0] = stored(added_parts(x, dim, count))
        return
