"""Makes a batch of a matrix product that XLA's kernel would share badly among the threads.

That kernel cuts a result into tiles whatever the number of threads, and a product of ten million
multiplications can be a single tile. Each matrix of a batch is always a task of its own.
"""

import math
from typing import Any

from jaxlib.mlir import ir
from jaxlib.mlir.dialects import stablehlo

from opaque_backend.program.barriers import row_major, stored
from opaque_backend.program.cpu_long_sums import by_terms, row_blocks
from opaque_backend.program.emit import free_size, product, reshaped, shaped

# A smaller share is done before another thread has started on it.
_MIN_SHARE_PRODUCTS = 1 << 19
# The multiplications that one thread does in the time that it copies an element.
_PRODUCTS_PER_COPY = 8
_MIN_SPEEDUP = 1.15
# A thinner share would waste the kernel's registers.
_MIN_SHARE_SIZE = 32
# A tile grows until it reads or writes this many elements. See `choose_split_factors` in YNNPACK.
_TILE_ELEMENTS, _MAX_COUNTED_TERMS = 1 << 16, 1024
_FIRST_ROWS, _COLUMN_STEP, _TALLNESS = 16, 64, 4


def shared_product(lhs: Any, rhs: Any, summed: int, threads: int) -> Any:
    """A float32 product as a batch of smaller ones, or None if that would not pay."""
    if lhs.type.rank > 2 or not isinstance(lhs.type.element_type, ir.F32Type):
        return None
    (rows, inner), columns = lhs.type.shape, free_size(rhs, summed)
    best, least = None, _busiest(rows, inner, columns, threads) / _MIN_SPEEDUP
    for parts in range(2, min(threads, rows * inner * columns // _MIN_SHARE_PRODUCTS) + 1):
        # For each way, the size that it divides and the elements that it copies or packs again.
        ways = {_by_rows: (rows, 2 * parts * inner * columns)}
        if summed == 1:
            ways[_by_columns] = columns, parts * rows * inner
        else:
            ways[by_terms] = inner, rows * inner + parts * rows * columns
        for way, (size, copied) in ways.items():
            work = rows * inner * columns / parts + _PRODUCTS_PER_COPY * copied
            if size % parts == 0 and size >= parts * _MIN_SHARE_SIZE and work < least:
                best, least = (way, parts), work
    return best and best[0](lhs, rhs, summed, best[1])


def _busiest(rows: int, inner: int, columns: int, threads: int) -> int:
    """The multiplications of the thread that XLA's own tiles give the most."""
    height, width = _tile(rows, inner, columns)
    if math.ceil(rows / height) * math.ceil(columns / width) > 4 * threads:
        return rows * inner * columns // threads
    loads = [0] * threads
    for left in range(0, columns, width):
        for top in range(0, rows, height):
            loads[loads.index(min(loads))] += min(height, rows - top) * min(width, columns - left)
    return max(loads) * inner


def _tile(rows: int, inner: int, columns: int) -> tuple[int, int]:
    height, terms = _FIRST_ROWS, min(inner, _MAX_COUNTED_TERMS)
    width = min(columns, _COLUMN_STEP * max(1, _TILE_ELEMENTS // 2 // inner // _COLUMN_STEP))
    while height < rows or width < columns:
        full = max((height + width) * terms, height * width) >= _TILE_ELEMENTS
        if full and height * width >= min(rows, _COLUMN_STEP) * min(columns, _COLUMN_STEP):
            break
        if width < columns and height >= min(rows, _TALLNESS * width):
            width *= 2
        else:
            height *= 2
    return height, width


def _repeated(matrix: Any, parts: int) -> Any:
    type = shaped(matrix, parts, *matrix.type.shape)
    return stored(stablehlo.broadcast_in_dim(type, stored(matrix), [1, 2]))


def _by_rows(lhs: Any, rhs: Any, summed: int, parts: int) -> Any:
    shares = stored(product(row_blocks(lhs, parts), 2, _repeated(rhs, parts), summed + 1))
    return reshaped(shares, lhs.type.shape[0], free_size(rhs, summed))


def _by_columns(lhs: Any, rhs: Any, summed: int, parts: int) -> Any:
    shares = stored(product(_repeated(lhs, parts), 2, row_blocks(rhs, parts), summed + 1))
    # Fused with its readers, the transpose would stop them from vectorising.
    side_by_side = row_major(stablehlo.transpose(shares, [1, 0, 2]))
    return reshaped(side_by_side, lhs.type.shape[0], rhs.type.shape[0])
