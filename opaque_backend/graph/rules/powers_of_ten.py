"""Whole powers of ten, from a table. XLA's power is one bit off at some of them."""

import torch

from opaque_backend.graph.array import Array, binary, concatenate, full, unary, where
from opaque_backend.graph.rules.indexing import gather

# Those whose powers are normal in float32.
_EXPONENTS = range(-37, 39)


def power_of_ten(exponent: Array) -> Array:
    low, high = _EXPONENTS[0], _EXPONENTS[-1]
    listed = (exponent >= low) & (exponent <= high) & unary("floor", exponent).eq(exponent)
    table = concatenate([full([1], float(f"1e{n}"), exponent.dtype) for n in _EXPONENTS], 0)
    index = where(listed, exponent - low, 0).to(torch.int32)
    return where(listed, gather(table, [index]), binary("pow", 10, exponent))
