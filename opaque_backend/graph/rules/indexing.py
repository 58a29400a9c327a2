"""Gathers and scatters. XLA clamps a bad index, so each of these checks as eager does."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch.fx.experimental.symbolic_shapes import statically_known_true

from opaque_backend.graph.array import (
    Array,
    Unlowerable,
    broadcast_shape,
    emit,
    full,
    iota,
    require,
    same_size,
    scalar,
    where,
)
from opaque_backend.graph.core import inverse
from opaque_backend.graph.rules.registry import aten, rule

_COMBINE = {"sum": "add", "add": "add", "prod": "mul", "multiply": "mul"}
_COMBINE |= {"amax": "max", "amin": "min"}
_SUM_OF_BAG = 0


def checked(index: Array, size: Any, *, wraps: bool = False) -> Array:
    if index.dtype not in (torch.int32, torch.int64):
        raise Unlowerable("a mask selects a number of elements that depends on the data")
    index = index.to(torch.int64)
    inside = (index >= (-size if wraps else 0)) & (index < size)
    require(inside, f"index out of range in self: an index is out of bounds for size {size}")
    return where(index < 0, index + size, index) if wraps else index


def _as_rows(x: Array, indices: Sequence[Array]) -> tuple[Array, Array]:
    """Merges the indexed dimensions. XLA fuses one index into a gather, but builds a stack."""
    sizes = x.shape[: len(indices)]
    narrow = statically_known_true(math.prod(sizes) < 2**31)
    row, *others = (index.to(torch.int32 if narrow else torch.int64) for index in indices)
    for index, size in zip(others, sizes[1:], strict=True):
        row = row * size + index
    return x.reshape((math.prod(sizes), *x.shape[len(indices) :])), row.reshape((*row.shape, 1))


def gather(x: Array, indices: Sequence[Array]) -> Array:
    """`x[*indices]` for valid, non-negative indices."""
    rows, index = _as_rows(x, indices)
    shape = index.shape[:-1] + rows.shape[1:]
    if statically_known_true(x.size == 0):
        return full(shape, 0, x.dtype)
    return emit("gather", [rows, index], shape, x.dtype)


def scatter(x: Array, indices: Sequence[Array], updates: Array, combine: str) -> Array:
    """Combines `updates` into `x[*indices]`."""
    rows, index = _as_rows(x, indices)
    updates = updates.expand(index.shape[:-1] + rows.shape[1:])
    if statically_known_true(x.size * updates.size == 0):
        return x
    if x.dtype == torch.bool and combine != "set":
        raise Unlowerable("it accumulates booleans")
    return emit("scatter", [rows, index, updates], rows.shape, x.dtype, combine).reshape(x.shape)


def _selection_order(dims: Sequence[int], index_rank: int, result_rank: int) -> list[int]:
    """Moves the index's dimensions from the front to where torch puts them."""
    place = dims[0] if dims[-1] - dims[0] == len(dims) - 1 else 0
    rest = list(range(index_rank, result_rank))
    return rest[:place] + list(range(index_rank)) + rest[place:]


def _select(x: Array, indices: dict[int, Array]) -> Array:
    dims = list(indices)
    taken = gather(x.transpose(dims + x.others(dims)), list(indices.values()))
    return taken.transpose(_selection_order(dims, taken.ndim - x.ndim + len(dims), taken.ndim))


def _assign(x: Array, indices: dict[int, Array], values: Array, combine: str) -> Array:
    dims = list(indices)
    moved = x.transpose(dims + x.others(dims))
    index_shape = broadcast_shape(list(indices.values()))
    shape = [*index_shape, *moved.shape[len(dims) :]]
    order = _selection_order(dims, len(index_shape), len(shape))
    values = values.reshape(values.shape[max(values.ndim - len(shape), 0) :]).to(x.dtype)
    updates = values.expand([shape[dim] for dim in order]).transpose(inverse(order))
    written = scatter(moved, list(indices.values()), updates, combine)
    return written.transpose(inverse(dims + x.others(dims)))


def take(x: Array, dim: int, index: Array) -> Array:
    return _select(x, {dim: index})


def along(index: Array, dim: int) -> list[Array]:
    """The full coordinates that `torch.gather` and `torch.scatter` mean."""
    return [index if axis == dim else iota(index.shape, axis) for axis in range(index.ndim)]


def at_least_1d(x: Array) -> Array:
    return x if x.ndim else x.reshape([1])


def _by_dim(x: Array, indices: Sequence[Array | None]) -> dict[int, Array]:
    given = ((dim, index) for dim, index in enumerate(indices) if index is not None)
    return {dim: checked(index, x.shape[dim], wraps=True) for dim, index in given}


@rule(aten.index.Tensor)
def index(x: Array, indices: Sequence[Array | None]) -> Array:
    return _select(x, _by_dim(x, indices))


@rule(aten._unsafe_index.Tensor)
def unchecked_index(x: Array, indices: Sequence[Array | None]) -> Array:
    given = {dim: i.to(torch.int64) for dim, i in enumerate(indices) if i is not None}
    return _select(x, {dim: where(i < 0, i + x.shape[dim], i) for dim, i in given.items()})


@rule(aten.index_put.default, aten._unsafe_index_put)
def index_put(
    x: Array, indices: Sequence[Array | None], values: Array, accumulate: bool = False
) -> Array:
    given = [(dim, index) for dim, index in enumerate(indices) if index is not None]
    if len(given) == 1 and given[0][1].dtype == torch.bool and values.ndim == 0:
        ((dim, mask),) = given
        written = x + values.to(x.dtype) if accumulate else values.to(x.dtype)
        return where(mask.spread(x.shape, range(dim, dim + mask.ndim)), written, x)
    return _assign(x, _by_dim(x, indices), values, "add" if accumulate else "set")


@rule(aten.embedding)
def embedding(weight: Array, indices: Array, *_: Any, **__: Any) -> Array:
    return take(weight, 0, checked(indices, weight.shape[0]))


def _summed_by_row(updates: Array, indices: Array, rows: Any) -> Array:
    zeros = full([rows, updates.shape[-1]], 0, updates.dtype)
    return scatter(zeros, [checked(indices, rows)], updates, "add")


@rule(aten.embedding_dense_backward.default)
def embedding_backward(
    grad: Array, indices: Array, rows: Any, padding: int, by_frequency: bool
) -> Any:
    """Torch's decomposition masks each update, even where no row is padding."""
    if by_frequency:
        return NotImplemented
    total = _summed_by_row(grad.widened(), indices, rows)
    if padding >= 0:
        total = scatter(total, [scalar(padding, torch.int64)], scalar(0, total.dtype), "set")
    return total.to(grad.dtype)


@rule(aten._embedding_bag_backward.default)
def embedding_bag_backward(grad: Array, indices: Array, offsets: Array, *rest: Any) -> Array:
    """ATen sorts the indices first, which takes longer than the sums."""
    _, _, _, rows, by_frequency, mode, sparse, weights, *padding = rest
    padded = any(row >= 0 for row in padding)
    if mode != _SUM_OF_BAG or by_frequency or sparse or padded or offsets.size != grad.shape[0]:
        raise Unlowerable("only the gradient of plain sums of bags is lowered")
    # Empty bags at the end start past the last index.
    starts = scatter(
        full([indices.size + 1], 0, torch.int32), [offsets], full((), 1, torch.int32), "add"
    )
    bags = emit("cumsum", [starts], starts.shape, starts.dtype, 0).slice(0, 0, indices.size) - 1
    updates = gather(grad.widened(), [bags])
    if weights is not None:
        updates = updates * weights.widened().spread(updates.shape, [0])
    return _summed_by_row(updates, indices, rows).to(grad.dtype)


@rule(aten.index_select.default)
def index_select(x: Array, dim: int, index: Array) -> Array:
    rows = at_least_1d(x)
    taken = take(rows, x.axis(dim), checked(at_least_1d(index), rows.shape[dim]))
    return taken if x.ndim else taken.reshape(())


def _assign_rows(x: Array, dim: int, index: Array, source: Array, combine: str) -> Array:
    rows = at_least_1d(x)
    indices = {x.axis(dim): checked(at_least_1d(index), rows.shape[dim])}
    return _assign(rows, indices, at_least_1d(source), combine).reshape(x.shape)


@rule(aten.index_copy.default)
def index_copy(x: Array, dim: int, index: Array, source: Array) -> Array:
    return _assign_rows(x, dim, index, source, "set")


@rule(aten.index_add.default)
def index_add(x: Array, dim: int, index: Array, source: Array, *, alpha: Any = 1) -> Array:
    return _assign_rows(x, dim, index, source if alpha == 1 else source * alpha, "add")


def _coordinates(x: Array, dim: int, index: Array) -> list[Array]:
    """An index that only repeats over the last dimensions picks whole rows of them."""
    repeats = index.repeats
    for last in range(index.ndim - 1, dim, -1):
        if last not in repeats or not same_size(index.shape[last], x.shape[last]):
            break
        index = index.slice(last, 0, 1).reshape(index.shape[:last])
    return along(checked(index, x.shape[dim]), dim)


@rule(aten.gather.default)
def gather_along(x: Array, dim: int, index: Array, *, sparse_grad: bool = False) -> Array:
    if statically_known_true(index.size == 0):
        return full(index.shape, 0, x.dtype)
    rows = at_least_1d(x)
    coordinates = _coordinates(rows, x.axis(dim), at_least_1d(index))
    return gather(rows, coordinates).reshape(index.shape)


def _scatter_along(x: Array, dim: int, index: Array, source: Any, combine: str) -> Array:
    if statically_known_true(index.size == 0):
        return x
    rows, index, updates = at_least_1d(x), at_least_1d(index), scalar(source, x.dtype)
    for axis in range(updates.ndim):
        updates = updates.slice(axis, 0, index.shape[axis])
    dim = x.axis(dim)
    if combine in ("set", "add") and all(map(same_size, index.shape, rows.resized(dim, 1))):
        # One write for each row, as in the gradient of a maximum or a loss. This form fuses.
        written = updates if combine == "set" else rows + updates
        chosen = iota(rows.shape, dim).eq(checked(index, rows.shape[dim]))
        return where(chosen, written, rows).reshape(x.shape)
    coordinates = _coordinates(rows, dim, index)
    if combine == "set":
        return scatter(rows, coordinates, updates, combine).reshape(x.shape)
    return (
        scatter(rows.widened(), coordinates, updates.widened(), combine)
        .to(x.dtype)
        .reshape(x.shape)
    )


@rule(aten.scatter.src, aten.scatter.value, aten.scatter.reduce, aten.scatter.value_reduce)
def scatter_along(x: Array, dim: int, index: Array, source: Any, *, reduce: str = "") -> Array:
    return _scatter_along(x, dim, index, source, _COMBINE.get(reduce, "set"))


@rule(aten.scatter_add.default)
def scatter_add(x: Array, dim: int, index: Array, source: Array) -> Array:
    return _scatter_along(x, dim, index, source, "add")


@rule(aten.scatter_reduce.two)
def scatter_reduce(
    x: Array, dim: int, index: Array, source: Array, reduce: str, *, include_self: bool = True
) -> Array:
    if reduce == "mean" and not x.dtype.is_floating_point:
        raise Unlowerable("it takes a mean of integers")
    if not include_self:
        # Any one of the updates is a neutral start for a maximum or a minimum.
        neutral = {"sum": 0, "mean": 0, "prod": 1}.get(reduce, source)
        x = _scatter_along(x, dim, index, neutral, "set")
    combined = _scatter_along(x, dim, index, source, _COMBINE.get(reduce, "add"))
    if reduce != "mean":
        return combined
    counts = _scatter_along(full(x.shape, include_self, torch.int64), dim, index, 1, "add")
    return combined / where(counts.eq(0), 1, counts).to(x.dtype)


@rule(aten.index_reduce.default)
def index_reduce(
    x: Array, dim: int, index: Array, source: Array, reduce: str, *, include_self: bool = True
) -> Array:
    rows = at_least_1d(source)
    spread = at_least_1d(index).spread(rows.shape, [x.axis(dim)])
    return scatter_reduce(x, dim, spread, rows, reduce, include_self=include_self)


@rule(aten.put.default)
def put_flat(x: Array, index: Array, source: Array, accumulate: bool = False) -> Array:
    flat = [array.reshape([array.size]) for array in (x, index, source)]
    return index_put(flat[0], [flat[1]], flat[2], accumulate).reshape(x.shape)


@rule(aten.masked_scatter.default)
def masked_scatter(x: Array, mask: Array, source: Array) -> Array:
    shape = broadcast_shape([x, mask])
    chosen = mask.expand(shape).reshape([math.prod(shape)]).to(torch.int64)
    counts = emit("cumsum", [chosen], chosen.shape, torch.int64, 0).reshape(shape)
    require(counts <= source.size, "Number of elements of source < number of ones in mask")
    return where(mask, take(source.reshape([source.size]), 0, where(mask, counts - 1, 0)), x)


@rule(aten.take.default)
def take_flat(x: Array, index: Array) -> Array:
    return take(x.reshape([x.size]), 0, checked(index, x.size, wraps=True))
