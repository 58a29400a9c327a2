"""Convolution and its gradients. All compute channels-last, which the builder then keeps.

Where windows do not overlap, or are few, a convolution is a matrix product with a row for each.
"""

import math
from collections.abc import Sequence
from typing import Any

from torch.fx.experimental.symbolic_shapes import statically_known_true

from opaque_backend.graph.array import Array, Unlowerable, concatenate, emit
from opaque_backend.graph.core import inverse, permuted
from opaque_backend.graph.rules.contraction import dot, precision
from opaque_backend.graph.rules.registry import aten, rule
from opaque_backend.graph.rules.shape import flip, split
from opaque_backend.graph.rules.windows import MAX_TAPS, Windows, per_axis

_UNBATCHED: Any = ([], [])
# With fewer, a pixel's channels are too short a run to copy.
_MIN_CHANNELS = 16
_OUTPUTS_PER_WINDOW = 2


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


def has_few_windows(count: Any, kernel_shape: Sequence[int], groups: int) -> bool:
    """Whether the windows are less to reorder than the kernel."""
    few = statically_known_true(_OUTPUTS_PER_WINDOW * count <= kernel_shape[0])
    return few and groups == 1 and math.prod(kernel_shape[2:]) <= MAX_TAPS


def is_tiled(kernel_shape: Sequence[int], strides: Any, dilation: Any, groups: int) -> bool:
    window = kernel_shape[2:]
    axes = zip(window, per_axis(strides, len(window)), per_axis(dilation, len(window)), strict=True)
    return groups == 1 and all(n == 1 or (n, gap) == (step, 1) for n, step, gap in axes)


class _Convolution(Windows):
    """From a large image of `shape` to a small one, and the two transposes of that map."""

    def __init__(
        self,
        shape: Sequence[Any],
        kernel: Array,
        groups: int,
        geometry: Any,
        counts: Sequence[Any] = (),
    ) -> None:
        if not kernel.dtype.is_floating_point:
            raise Unlowerable("it convolves integers")
        super().__init__(shape, kernel.ndim - 2, False, kernel.shape[2:], *geometry, counts=counts)
        self._shape, self._weights, self._groups = shape, kernel, groups
        self._window, self._strides, self._dilation, self._counts = (
            tuple(sizes.values())
            for sizes in (self.kernel, self.stride, self.dilation, self.counts)
        )
        self._edges = [(low, high) for low, high, _ in self.widths.values()]
        # The exact high edge can be symbolic, which a convolution's padding cannot.
        self._forward_edges = self._edges if counts else [(low, low) for low, _ in self._edges]
        self._ones = (1,) * len(self.dims)
        self._is_tiled = is_tiled(kernel.shape, self._strides, self._dilation, groups)
        self._rows = shape[0] * math.prod(self._counts)
        few = has_few_windows(self._rows, kernel.shape, groups)
        self._is_product = self._is_tiled or few
        channels_lead = self.size > 1 and (few or statically_known_true(shape[1] < _MIN_CHANNELS))
        self._kernel_order = [0, 1, *self.dims] if channels_lead else [0, *self.dims, 1]
        # What a stride skips, where it is longer than the window.
        self._gaps = [step - n for step, n in zip(self._strides, self._window, strict=True)]
        # From (batch, count, place, count, place, channel) to (batch, counts, a kernel's row).
        last = 2 * len(self.dims) + 1
        within = permuted([0, last, *range(2, last, 2)], self._kernel_order[1:])
        self._tile_order = [0, *range(1, last, 2), *within]

    def forward(self, large: Array) -> Array:
        if not self._is_product:
            geometry = self._strides, self._forward_edges, self._ones, self._dilation
            return self._native(large, self._weights, *geometry)
        rows = dot(self._windows(large), self._matrix(), ([1], [1]), _UNBATCHED)
        return _channels_first(rows.reshape([large.shape[0], *self._counts, rows.shape[1]]))

    def backward(self, small: Array) -> Array:
        if not self._is_product:
            reach = [(n - 1) * step for n, step in zip(self._window, self._dilation, strict=True)]
            edges = zip(reach, self._edges, strict=True)
            widths = [(far - low, far - high) for far, (low, high) in edges]
            mirrored = flip(_swap_channels(self._weights, self._groups), self.dims)
            return self._native(small, mirrored, self._ones, widths, self._strides, self._dilation)
        batch, channels, *_ = self._shape
        rows = dot(_as_rows(small), self._matrix(), ([1], [0]), _UNBATCHED)
        if not self._is_tiled:
            columns = rows.reshape([self._rows * channels, self.size]).transpose([1, 0])
            taps = _channels_first(columns.reshape([self.size * batch, *self._counts, channels]))
            return self.overlaid(split(taps, [batch] * self.size))
        tiles = rows.reshape([batch, *self._counts, *self._ordered().shape[1:]])
        sizes = (count * n for count, n in zip(self._counts, self._window, strict=True))
        image = tiles.transpose(inverse(self._tile_order)).reshape([batch, *sizes, channels])
        gaps = {dim: (0, 0, gap) for dim, gap in zip(self.dims, self._gaps, strict=True)}
        return self.unpadded(_channels_first(image).pad(gaps, 0))

    def kernel_gradient(self, large: Array, small: Array) -> Array:
        outputs, inputs, *_ = self._weights.shape
        if self._is_product:
            matrix = dot(_as_rows(small), self._windows(large), ([0], [0]), _UNBATCHED)
            return matrix.reshape(self._ordered().shape).transpose(inverse(self._kernel_order))
        if inputs == 1 and outputs == self._groups and self.size <= MAX_TAPS:
            products = (tap * small.widened() for tap in self.taps(large.widened(), 0))
            sums = [part.reduce("add", part.others([1])).reshape([1, outputs]) for part in products]
            return concatenate(sums, 0).transpose([1, 0]).reshape(self._weights.shape)
        # The batch is summed over, so it takes the place of the channels within each group.
        swap = [1, 0, *self.dims]
        images = _swap_channels(large.transpose(swap), self._groups).transpose(swap)
        geometry = self._dilation, self._edges, self._ones, self._strides
        return self._native(images, small.transpose(swap), *geometry).transpose(swap)

    def _ordered(self) -> Array:
        return self._weights.transpose(self._kernel_order)

    def _matrix(self) -> Array:
        return self._ordered().reshape([self._weights.shape[0], self.size * self._shape[1]])

    def _windows(self, large: Array) -> Array:
        batch, channels, *_ = large.shape
        if not self._is_tiled:
            taps = concatenate(list(map(_channels_last, self.taps(large, 0))), 0)
            columns = taps.reshape([self.size, self._rows * channels]).transpose([1, 0])
            return columns.reshape([self._rows, channels * self.size])
        read = large.pad(self.widths, 0)
        for dim, gap in zip(self.dims, self._gaps, strict=True):
            read = read.slice(dim, 0, self.counts[dim], gap + 1) if gap else read
        sizes = (size for pair in zip(self._counts, self._window, strict=True) for size in pair)
        windows = (
            _channels_last(read).reshape([batch, *sizes, channels]).transpose(self._tile_order)
        )
        return windows.reshape([self._rows, self.size * channels])

    def _native(self, x: Array, kernel: Array, *geometry: Any) -> Array:
        strides, padding, input_dilation, dilation = geometry
        counts = []
        for axis, (low, high) in enumerate(padding):
            extent = (x.shape[axis + 2] - 1) * input_dilation[axis] + low + high
            reach = (kernel.shape[axis + 2] - 1) * dilation[axis]
            counts.append((extent - reach) // strides[axis] + 1)
        operands = [_channels_last(x.widened()), kernel.widened().transpose([*self.dims, 1, 0])]
        shape, dtype = [x.shape[0], *counts, kernel.shape[0]], operands[0].dtype
        attrs = *map(tuple, geometry), self._groups, precision(x)
        return _channels_first(emit("convolution", operands, shape, dtype, *attrs))


@rule(aten.convolution.default)
def convolution(
    x: Array,
    kernel: Array,
    bias: Array | None,
    strides: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
    transposed: bool,
    output_padding: Sequence[int],
    groups: int,
) -> Array:
    if transposed:
        given = (per_axis(v, x.ndim - 2) for v in (strides, padding, dilation, output_padding))
        axes = list(zip(x.shape[2:], kernel.shape[2:], *given, strict=True))
        sizes = [
            (n - 1) * step + (k - 1) * gap + 1 - 2 * p + more for n, k, step, p, gap, more in axes
        ]
        shape = [x.shape[0], kernel.shape[1] * groups, *sizes]
        result = _Convolution(
            shape, kernel, groups, (strides, padding, dilation), x.shape[2:]
        ).backward(x)
    else:
        result = _Convolution(x.shape, kernel, groups, (strides, padding, dilation)).forward(x)
    if bias is not None:
        result = result + bias.widened().spread(result.shape, [1])
    return result.to(x.dtype)


@rule(aten.convolution_backward.default)
def convolution_backward(
    grad: Array,
    x: Array,
    kernel: Array,
    bias_sizes: Any,
    strides: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
    transposed: bool,
    output_padding: Sequence[int],
    groups: int,
    wanted: Sequence[bool],
) -> tuple[Array | None, ...]:
    # A transposed convolution is the gradient of a plain one, with these two roles swapped.
    large, small = (grad, x) if transposed else (x, grad)
    plain = _Convolution(large.shape, kernel, groups, (strides, padding, dilation), small.shape[2:])
    grads = (
        plain.forward(grad) if transposed else plain.backward(grad),
        plain.kernel_gradient(large, small),
        grad.widened().reduce("add", grad.others([1])),
    )
    return tuple(
        part.to(x.dtype) if want else None for part, want in zip(grads, wanted, strict=True)
    )
