"""Convolutions in the forms that XLA's CPU kernels run fastest, written in JAX.

Images are channels-last, and kernels are (..., in, out).
"""

import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

from opaque_backend.graph.rules.windows import MAX_TAPS
from opaque_backend.lowering.with_jax import channels_last_numbers

type Sizes = Sequence[int]

# For each group.
_MIN_PRODUCTS = 1 << 17
# So many bytes of windows stay in the cache, and so many rows keep the matrix kernel busy.
_WINDOW_BYTES, _MIN_ROWS = 1 << 22, 64
# XLA's own kernel is slow on fewer input channels.
_MIN_NATIVE_CHANNELS = 16
# Each is a convolution to compile.
_MAX_PHASES = 8
# With more, the weights no longer fit in registers.
_TAPS_PER_KERNEL = 13


@dataclasses.dataclass
class Geometry:
    """For each axis of the image."""

    counts: Sizes
    strides: Sizes
    window: Sizes
    dilation: Sizes
    padding: Sequence[tuple[int, int, int]]

    def padded(self, x: Any) -> Any:
        edges = [(0, 0, 0), *self.padding, (0, 0, 0)]
        return lax.optimization_barrier(lax.pad(x, np.zeros((), x.dtype), edges))


def faster_form(x: Any, kernel: Any, groups: int, at: Geometry) -> Callable[..., Any] | None:
    """A function of the two operands, where that beats XLA's own convolution."""
    batch, *_, channels = x.shape
    *_, inputs, outputs = kernel.shape
    if inputs == 1 and outputs == channels > 1 and math.prod(at.window) <= MAX_TAPS:
        return functools.partial(_depthwise, at)
    gathered = batch * math.prod([*at.counts, *at.window]) * inputs
    if x.dtype != np.float32 or gathered * outputs < groups * _MIN_PRODUCTS:
        return None
    form: Any = _convolved
    if math.prod(at.window) > math.prod(at.counts):
        form, batch = _kernel_gradient, inputs
        at = Geometry(at.window, at.dilation, at.counts, at.strides, at.padding)
    elif (phases := math.prod(gap + 1 for *_, gap in at.padding)) > 1:
        regular = phases <= _MAX_PHASES and {*at.strides, *at.dilation} == {1}
        return functools.partial(_by_phase, groups, at) if regular else None
    elif len(at.window) < 3 and groups == 1 and channels >= _MIN_NATIVE_CHANNELS:
        return None
    rows = batch * math.prod(at.counts)
    least = math.ceil(4 * gathered / _WINDOW_BYTES)
    parts = (n for n in range(least, max(rows // _MIN_ROWS, 1) + 1) if rows % n == 0)
    turns = next(parts, None)
    return functools.partial(_by_group, form, groups, at, turns) if turns else None


def _by_phase(groups: int, at: Geometry, x: Any, kernel: Any) -> Any:
    """For an image with gaps. Every nth pixel of the result meets the same few taps."""
    steps, ones = [gap + 1 for *_, gap in at.padding], [1] * len(at.window)
    counts = [-(-count // step) for count, step in zip(at.counts, steps, strict=True)]
    shape, phases = (len(x), *counts, kernel.shape[-1]), []
    for phase in itertools.product(*map(range, steps)):
        lows, firsts = np.divmod(np.subtract([low for low, *_ in at.padding], phase), steps)
        taps = kernel[tuple(map(slice, firsts, at.window, steps))]
        if not taps.size:
            phases.append(lax.full(shape, 0, x.dtype))
            continue
        highs = np.add(counts, taps.shape[:-2]) - 1 - lows - x.shape[1:-1]
        padding = [(int(low), int(high), 0) for low, high in zip(lows, highs, strict=True)]
        part = Geometry(counts, ones, taps.shape[:-2], ones, padding)
        form = faster_form(x, taps, groups, part) or functools.partial(_native, groups, part)
        phases.append(form(x, taps))
    stacked = jnp.stack(lax.optimization_barrier(phases)).reshape(*steps, *shape)
    pairs = (dim for axis in range(len(steps)) for dim in (len(steps) + 1 + axis, axis))
    image = stacked.transpose(len(steps), *pairs, -1)
    return image.reshape(len(x), *np.multiply(counts, steps), -1)[:, *map(slice, at.counts)]


def _native(groups: int, at: Geometry, x: Any, kernel: Any) -> Any:
    edges, numbers = [(low, high) for low, high, _ in at.padding], channels_last_numbers(x.ndim)
    return lax.conv_general_dilated(
        x, kernel, at.strides, edges, None, at.dilation, numbers, groups
    )


def _by_group(form: Any, groups: int, at: Geometry, turns: int, *operands: Any) -> Any:
    apart = [jnp.moveaxis(x.reshape(*x.shape[:-1], groups, -1), -2, 0) for x in operands]
    results = jnp.moveaxis(lax.map(lambda pair: form(at, turns, *pair), apart), 0, -2)
    return results.reshape(*results.shape[:-2], -1)


def _depthwise(at: Geometry, x: Any, kernel: Any) -> Any:
    """Shifted multiplications are ten to twenty times as fast as XLA's kernel."""
    x, terms = at.padded(lax.optimization_barrier(x)), list[Any]()
    # Flattened, the kernel is stored in its own order rather than in that of its source.
    weights = lax.optimization_barrier(kernel.ravel()).reshape(-1, x.shape[-1])
    for number, place in enumerate(itertools.product(*map(range, at.window))):
        if len(terms) > _TAPS_PER_KERNEL:
            terms = [lax.optimization_barrier(functools.reduce(lax.add, terms))]
        starts = np.multiply(place, at.dilation)
        ends = starts + np.multiply(np.subtract(at.counts, 1), at.strides) + 1
        tap = lax.slice(x, [0, *starts, 0], [len(x), *ends, x.shape[-1]], [1, *at.strides, 1])
        weight = lax.slice_in_dim(weights, number, number + 1).reshape(-1)
        terms.append(lax.mul(tap, lax.broadcast(weight, tap.shape[:-1])))
    return functools.reduce(lax.add, terms)


def _windows(at: Geometry, turns: int, x: Any) -> tuple[Callable[[Any], Any], Any]:
    """A function that gathers some windows as the rows of a matrix, and its argument each turn."""
    x = at.padded(x)
    image, *steps, _ = (math.prod(x.shape[dim + 1 :]) for dim in range(x.ndim))
    axes = [(len(x), image), *zip(at.counts, np.multiply(steps, at.strides), strict=True)]
    axes += zip(at.window, np.multiply(steps, at.dilation), strict=True)
    run = x.shape[-1]
    if axes[-1][1] == run:
        run *= axes.pop()[0]
    shape, index = [size for size, _ in axes], np.int32 if x.size < 2**31 else np.int64
    offsets: Any = sum(
        lax.broadcasted_iota(index, shape, dim) * index(step) for dim, (_, step) in enumerate(axes)
    )
    numbers, flat = lax.GatherDimensionNumbers((1,), (), (0,)), x.ravel()

    def gather(starts: Any) -> Any:
        runs = lax.gather(flat, starts, numbers, (run,), mode="promise_in_bounds")
        return runs.reshape(-1, math.prod(at.window) * x.shape[-1])

    return gather, lax.optimization_barrier(offsets.reshape(turns, -1, 1))


def _convolved(at: Geometry, turns: int, x: Any, kernel: Any) -> Any:
    gather, starts = _windows(at, turns, x)
    matrix = kernel.reshape(-1, kernel.shape[-1])
    rows = lax.map(lambda part: gather(part) @ matrix, starts)
    return rows.reshape(len(x), *at.counts, kernel.shape[-1])


def _kernel_gradient(at: Geometry, turns: int, x: Any, grad: Any) -> Any:
    """Such a convolution has its batch in the place of its channels, and a huge window."""
    channels, outputs = len(x), grad.shape[-1]
    grads = grad.transpose(-2, *range(grad.ndim - 2), -1).reshape(turns, -1, outputs)
    # Otherwise XLA gathers the windows of every layer up front.
    x, grads = lax.optimization_barrier((x.swapaxes(0, -1), grads))
    gather, starts = _windows(at, turns, x)
    width = math.prod(at.window) * channels

    def added(total: Any, part: Any) -> tuple[Any, None]:
        return total + lax.dot_general(gather(part[0]), part[1], (([0], [0]), ([], []))), None

    matrix, _ = lax.scan(added, lax.full((width, outputs), 0, x.dtype), (starts, grads))
    return matrix.reshape(*at.window, channels, outputs).transpose(-2, *range(x.ndim - 2), -1)
