"""Matrix products in the forms that XLA's fast CPU kernel takes."""

import functools
import math
from typing import Any

from jaxlib.mlir import ir
from jaxlib.mlir.dialects import stablehlo

from opaque_backend.graph.cost import multiplies_bfloat16
from opaque_backend.program.barriers import (
    apart_from_operand,
    made_by,
    row_major,
    stored,
)
from opaque_backend.program.cpu_long_sums import long_product
from opaque_backend.program.cpu_sharing import shared_product
from opaque_backend.program.emit import equal_parts, float_sum, free_size, product, reshaped

# The widths at which the matrix kernel wastes little.
_WHOLE_TILES = (*range(2, 9), 16, 32, 64, 128)
_MAX_TRANSPOSED_ELEMENTS = 1 << 19
# How often the product must read each element for a transpose to pay.
_MIN_TRANSPOSE_REUSE = 32
_MIN_STORED_PRODUCTS = 1 << 18
_MIN_SUMMED_ELEMENTS = 1 << 20
_FEW_TERMS, _MAX_TINY_ELEMENTS, _MANY = range(2, 9), 64, 64
_POINT_WIDTHS = range(2, 5)


def _swapped(matrices: Any, *later: Any) -> Any:
    """In a kernel of its own, which waits for `later` so that the copy is not held for long."""
    *batch, rows, columns = range(matrices.type.rank)
    return row_major(stablehlo.transpose(stored(matrices, *later), [*batch, columns, rows]))


def _as_bfloat16(value: Any) -> Any:
    if made_by(value) != "convert":
        return None
    (source,) = value.owner.operands
    return source if isinstance(source.type.element_type, ir.BF16Type) else None


def faster_product(dot: Any, threads: int) -> Any:
    """Only float32 products of plain or batched matrices."""
    numbers, type = stablehlo.DotDimensionNumbers(dot.dot_dimension_numbers), dot.result.type
    lhs, rhs, batch = dot.lhs, dot.rhs, numbers.lhs_batching_dimensions
    left, right = numbers.lhs_contracting_dimensions, numbers.rhs_contracting_dimensions
    matrices = len(left) == 1 and lhs.type.rank == rhs.type.rank == type.rank >= 2
    leading = batch == numbers.rhs_batching_dimensions == list(range(type.rank - 2))
    float32 = all(isinstance(x.type.element_type, ir.F32Type) for x in (lhs, rhs, dot.result))
    if not (matrices and leading and float32):
        return None
    (*stack, rows, columns), inner = type.shape, lhs.type.shape[left[0]]
    tiny = inner in _FEW_TERMS and 1 < rows * columns <= _MAX_TINY_ELEMENTS
    if tiny and math.prod(stack) >= _MANY:
        # XLA may start a kernel for each matrix.
        return stored(_term_by_term(type, (lhs, left[0]), (rhs, right[0])))
    if inner in _POINT_WIDTHS and left == [type.rank - 1] and rows >= _MANY:
        # This is cheap enough to fuse with whatever reads it.
        return _term_by_term(type, (lhs, left[0]), (rhs, right[0]))
    narrow = multiplies_bfloat16() and _as_bfloat16(lhs) and _as_bfloat16(rhs)
    if narrow:
        lhs, rhs = _as_bfloat16(lhs), _as_bfloat16(rhs)
    for operand in (lhs, rhs):
        if made_by(operand) == "reshape":
            apart_from_operand(operand.owner)
    if left == right == [0] and not narrow and (blocked := long_product(lhs, rhs)):
        return blocked
    if batch and not narrow and min(rows, columns) == 1 < max(rows, columns):
        sides = (lhs, rhs, right[0]) if rows == 1 else (rhs, lhs, left[0])
        return reshaped(_with_vectors(*sides), *type.shape)
    if left != [type.rank - 1]:
        # The fast kernel is slower on a left operand that does not lie along the sum.
        if min(rows, columns) == 1 or max(rows, columns) < _MIN_TRANSPOSE_REUSE:
            return None
        if right == left and columns * (inner + rows) < rows * inner:
            # The other operand and the result are less to transpose.
            return _swapped(_along_rows(_swapped(rhs, lhs), lhs, left[0], threads))
        if columns < _MIN_TRANSPOSE_REUSE:
            return None
        lhs = _swapped(lhs, rhs)
    if narrow and rows == 1 and not batch:
        # For a single row XLA would widen the whole weight.
        twice = _along_rows(stored(stablehlo.concatenate([lhs, lhs], 0)), rhs, right[0], threads)
        return stablehlo.slice(stored(twice), [0, 0], type.shape, [1, 1])
    return _along_rows(lhs, rhs, right[0], threads)


def _term_by_term(type: Any, *factors: tuple[Any, int]) -> Any:
    """Each factor comes with its summed dimension."""
    *batch, rows, columns = range(type.rank)
    sides = []
    for (factor, summed), free in zip(factors, (rows, columns), strict=True):
        places = [*batch, rows, columns] if summed != free else [*batch, columns, rows]
        terms = equal_parts(stored(factor), summed, factor.type.shape[summed])
        sides.append([stablehlo.broadcast_in_dim(type, term, places) for term in terms])
    return functools.reduce(stablehlo.add, map(stablehlo.multiply, *sides))


def _with_vectors(vectors: Any, matrices: Any, summed: int) -> Any:
    """Each matrix of a batch times its vector, in a form that reads the matrix as it lies."""
    *stack, rows, columns = matrices.type.shape
    last = len(stack) + 1
    if summed == last:
        return stored(product(matrices, last, reshaped(vectors, *stack, 1, columns), last))
    if math.prod(matrices.type.shape) < _MIN_SUMMED_ELEMENTS:
        return stored(product(reshaped(vectors, *stack, 1, rows), last, matrices, summed))
    # XLA's kernel for that product keeps to one thread.
    weights = reshaped(stored(vectors), *stack, rows)
    spread = stablehlo.broadcast_in_dim(matrices.type, weights, range(last))
    return stored(float_sum(stablehlo.multiply(spread, stored(matrices)), summed))


def _along_rows(lhs: Any, rhs: Any, summed: int, threads: int) -> Any:
    """The product that sums over the last dimension of `lhs`, and over that one of `rhs`."""
    (*stack, rows, inner), columns = lhs.type.shape, free_size(rhs, summed)
    if rows == 1:
        if columns > 1 and summed == 1 and not stack:
            # XLA would sum a transposed row, in a kernel that is up to three times slower.
            return stablehlo.transpose(product(rhs, 1, lhs, 1), [1, 0])
        return product(lhs, lhs.type.rank - 1, rhs, summed)
    # The kernel repacks its right operand on each call, so a large weight goes on the left. The
    # other operand and the result are then transposed in the weight's place.
    moves_less = rows * (inner + columns) < min(inner * columns // 2, _MAX_TRANSPOSED_ELEMENTS)
    if summed == 1 and not stack and rows in _WHOLE_TILES and moves_less:
        return _swapped(_in_fast_kernel(rhs, lhs, summed, threads))
    return _in_fast_kernel(lhs, rhs, summed, threads)


def _in_fast_kernel(lhs: Any, rhs: Any, summed: int, threads: int) -> Any:
    if math.prod(lhs.type.shape) * free_size(rhs, summed) < _MIN_STORED_PRODUCTS:
        return product(lhs, lhs.type.rank - 1, rhs, summed)
    shared = shared_product(lhs, rhs, summed, threads)
    # XLA would join it to a sum or a transpose that follows, and miss the fast kernel.
    return shared or stored(product(lhs, lhs.type.rank - 1, rhs, summed))
