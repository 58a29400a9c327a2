"""Rewrites a stitched module into the forms that XLA's CPU kernels run fastest.

This comes after lowering, so that it serves loaded Programs too and never reaches an export.
"""

import functools
import itertools
from typing import Any

from jaxlib.mlir import ir
from jaxlib.mlir.dialects import stablehlo

from opaque_backend.lowering.artifacts import operations

# The widths at which the matrix kernel wastes little.
_WHOLE_TILES = (*range(2, 9), 16, 32, 64, 128)
_MAX_TRANSPOSED_ELEMENTS = 1 << 19
_MAX_TAPS = 64


def suit_cpu_kernels(module: Any) -> None:
    with module.context:
        for op in operations(module):
            if rewrite := _REWRITES.get(op.name):
                with ir.InsertionPoint(op), op.location:
                    faster = rewrite(op.opview)
                if faster is not None:
                    op.result.replace_all_uses_with(faster)
                    op.erase()


def _weight_first(dot: Any) -> Any:
    """The kernel repacks its right operand on each call, so a large weight goes on the left."""
    numbers = stablehlo.DotDimensionNumbers(dot.dot_dimension_numbers)
    contracted = numbers.lhs_contracting_dimensions, numbers.rhs_contracting_dimensions
    if (dot.lhs.type.rank, dot.rhs.type.rank) != (2, 2) or contracted != ([1], [1]):
        return None
    (rows, inner), (columns, _) = dot.lhs.type.shape, dot.rhs.type.shape
    # The other operand and the result are then transposed in the weight's place.
    moved = rows * (inner + columns)
    moves_less = moved < min(inner * columns // 2, _MAX_TRANSPOSED_ELEMENTS)
    element = dot.result.type.element_type
    if not (rows in _WHOLE_TILES and moves_less and isinstance(element, ir.F32Type)):
        return None
    flipped = ir.RankedTensorType.get([columns, rows], element)
    product = stablehlo.dot_general(flipped, dot.rhs, dot.lhs, numbers)
    # Without the barrier XLA would swap them back.
    return stablehlo.transpose(stablehlo.OptimizationBarrierOp([product]).results[0], [1, 0])


def _depthwise_as_taps(convolution: Any) -> Any:
    """Shifted multiplications are ten to twenty times as fast as XLA's depthwise kernel."""
    x, kernel, type = convolution.lhs, convolution.rhs, convolution.result.type
    batch, channels, *counts = type.shape
    _, inputs, *window = kernel.type.shape
    places = list(itertools.product(*map(range, window)))

    def per_axis(name: str) -> list[int]:
        return list(getattr(convolution, name) or [1] * len(window))

    depthwise = inputs == 1 and x.type.shape[1] == channels > 1
    if not depthwise or len(places) > _MAX_TAPS or 0 in type.shape:
        return None
    widths = list(convolution.padding or [0, 0] * len(window))
    gaps = [step - 1 for step in per_axis("lhs_dilation")]
    zero = ir.DenseElementsAttr.get_splat(
        ir.RankedTensorType.get([], type.element_type), ir.FloatAttr.get(type.element_type, 0)
    )
    last = [0, *range(2, type.rank), 1]
    x, kernel = stablehlo.transpose(x, last), stablehlo.transpose(kernel, [*last[1:-1], 1, 0])
    edges = ([0, *sizes, 0] for sizes in (widths[::2], widths[1::2], gaps))
    x, terms = stablehlo.pad(x, stablehlo.constant(zero), *edges), []
    strides, dilation = per_axis("window_strides"), per_axis("rhs_dilation")
    for place in places:
        starts = [at * step for at, step in zip(place, dilation, strict=True)]
        ends = [
            at + (n - 1) * step + 1 for at, n, step in zip(starts, counts, strides, strict=True)
        ]
        tap = stablehlo.slice(x, [0, *starts, 0], [batch, *ends, channels], [1, *strides, 1])
        beyond = [*(at + 1 for at in place), 1, channels]
        weight = stablehlo.slice(kernel, [*place, 0, 0], beyond, [1] * type.rank)
        spread = stablehlo.broadcast_in_dim(tap.type, weight, list(range(type.rank)))
        terms.append(stablehlo.multiply(tap, spread))
    total = functools.reduce(stablehlo.add, terms)
    return stablehlo.transpose(total, [0, type.rank - 1, *range(1, type.rank - 1)])


_REWRITES = {"stablehlo.dot_general": _weight_first, "stablehlo.convolution": _depthwise_as_taps}
