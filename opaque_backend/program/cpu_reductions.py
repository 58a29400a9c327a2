"""Reductions in the forms that XLA's CPU kernels run fastest."""

import functools
import math
from typing import Any

from jaxlib.mlir import ir
from jaxlib.mlir.dialects import stablehlo

from opaque_backend.program.barriers import made_by, rounded_once, stored

_MIN_FOLDED_ELEMENTS = 1 << 13
_FOLDS = range(8, 2, -1)


def faster_reduction(reduce: Any) -> None:
    combine, *_ = reduce.body.blocks[0].operations
    if len(reduce.results) > 1 or not isinstance(reduce.result.type.element_type, ir.FloatType):
        return
    if combine.name in ("stablehlo.maximum", "stablehlo.minimum"):
        rounded_once(reduce.operands[0])
    elif combine.name == "stablehlo.add" and _multiplies_a_slice(reduce.operands[0]):
        _fold_rows(reduce)


def _multiplies_a_slice(x: Any) -> bool:
    """As in the gradient of a depthwise kernel."""
    return made_by(x) == "multiply" and "slice" in map(made_by, x.owner.operands)


def _fold_rows(total: Any) -> None:
    """The kernel for sums would store the slice first. A loop that adds up some rows does not."""
    x, dims = total.operands[0], list(total.dimensions)
    shape = x.type.shape
    if len(shape) - 1 in dims or math.prod(shape) < _MIN_FOLDED_ELEMENTS:
        return
    for count, dim in ((n, dim) for n in _FOLDS for dim in dims if shape[dim] % n == 0):
        rows, parts = shape[dim] // count, []
        for first in range(0, shape[dim], rows):
            starts, limits = [0] * len(shape), list(shape)
            starts[dim], limits[dim] = first, first + rows
            parts.append(stablehlo.slice(x, starts, limits, [1] * len(shape)))
        total.operands[0] = stored(functools.reduce(stablehlo.add, parts))
        return
