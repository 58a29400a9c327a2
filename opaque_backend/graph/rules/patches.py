"""Sliding windows laid out as a tensor, from slices. Torch's decompositions gather each element."""

import math
from collections.abc import Sequence
from typing import Any

from opaque_backend.graph.array import Array, concatenate, iota
from opaque_backend.graph.rules.indexing import take
from opaque_backend.graph.rules.registry import aten, rule
from opaque_backend.graph.rules.windows import MAX_TAPS, Windows

_MAX_STEPS_PER_WINDOW = 16


@rule(aten.unfold)
def unfold(x: Array, dim: int, size: int, step: int) -> Array:
    if not x.ndim:
        return x.expand([size])
    dim = x.axis(dim)
    count, steps = (x.shape[dim] - size) // step + 1, math.ceil(size / step)
    if steps not in range(1, _MAX_STEPS_PER_WINDOW + 1) or not isinstance(count, int):
        taken = take(x, dim, iota([count, size], 0) * step + iota([count, size], 1))
    else:
        # Each window is a few whole steps, so its runs are copied and not gathered.
        rows = count + steps - 1
        whole = x.pad({dim: (0, rows * step - x.shape[dim], 0)}, 0)
        whole = whole.reshape(x.resized(dim, rows, step))
        runs = [
            whole.slice(dim, at, count).slice(dim + 1, 0, min(step, size - at * step))
            for at in range(steps)
        ]
        taken = concatenate(runs, dim + 1)
    return taken.transpose([*taken.others([dim + 1]), dim + 1])


@rule(aten.unfold_backward.default)
def unfold_backward(grad: Array, shape: Sequence[Any], dim: int, size: int, step: int) -> Any:
    steps = math.ceil(size / step)
    static = all(isinstance(n, int) for n in shape)
    if not (shape and static and steps in range(1, _MAX_STEPS_PER_WINDOW + 1)):
        return NotImplemented
    dim %= len(shape)
    windows = grad.widened().transpose([*range(dim + 1), len(shape), *range(dim + 1, len(shape))])
    runs = []
    for at in range(steps):
        length = min(step, size - at * step)
        widths = {dim: (at, steps - 1 - at, 0), dim + 1: (0, step - length, 0)}
        runs.append(windows.slice(dim + 1, at * step, length).pad(widths, 0))
    total = sum(runs[1:], runs[0])
    covered = total.shape[dim] * step
    whole = total.reshape([*shape[:dim], covered, *shape[dim + 1 :]])
    return whole.pad({dim: (0, shape[dim] - covered, 0)}, 0).to(grad.dtype)


@rule(aten.im2col.default)
def image_patches(x: Array, kernel: Sequence[int], *geometry: Sequence[int]) -> Any:
    if math.prod(kernel) > MAX_TAPS or not all(isinstance(size, int) for size in x.shape):
        return NotImplemented
    dilation, padding, stride = geometry
    windows = Windows(x.shape, 2, False, kernel, stride, padding, dilation)
    (*batch, channels, _, _), counts = x.shape, windows.counts.values()
    taps = [tap.reshape([*batch, channels, 1, *counts]) for tap in windows.taps(x, 0)]
    stack = concatenate(taps, len(batch) + 1)
    return stack.reshape([*batch, channels * windows.size, math.prod(counts)])
