"""Computes a matrix product over many terms as a batch of shorter sums, and adds those up."""

import math
from typing import Any

from jaxlib.mlir.dialects import stablehlo

from opaque_backend.program.barriers import row_major, stored
from opaque_backend.program.emit import added_parts, float_sum, product, reshaped

# Blocks of about this many terms stay in the cache.
_BLOCK_TERMS, _BLOCK_SIZES = 256, range(128, 1025)
_MIN_LONG_SUM = 1024
# Up to this, the blocks' results take less memory than the operands.
_MAX_RESULT_RATIO = 128
# The kernel is slow on fewer columns.
_NARROW = 32
# So few are added in whichever loop reads their sum.
_FEW_PARTS = 8


def long_product(lhs: Any, rhs: Any) -> Any:
    """Of float32 matrices that are both summed over many rows, as for a weight's gradient.

    It is a batch of shorter sums, or None if that would not pay.
    """
    (inner, rows), columns = lhs.type.shape, rhs.type.shape[1]
    small = rows * columns <= _MAX_RESULT_RATIO * (rows + columns)
    if not (small and min(rows, columns) > 1 and inner >= _MIN_LONG_SUM):
        return None
    sizes = (size for size in _BLOCK_SIZES if inner % size == 0)
    terms = min(sizes, key=lambda size: abs(math.log(size / _BLOCK_TERMS)), default=inner)
    if terms == inner:
        return None
    lhs, rhs = row_blocks(lhs, inner // terms), row_blocks(rhs, inner // terms)
    if columns < min(rows, _NARROW):
        return stablehlo.transpose(_total(product(rhs, 1, lhs, 1)), [1, 0])
    return _total(product(lhs, 1, rhs, 1))


def by_terms(lhs: Any, rhs: Any, summed: int, parts: int) -> Any:
    rows, inner = lhs.type.shape
    blocks = stablehlo.transpose(reshaped(stored(lhs), rows, parts, inner // parts), [1, 0, 2])
    return _total(product(row_major(blocks), 2, row_blocks(rhs, parts), summed + 1))


def row_blocks(matrix: Any, parts: int) -> Any:
    rows, columns = matrix.type.shape
    return reshaped(stored(matrix), parts, rows // parts, columns)


def _total(sums: Any) -> Any:
    parts, *shape = sums.type.shape
    if parts > _FEW_PARTS:
        return stored(float_sum(stored(sums), 0))
    return reshaped(added_parts(stored(sums), 0, parts), *shape)
