"""Ops that move elements without computing: views, joins, pads and their inverses."""

import itertools
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch.fx.experimental.symbolic_shapes import statically_known_true

from opaque_backend.graph.array import Array, concatenate, emit, full, iota, is_one, where
from opaque_backend.graph.rules.registry import aten, prims, rule

_MIN_PARTS = 32


@rule(aten.alias, aten.detach, aten.clone, aten.lift_fresh, aten.lift_fresh_copy)
@rule(prims.view_of, prims.clone, prims.copy_strided)
def same(x: Array, *_: Any, **__: Any) -> Array:
    return x


@rule(aten.view.default, aten._unsafe_view, aten._reshape_alias, aten.reshape, prims.reshape)
def reshape(x: Array, shape: Sequence[Any], strides: Any = None) -> Array:
    given = math.prod(size for size in shape if not _is_wildcard(size))
    return x.reshape([x.size // given if _is_wildcard(size) else size for size in shape])


def _is_wildcard(size: Any) -> bool:
    return isinstance(size, int) and size == -1


@rule(aten.permute, prims.transpose)
def permute(x: Array, dims: Sequence[int]) -> Array:
    return x.transpose(map(x.axis, dims))


@rule(aten.transpose.int, aten.t)
def transpose(x: Array, first: int = 0, second: int = -1) -> Array:
    swap = {x.axis(first): x.axis(second), x.axis(second): x.axis(first)}
    return x.transpose(swap.get(dim, dim) for dim in range(x.ndim))


@rule(aten.expand)
def expand(x: Array, shape: Sequence[Any], *, implicit: bool = False) -> Array:
    dims = range(-len(shape), 0)
    return x.expand([x.shape[dim] if _is_wildcard(shape[dim]) else shape[dim] for dim in dims])


rule(prims.broadcast_in_dim)(Array.spread)


@rule(aten.unsqueeze)
def unsqueeze(x: Array, dim: int) -> Array:
    dim %= x.ndim + 1
    return x.reshape((*x.shape[:dim], 1, *x.shape[dim:]))


@rule(aten.squeeze.default, aten.squeeze.dim, aten.squeeze.dims, prims.squeeze)
def squeeze(x: Array, dims: Any = None) -> Array:
    chosen = range(x.ndim) if dims is None else [dims] if isinstance(dims, int) else dims
    axes = {x.axis(dim) for dim in chosen}
    return x.reshape([s for dim, s in enumerate(x.shape) if dim not in axes or not is_one(s)])


@rule(prims.collapse_view, prims.collapse)
def collapse(x: Array, start: int, end: int) -> Array:
    return x.reshape((*x.shape[:start], math.prod(x.shape[start : end + 1]), *x.shape[end + 1 :]))


@rule(prims.split_dim)
def split_dim(x: Array, dim: int, outer: int) -> Array:
    return x.reshape(x.resized(dim, outer, x.shape[dim] // outer))


def _span(size: Any, start: Any, end: Any, step: int) -> tuple[Any, Any]:
    """The first index and the count of a Python slice."""

    def clamped(index: Any, low: Any) -> Any:
        index = index + size if index < 0 else index
        if statically_known_true(index >= size) or statically_known_true(index >= 2**62):
            return size
        index = index if statically_known_true(index >= low) else torch.sym_max(index, low)
        return index if statically_known_true(index <= size) else torch.sym_min(index, size)

    first = 0 if start is None else clamped(start, 0)
    last = size if end is None else clamped(end, first)
    return first, (last - first + step - 1) // step


@rule(aten.slice.Tensor)
def slice_(x: Array, dim: int = 0, start: Any = None, end: Any = None, step: int = 1) -> Array:
    return x.slice(x.axis(dim), *_span(x.shape[dim], start, end, step), step)


@rule(aten.select.int)
def select(x: Array, dim: int, index: Any) -> Array:
    index = index + x.shape[dim] if index < 0 else index
    return x.slice(x.axis(dim), index, 1).reshape(x.resized(x.axis(dim)))


@rule(aten.split_with_sizes, aten.unsafe_split_with_sizes)
def split(x: Array, sizes: Sequence[Any], dim: int = 0) -> list[Array]:
    starts = itertools.accumulate(sizes, initial=0)
    return [x.slice(x.axis(dim), start, size) for start, size in zip(starts, sizes, strict=False)]


@rule(aten.unbind.int)
def unbind(x: Array, dim: int = 0) -> list[Array]:
    return [select(x, dim, index) for index in range(x.shape[dim])]


@rule(aten.cat.default, prims.cat)
def cat(arrays: Sequence[Array], dim: int = 0) -> Array:
    dtype = arrays[0].dtype
    for array in arrays:
        dtype = torch.promote_types(dtype, array.dtype)
    rank = max(array.ndim for array in arrays)
    return concatenate([array.to(dtype) for array in arrays if array.ndim == rank], dim % rank)


@rule(aten.flip, prims.rev)
def flip(x: Array, dims: Sequence[int]) -> Array:
    if not x.ndim or not dims:
        return x
    return emit("reverse", [x], x.shape, x.dtype, tuple(sorted(map(x.axis, dims))))


@rule(aten.roll.default)
def roll(x: Array, shifts: Sequence[Any], dims: Sequence[int] = ()) -> Any:
    if not dims or not x.ndim or not all(isinstance(n, int) for n in (*x.shape, *shifts)):
        return NotImplemented
    for shift, dim in zip(shifts, map(x.axis, dims), strict=True):
        if wrapped := shift % max(x.shape[dim], 1):
            x = concatenate(split(x, [x.shape[dim] - wrapped, wrapped], dim)[::-1], dim)
    return x


@rule(aten.constant_pad_nd)
def constant_pad(x: Array, pad: Sequence[Any], value: Any = 0) -> Array:
    pairs = zip(pad[::2], pad[1::2], strict=True)
    return x.pad({x.ndim - 1 - at: (low, high, 0) for at, (low, high) in enumerate(pairs)}, value)


@rule(aten.repeat)
def repeat(x: Array, repeats: Sequence[Any]) -> Array:
    shape = (1,) * (len(repeats) - x.ndim) + x.shape
    tiled = [size for pair in zip(repeats, shape, strict=True) for size in pair]
    spread = x.reshape(shape).spread(tiled, range(1, len(tiled), 2))
    return spread.reshape([times * size for times, size in zip(repeats, shape, strict=True)])


def _among_zeros(part: Array, dim: int, size: Any, first: Any, step: int) -> Array:
    last = first + (part.shape[dim] - 1) * step
    return part.pad({dim: (first, size - last - 1, step - 1)}, 0)


def _is_small_part(x: Array, dim: int, first: Any, count: Any) -> bool:
    """A selection fuses, but a loop of them would pass over the whole array on each turn."""
    known = all(isinstance(size, int) for size in (*x.shape, first, count))
    return known and count * _MIN_PARTS <= x.shape[dim]


def _updated(x: Array, part: Array, dim: int, first: int) -> Array:
    starts = tuple(first if axis == dim else 0 for axis in range(x.ndim))
    return emit("update", [x, part], x.shape, x.dtype, starts)


@rule(aten.slice_scatter)
def slice_scatter(
    x: Array, source: Array, dim: int = 0, start: Any = None, end: Any = None, step: int = 1
) -> Array:
    dim, size = x.axis(dim), x.shape[dim]
    first, count = _span(size, start, end, step)
    if statically_known_true(count == 0):
        return x
    source = source.to(x.dtype).expand(x.resized(dim, count))
    if statically_known_true(count == size):
        return source
    if step == 1 and _is_small_part(x, dim, first, count):
        return _updated(x, source, dim, first)
    index = iota(x.shape, dim)
    inside = (index >= first) & (index <= first + (count - 1) * step)
    if step > 1:
        inside &= (index - first).eq((index - first) / step * step)
    return where(inside, _among_zeros(source, dim, size, first, step), x)


@rule(aten.select_scatter)
def select_scatter(x: Array, source: Array, dim: int, index: Any) -> Array:
    index = index + x.shape[dim] if index < 0 else index
    if _is_small_part(x, x.axis(dim), index, 1):
        row = source.to(x.dtype).reshape(x.resized(x.axis(dim), 1))
        return _updated(x, row, x.axis(dim), index)
    spread = source.to(x.dtype).spread(x.shape, x.others([x.axis(dim)]))
    return where(iota(x.shape, x.axis(dim)).eq(index), spread, x)


@rule(aten.slice_backward.default)
def slice_backward(
    grad: Array, shape: Sequence[Any], dim: int, start: Any, end: Any, step: int
) -> Array:
    first, count = _span(shape[dim], start, end, step)
    if not statically_known_true(count > 0):
        return slice_scatter(full(shape, 0, grad.dtype), grad, dim, start, end, step)
    return _among_zeros(grad, grad.axis(dim), shape[dim], first, step)


@rule(aten.select_backward.default)
def select_backward(grad: Array, shape: Sequence[Any], dim: int, index: Any) -> Array:
    index = index + shape[dim] if index < 0 else index
    return slice_backward(unsqueeze(grad, dim), shape, dim, index, index + 1, 1)


@rule(aten.diagonal.default)
def diagonal(x: Array, offset: int = 0, dim1: int = 0, dim2: int = 1) -> Array:
    dims = [x.axis(dim1), x.axis(dim2)]
    rows, columns = x.shape[dim1], x.shape[dim2]
    count = max(min(rows + min(offset, 0), columns - max(offset, 0)), 0)
    moved = x.transpose(x.others(dims) + dims)
    flat = moved.reshape((*moved.shape[:-2], rows * columns))
    first = offset if offset >= 0 else -offset * columns
    return flat.slice(flat.ndim - 1, first, count, columns + 1)


@rule(aten.diagonal_scatter)
def diagonal_scatter(
    x: Array, source: Array, offset: int = 0, dim1: int = 0, dim2: int = 1
) -> Array:
    dim1, dim2 = x.axis(dim1), x.axis(dim2)
    low = max(-offset, 0)
    widths = (low, x.shape[dim1] - low - source.shape[-1], 0)
    rows = source.to(x.dtype).pad({source.ndim - 1: widths}, 0)
    order = x.others([dim1, dim2]) + [dim1]
    ranked = rows.transpose(sorted(range(rows.ndim), key=order.__getitem__))
    on_diagonal = (iota(x.shape, dim1) + offset).eq(iota(x.shape, dim2))
    return where(on_diagonal, ranked.spread(x.shape, sorted(order)), x)
