"""Sliding windows, as one strided slice for each place in the window."""

import functools
import itertools
import math
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from opaque_backend.graph.array import Array, Unlowerable

MAX_TAPS = 64


def per_axis(values: Sequence[int], axes: int) -> tuple[int, ...]:
    return tuple(values) * (axes // len(values))


class Windows:
    """Over the last `axes` dimensions of `shape`. By default, as many as fit."""

    def __init__(
        self,
        shape: Sequence[Any],
        axes: int,
        ceil_mode: bool,
        *geometry: Sequence[int],
        counts: Sequence[Any] = (),
    ) -> None:
        kernel, stride, padding, dilation = geometry
        self.dims = range(len(shape) - axes, len(shape))
        self.kernel, self.stride, self.padding, self.dilation = (
            dict(zip(self.dims, per_axis(values, axes), strict=True))
            for values in (kernel, stride or kernel, padding, dilation)
        )
        self.size = math.prod(self.kernel.values())
        self.counts, self.widths = {}, {}
        for dim in self.dims:
            size, step, low = shape[dim], self.stride[dim], self.padding[dim]
            reach = (self.kernel[dim] - 1) * self.dilation[dim] + 1
            count = (size + 2 * low - reach + (step - 1) * ceil_mode) // step + 1
            if ceil_mode and (count - 1) * step >= size + low:
                count -= 1
            count = self.counts[dim] = counts[dim - len(shape)] if counts else count
            self.widths[dim] = (low, (count - 1) * step + reach - size - low, 0)

    def refuse_if_large(self) -> None:
        if self.size > MAX_TAPS:
            raise Unlowerable(f"its window has over {MAX_TAPS} elements")

    def taps(self, x: Array, outside: Any) -> list[Array]:
        self.refuse_if_large()
        padded, taps = x.pad(self.widths, outside), []
        for place in self._places():
            tap = padded
            for dim, at in zip(self.dims, place, strict=True):
                tap = tap.slice(dim, at * self.dilation[dim], self.counts[dim], self.stride[dim])
            taps.append(tap)
        return taps

    def overlaid(self, taps: Iterable[Array]) -> Array:
        """The transpose of `taps`: each pixel adds up what the windows over it hold."""
        images = []
        for place, tap in zip(self._places(), taps, strict=True):
            widths = {}
            for dim, at in zip(self.dims, place, strict=True):
                (low, high, _), step = self.widths[dim], self.dilation[dim]
                after = (self.kernel[dim] - 1 - at) * step
                widths[dim] = (at * step - low, after - high, self.stride[dim] - 1)
            images.append(tap.pad(widths, 0))
        return functools.reduce(Array.__add__, images)

    def _places(self) -> Iterator[tuple[int, ...]]:
        return itertools.product(*map(range, self.kernel.values()))

    def unpadded(self, x: Array) -> Array:
        return x.pad({dim: (-low, -high, 0) for dim, (low, high, _) in self.widths.items()}, 0)
