"""Short ways to write the StableHLO ops that the CPU's rewrites share."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

from jaxlib.mlir import ir
from jaxlib.mlir.dialects import stablehlo


def shaped(value: Any, *shape: int) -> Any:
    """The type of that shape, with the value's elements."""
    return ir.RankedTensorType.get(shape, value.type.element_type)


def reshaped(value: Any, *shape: int) -> Any:
    return stablehlo.reshape(shaped(value, *shape), value)


def free_size(matrices: Any, summed: int) -> int:
    """Of the last two dimensions, the size of the one that a product keeps."""
    return int(matrices.type.shape[-2 if summed == matrices.type.rank - 1 else -1])


def product(lhs: Any, left: int, rhs: Any, right: int) -> Any:
    """In float32, for each matrix of a batch. Each operand comes with its summed dimension."""
    stack = lhs.type.shape[:-2]
    batch = list(range(len(stack)))
    numbers = stablehlo.DotDimensionNumbers.get(batch, batch, [left], [right])
    shape = [*stack, free_size(lhs, left), free_size(rhs, right)]
    return stablehlo.dot_general(
        ir.RankedTensorType.get(shape, ir.F32Type.get()), lhs, rhs, numbers, []
    )


def equal_parts(x: Any, dim: int, count: int) -> Iterator[Any]:
    shape = x.type.shape
    starts, limits, rows = [0] * len(shape), list(shape), shape[dim] // count
    for first in range(0, shape[dim], rows):
        starts[dim], limits[dim] = first, first + rows
        yield stablehlo.slice(x, starts, limits, [1] * len(shape))


def added_parts(x: Any, dim: int, count: int) -> Any:
    return functools.reduce(stablehlo.add, equal_parts(x, dim, count))


def scalar(like: Any, number: float) -> Any:
    element = ir.FloatAttr.get(like.type.element_type, number)
    return stablehlo.constant(ir.DenseElementsAttr.get_splat(shaped(like), element))


def float_sum(x: Any, dim: int) -> Any:
    return reduced(x, scalar(x, 0), dim, stablehlo.add)


def reduced(x: Any, start: Any, dim: int, combine: Callable[[Any, Any], Any]) -> Any:
    kept = x.type.shape[:dim] + x.type.shape[dim + 1 :]
    total = stablehlo.ReduceOp([shaped(x, *kept)], [x], [start], [dim])
    body = total.body.blocks.append(start.type, start.type)
    with ir.InsertionPoint(body):
        stablehlo.return_([combine(*body.arguments)])
    return total.result
