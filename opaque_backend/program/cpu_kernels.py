"""Rewrites a stitched module into the forms that XLA's CPU kernels run fastest.

This comes after lowering, so that it serves loaded Programs too and never reaches an export.
"""

import functools
import itertools
import math
from typing import Any

from jaxlib.mlir import ir
from jaxlib.mlir.dialects import stablehlo

from opaque_backend.graph.cost import multiplies_bfloat16
from opaque_backend.graph.rules.windows import MAX_TAPS
from opaque_backend.lowering.artifacts import operations
from opaque_backend.program.barriers import (
    apart_from_operand,
    computed_once,
    made_by,
    rounded_once,
    row_major,
    stored,
)

# jaxlib 0.10 would drop the barriers before it fuses. Do not add 512-bit vectors here: with them,
# its arctangent is wrong.
KERNEL_OPTIONS = {"xla_disable_hlo_passes": "cse_barrier_expander"}

# The widths at which the matrix kernel wastes little.
_WHOLE_TILES = (*range(2, 9), 16, 32, 64, 128)
_MAX_TRANSPOSED_ELEMENTS = 1 << 19
# How often the product must read each element for a transpose to pay.
_MIN_TRANSPOSE_REUSE = 32
# With more, the weights no longer fit in registers.
_TAPS_PER_KERNEL = 13


def suit_cpu_kernels(module: Any) -> None:
    with module.context:
        for op in operations(module):
            if rewrite := _REWRITES.get(op.name):
                with ir.InsertionPoint(op), op.location:
                    faster = rewrite(op.opview)
                if faster is not None:
                    op.result.replace_all_uses_with(faster)
                    op.erase()


def _swapped(matrices: Any, *later: Any) -> Any:
    """In a kernel of its own, which waits for `later` so that the copy is not held for long."""
    *batch, rows, columns = range(matrices.type.rank)
    return row_major(stablehlo.transpose(stored(matrices, *later), [*batch, columns, rows]))


def _as_bfloat16(value: Any) -> Any:
    source = value.owner.operands[0] if made_by(value) == "convert" else value
    return source if isinstance(source.type.element_type, ir.BF16Type) else None


def _product(dot: Any) -> Any:
    """Only float32 products of plain or batched matrices."""
    numbers, type = stablehlo.DotDimensionNumbers(dot.dot_dimension_numbers), dot.result.type
    lhs, rhs, batch = dot.lhs, dot.rhs, numbers.lhs_batching_dimensions
    left, right = numbers.lhs_contracting_dimensions, numbers.rhs_contracting_dimensions
    matrices = len(left) == 1 and lhs.type.rank == rhs.type.rank == type.rank >= 2
    leading = batch == numbers.rhs_batching_dimensions == list(range(type.rank - 2))
    if not (matrices and leading and isinstance(type.element_type, ir.F32Type)):
        return None
    *_, rows, columns = type.shape
    narrow = multiplies_bfloat16() and _as_bfloat16(lhs) and _as_bfloat16(rhs)
    if narrow:
        lhs, rhs = _as_bfloat16(lhs), _as_bfloat16(rhs)
    for operand in (lhs, rhs):
        if made_by(operand) == "reshape":
            apart_from_operand(operand.owner)
    if left != [type.rank - 1]:
        # The fast kernel reads its left operand only along the sum.
        if columns < _MIN_TRANSPOSE_REUSE or rows == 1:
            return None
        lhs = _swapped(lhs, rhs)
    if narrow and rows == 1 and not batch:
        # For a single row XLA would widen the whole weight.
        twice = _along_rows(stored(stablehlo.concatenate([lhs, lhs], 0)), rhs, right)
        return stablehlo.slice(stored(twice), [0, 0], type.shape, [1, 1])
    return _along_rows(lhs, rhs, right)


def _along_rows(lhs: Any, rhs: Any, right: list[int]) -> Any:
    """The product that sums over the last dimension of `lhs`, and over `right` of `rhs`."""
    *stack, rows, inner = lhs.type.shape
    batch = list(range(len(stack)))
    (columns,) = (n for dim, n in enumerate(rhs.type.shape) if dim not in batch + right)
    numbers = stablehlo.DotDimensionNumbers.get(batch, batch, [len(stack) + 1], right)

    def product(a: Any, b: Any, *shape: int) -> Any:
        return stablehlo.dot_general(
            ir.RankedTensorType.get(shape, ir.F32Type.get()), a, b, numbers
        )

    # The kernel repacks its right operand on each call, so a large weight goes on the left. The
    # other operand and the result are then transposed in the weight's place.
    moves_less = rows * (inner + columns) < min(inner * columns // 2, _MAX_TRANSPOSED_ELEMENTS)
    if right == [1] and not batch and rows in _WHOLE_TILES and moves_less:
        return _swapped(product(rhs, lhs, columns, rows))
    return product(lhs, rhs, *stack, rows, columns)


def _depthwise_as_taps(convolution: Any) -> Any:
    """Shifted multiplications are ten to twenty times as fast as XLA's depthwise kernel."""
    x, kernel, type = convolution.lhs, convolution.rhs, convolution.result.type
    batch, *counts, channels = type.shape
    *window, inputs, _ = kernel.type.shape
    numbers = stablehlo.ConvDimensionNumbers(convolution.dimension_numbers)

    def per_axis(name: str) -> list[int]:
        return list(getattr(convolution, name) or [1] * len(window))

    channels_last = numbers.input_feature_dimension == type.rank - 1
    depthwise = channels_last and inputs == 1 and x.type.shape[-1] == channels > 1
    if not depthwise or math.prod(window) > MAX_TAPS or 0 in type.shape:
        return None
    widths = list(convolution.padding or [0, 0] * len(window))
    gaps = [step - 1 for step in per_axis("lhs_dilation")]
    zero = ir.DenseElementsAttr.get_splat(
        ir.RankedTensorType.get([], type.element_type), ir.FloatAttr.get(type.element_type, 0)
    )
    edges = ([0, *sizes, 0] for sizes in (widths[::2], widths[1::2], gaps))
    x = stored(stablehlo.pad(stored(x), stablehlo.constant(zero), *edges))
    kernel, terms = row_major(kernel), list[Any]()
    strides, dilation = per_axis("window_strides"), per_axis("rhs_dilation")
    for place in itertools.product(*map(range, window)):
        if len(terms) > _TAPS_PER_KERNEL:
            terms = [stored(functools.reduce(stablehlo.add, terms))]
        starts = [at * step for at, step in zip(place, dilation, strict=True)]
        ends = [
            at + (n - 1) * step + 1 for at, n, step in zip(starts, counts, strides, strict=True)
        ]
        tap = stablehlo.slice(x, [0, *starts, 0], [batch, *ends, channels], [1, *strides, 1])
        beyond = [*(at + 1 for at in place), 1, channels]
        weight = stablehlo.slice(kernel, [*place, 0, 0], beyond, [1] * type.rank)
        spread = stablehlo.broadcast_in_dim(tap.type, weight, list(range(type.rank)))
        terms.append(stablehlo.multiply(tap, spread))
    return functools.reduce(stablehlo.add, terms)


_REWRITES = {
    "stablehlo.broadcast_in_dim": computed_once,
    "stablehlo.convolution": _depthwise_as_taps,
    "stablehlo.dot_general": _product,
    "stablehlo.pad": apart_from_operand,
    "stablehlo.reduce": rounded_once,
}
