"""Pooling, as elementwise ops over the taps of a window."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import torch

from opaque_backend.graph.array import Array, Unlowerable, binary, full, iota, where
from opaque_backend.graph.core import identity
from opaque_backend.graph.rules.elementwise import is_nan
from opaque_backend.graph.rules.indexing import along, scatter
from opaque_backend.graph.rules.reduction import mean_over
from opaque_backend.graph.rules.registry import aten, rule
from opaque_backend.graph.rules.windows import Windows


def max_pool(
    axes: int,
    x: Array,
    kernel: Sequence[int],
    stride: Sequence[int] = (),
    padding: Sequence[int] = (0,),
    dilation: Sequence[int] = (1,),
    ceil_mode: bool = False,
) -> tuple[Array, Array]:
    windows = Windows(x.shape, axes, ceil_mode, kernel, stride, padding, dilation)
    taps = windows.taps(x, identity("max", x.dtype))
    peak = functools.reduce(functools.partial(binary, "max"), taps)
    plane = (1,) * (x.ndim - axes) + x.shape[-axes:]
    places = windows.taps(iota([math.prod(plane)], 0).reshape(plane), -1)
    # Eager keeps the first maximum, but the last NaN.
    index = full(peak.shape, -1, torch.int64)
    for tap, place in zip(taps, places, strict=True):
        index = where((tap.eq(peak) & (index < 0)) | is_nan(tap), place, index)
    return peak, index


def max_pool_backward(axes: int, grad: Array, x: Array, *arguments: Any) -> Array:
    def rows(array: Array) -> Array:
        return array.reshape([math.prod(array.shape[:-axes]), math.prod(array.shape[-axes:])])

    zeros = rows(full(x.shape, 0, x.dtype)).widened()
    summed = scatter(zeros, along(rows(arguments[-1]), 1), rows(grad).widened(), "add")
    return summed.reshape(x.shape).to(x.dtype)


def _averaging(
    axes: int,
    x: Array,
    kernel: Sequence[int],
    stride: Sequence[int] = (),
    padding: Sequence[int] = (0,),
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
) -> tuple[Windows, Array]:
    """The windows, and what each one's sum is divided by."""
    if not x.dtype.is_floating_point:
        raise Unlowerable("it averages integers")
    windows = Windows(x.shape, axes, ceil_mode, kernel, stride, padding, (1,))
    count = full((), divisor_override or 1, torch.int64)
    for axis, dim in enumerate(() if divisor_override else windows.dims):
        margin = windows.padding[dim] * count_include_pad
        start = (
            iota(list(windows.counts.values()), axis) * windows.stride[dim] - windows.padding[dim]
        )
        end = binary("min", start + windows.kernel[dim], x.shape[dim] + margin)
        count = count * (end - binary("max", start, -margin))
    return windows, count.to(x.widened().dtype)


def average_pool(axes: int, x: Array, *arguments: Any) -> Array:
    windows, count = _averaging(axes, x, *arguments)
    return (functools.reduce(Array.__add__, windows.taps(x.widened(), 0)) / count).to(x.dtype)


def average_pool_backward(axes: int, grad: Array, x: Array, *arguments: Any) -> Array:
    windows, count = _averaging(axes, x, *arguments)
    windows.refuse_if_large()
    total = grad.widened() / count
    for dim in windows.dims:
        last, gap = windows.kernel[dim] - 1, windows.stride[dim] - 1
        shifted = (total.pad({dim: (at, last - at, gap)}, 0) for at in range(last + 1))
        total = functools.reduce(Array.__add__, shifted)
    return windows.unpadded(total).to(x.dtype)


for _axes in (2, 3):
    _max_pool = f"max_pool{_axes}d_with_indices"
    rule(getattr(aten, _max_pool))(functools.partial(max_pool, _axes))
    rule(getattr(aten, f"{_max_pool}_backward"))(functools.partial(max_pool_backward, _axes))
    rule(getattr(aten, f"avg_pool{_axes}d"))(functools.partial(average_pool, _axes))
    rule(getattr(aten, f"avg_pool{_axes}d_backward"))(
        functools.partial(average_pool_backward, _axes)
    )


def _with_even_windows(pool: Any, x: Array, counts: Sequence[int], *leading: Array) -> Any:
    """Adaptive pooling is plain pooling where the windows tile the input."""
    pairs = list(zip(x.shape[-len(counts) :], counts, strict=True))
    if any(not count or size % count for size, count in pairs):
        return NotImplemented
    return pool(len(counts), *leading, x, [size // count for size, count in pairs])


def _tiles(x: Array, kernel: Sequence[int]) -> list[Any]:
    """The shape with each pooled dimension as a count of tiles and their width."""
    pairs = zip(x.shape[-len(kernel) :], kernel, strict=True)
    return [*x.shape[: -len(kernel)], *(n for size, width in pairs for n in (size // width, width))]


def _tile_means(axes: int, x: Array, kernel: Sequence[int]) -> Array:
    tiled = x.widened().reshape(_tiles(x, kernel))
    return mean_over(tiled, range(x.ndim - axes + 1, tiled.ndim, 2), keepdim=False).to(x.dtype)


def _over_tiles(axes: int, grad: Array, x: Array, kernel: Sequence[int]) -> Array:
    """The transpose of `_tile_means`."""
    tiles, first = _tiles(x, kernel), x.ndim - axes
    shares = grad.widened() / math.prod(kernel)
    spread = shares.spread(tiles, [*range(first), *range(first, len(tiles), 2)])
    return spread.reshape(x.shape).to(x.dtype)


rule(aten._adaptive_avg_pool2d, aten._adaptive_avg_pool3d)(
    functools.partial(_with_even_windows, _tile_means)
)


@rule(aten._adaptive_avg_pool2d_backward)
def adaptive_average_pool_backward(grad: Array, x: Array) -> Any:
    return _with_even_windows(_over_tiles, x, grad.shape[-2:], grad)
