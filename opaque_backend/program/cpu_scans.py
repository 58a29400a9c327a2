"""Running sums in blocks, written in JAX. XLA's own are up to ten times slower."""

import functools
import math
from typing import Any

import numpy as np
from jax import lax

_BLOCK = 8


def running_sums(dim: int, x: Any, zero: Any) -> Any:
    outer, size, inner = math.prod(x.shape[:dim]), x.shape[dim], math.prod(x.shape[dim + 1 :])
    width = min(size, _BLOCK)
    count = math.ceil(size / width)

    def padded(rows: Any, low: int, high: int) -> Any:
        edges = [(0, 0, 0), (low, high, 0), (0, 0, 0)]
        return lax.optimization_barrier(lax.pad(lax.optimization_barrier(rows), zero, edges))

    blocks = padded(x.reshape(outer, size, inner), 0, count * width - size)
    blocks = blocks.reshape(outer, count, width, inner)
    terms = [lax.index_in_dim(blocks, place, 2, keepdims=False) for place in range(width)]
    sums = lax.broadcast(zero, blocks.shape)
    spread = functools.partial(
        lax.broadcast_in_dim, shape=blocks.shape, broadcast_dimensions=(0, 1, 3)
    )
    places = lax.broadcasted_iota(np.int32, blocks.shape, 2)
    if count > 1:
        sums = spread(padded(running_sums(1, functools.reduce(lax.add, terms), zero), 1, -1))
    for place, term in enumerate(terms):
        sums = lax.select(places >= place, sums + spread(term), sums)
    rows = lax.optimization_barrier(sums).reshape(outer, count * width, inner)
    return lax.slice_in_dim(rows, 0, size, axis=1).reshape(x.shape)
