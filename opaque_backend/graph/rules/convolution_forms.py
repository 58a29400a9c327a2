"""Three ways to compute a convolution. All are channels-last, which the builder then keeps.

Each maps a large image of `shape` to a small one, and has the two transposes of that map.
"""

import abc
import math
from collections.abc import Sequence
from typing import Any

from torch.fx.experimental.symbolic_shapes import statically_known_true

from opaque_backend.graph.array import Array, concatenate, emit
from opaque_backend.graph.core import inverse, permuted
from opaque_backend.graph.rules.contraction import dot, precision
from opaque_backend.graph.rules.shape import flip, split
from opaque_backend.graph.rules.windows import MAX_TAPS, Windows

_UNBATCHED: Any = ([], [])
# With fewer, a pixel's channels are too short a run to copy.
_MIN_CHANNELS = 16


def _channels_last(x: Array) -> Array:
    return x.transpose([0, *range(2, x.ndim), 1])


def _channels_first(x: Array) -> Array:
    return x.transpose([0, x.ndim - 1, *range(1, x.ndim - 1)])


def _as_rows(x: Array) -> Array:
    return _channels_last(x).reshape([x.shape[0] * math.prod(x.shape[2:]), x.shape[1]])


def _swap_channels(x: Array, groups: int) -> Array:
    """From (groups * a, b, ...) to (groups * b, a, ...)."""
    first, second, *window = x.shape
    apart = x.reshape((groups, first // groups, second, *window))
    swapped = apart.transpose([0, 2, 1, *range(3, apart.ndim)])
    return swapped.reshape((groups * second, first // groups, *window))


class Native:
    """StableHLO's own convolution."""

    def __init__(self, windows: Windows, kernel: Array, groups: int, exact: bool) -> None:
        self._windows, self._kernel, self._groups = windows, kernel, groups
        self._strides, self._dilation = windows.stride.values(), windows.dilation.values()
        self._edges = [(low, high) for low, high, _ in windows.widths.values()]
        # The exact high edge can be symbolic, which a convolution's padding cannot.
        self._forward_edges = self._edges if exact else [(low, low) for low, _ in self._edges]
        self._ones = (1,) * len(windows.dims)

    def forward(self, large: Array) -> Array:
        geometry = self._strides, self._forward_edges, self._ones, self._dilation
        return self._convolved(large, self._kernel, *geometry)

    def backward(self, small: Array) -> Array:
        axes = zip(self._kernel.shape[2:], self._dilation, self._edges, strict=True)
        widths = [((n - 1) * gap - low, (n - 1) * gap - high) for n, gap, (low, high) in axes]
        mirrored = flip(_swap_channels(self._kernel, self._groups), self._windows.dims)
        return self._convolved(small, mirrored, self._ones, widths, self._strides, self._dilation)

    def kernel_gradient(self, large: Array, small: Array) -> Array:
        outputs, inputs, *_ = self._kernel.shape
        if inputs == 1 and outputs == self._groups and self._windows.size <= MAX_TAPS:
            products = (tap * small.widened() for tap in self._windows.taps(large.widened(), 0))
            sums = [part.reduce("add", part.others([1])).reshape([1, outputs]) for part in products]
            return concatenate(sums, 0).transpose([1, 0]).reshape(self._kernel.shape)
        # The batch is summed over, so it takes the place of the channels within each group.
        swap = [1, 0, *self._windows.dims]
        images = _swap_channels(large.transpose(swap), self._groups).transpose(swap)
        geometry = self._dilation, self._edges, self._ones, self._strides
        return self._convolved(images, small.transpose(swap), *geometry).transpose(swap)

    def _convolved(self, x: Array, kernel: Array, *geometry: Any) -> Array:
        axes = zip(x.shape[2:], kernel.shape[2:], *geometry, strict=True)
        counts = [
            ((n - 1) * spacing + low + high - (k - 1) * gap) // step + 1
            for n, k, step, (low, high), spacing, gap in axes
        ]
        weights = kernel.widened().transpose([*self._windows.dims, 1, 0])
        operands = [_channels_last(x.widened()), weights]
        shape, dtype = [x.shape[0], *counts, kernel.shape[0]], operands[0].dtype
        attrs = *map(tuple, geometry), self._groups, precision(x)
        return _channels_first(emit("convolution", operands, shape, dtype, *attrs))


class Product(abc.ABC):
    """A matrix product with a row for each window."""

    def __init__(
        self, windows: Windows, kernel: Array, shape: Sequence[Any], channels_lead: bool
    ) -> None:
        self._windows, self._batch, self._channels = windows, shape[0], shape[1]
        self._counts = tuple(windows.counts.values())
        self._rows = self._batch * math.prod(self._counts)
        leads = channels_lead and windows.size > 1
        self._order = [0, 1, *windows.dims] if leads else [0, *windows.dims, 1]
        self._kernel = kernel.transpose(self._order)
        self._matrix = self._kernel.reshape([kernel.shape[0], windows.size * self._channels])

    @abc.abstractmethod
    def _gathered(self, large: Array) -> Array: ...

    @abc.abstractmethod
    def _scattered(self, rows: Array) -> Array:
        """The transpose of `_gathered`."""

    def forward(self, large: Array) -> Array:
        rows = dot(self._gathered(large), self._matrix, ([1], [1]), _UNBATCHED)
        return _channels_first(rows.reshape([self._batch, *self._counts, rows.shape[1]]))

    def backward(self, small: Array) -> Array:
        return self._scattered(dot(_as_rows(small), self._matrix, ([1], [0]), _UNBATCHED))

    def kernel_gradient(self, large: Array, small: Array) -> Array:
        matrix = dot(_as_rows(small), self._gathered(large), ([0], [0]), _UNBATCHED)
        return matrix.reshape(self._kernel.shape).transpose(inverse(self._order))


class Unfolded(Product):
    """For few windows, which may overlap. It reads the kernel as it lies."""

    def __init__(self, windows: Windows, kernel: Array, shape: Sequence[Any]) -> None:
        super().__init__(windows, kernel, shape, channels_lead=True)

    def _gathered(self, large: Array) -> Array:
        taps = concatenate(list(map(_channels_last, self._windows.taps(large, 0))), 0)
        columns = taps.reshape([self._windows.size, self._rows * self._channels]).transpose([1, 0])
        return columns.reshape([self._rows, self._matrix.shape[1]])

    def _scattered(self, rows: Array) -> Array:
        size = self._windows.size
        columns = rows.reshape([self._rows * self._channels, size]).transpose([1, 0])
        taps = _channels_first(columns.reshape([size * self._batch, *self._counts, self._channels]))
        return self._windows.overlaid(split(taps, [self._batch] * size))


class Tiled(Product):
    """For windows that do not overlap, which a transpose gathers."""

    def __init__(self, windows: Windows, kernel: Array, shape: Sequence[Any], few: bool) -> None:
        super().__init__(
            windows, kernel, shape, few or statically_known_true(shape[1] < _MIN_CHANNELS)
        )
        self._axes = list(zip(self._counts, windows.kernel.values(), strict=True))
        # What a stride skips, where it is longer than the window.
        self._gaps = {dim: windows.stride[dim] - windows.kernel[dim] for dim in windows.dims}
        # From (batch, count, place, count, place, channel) to (batch, counts, a kernel's row).
        last = 2 * len(windows.dims) + 1
        within = permuted([0, last, *range(2, last, 2)], self._order[1:])
        self._tile_order = [0, *range(1, last, 2), *within]

    def _gathered(self, large: Array) -> Array:
        read = large.pad(self._windows.widths, 0)
        for dim, gap in self._gaps.items():
            read = read.slice(dim, 0, self._windows.counts[dim], gap + 1) if gap else read
        sizes = (size for axis in self._axes for size in axis)
        tiles = _channels_last(read).reshape([self._batch, *sizes, self._channels])
        return tiles.transpose(self._tile_order).reshape([self._rows, self._matrix.shape[1]])

    def _scattered(self, rows: Array) -> Array:
        tiles = rows.reshape([self._batch, *self._counts, *self._kernel.shape[1:]])
        shape = [self._batch, *(count * n for count, n in self._axes), self._channels]
        image = _channels_first(tiles.transpose(inverse(self._tile_order)).reshape(shape))
        gaps = {dim: (0, 0, gap) for dim, gap in self._gaps.items()}
        return self._windows.unpadded(image.pad(gaps, 0))
