"""Sine and cosine in float32 as vector code, written in JAX. XLA calls libm for each element."""

import functools
import math
from typing import Any

import numpy as np
from jax import lax

# Up to here, a count of half turns times `_PI_HEAD` is exact in float64.
_MAX_ANGLE = 2.0**20
_PI_HEAD = math.floor(math.pi * 2**30) / 2**30
# The sine of the float nearest to pi is what that float lacks.
_PI_TAIL = (math.pi - _PI_HEAD) + math.sin(math.pi)
# Within a quarter turn, the next term of the series is under 1e-9.
_SERIES = [(-1) ** n / math.factorial(2 * n + 1) for n in reversed(range(7))]


def wave(cosine: bool, x: Any) -> Any:
    huge = lax.reduce_max((abs(x) > _MAX_ANGLE).astype(x.dtype), range(x.ndim)) > 0
    return lax.cond(huge, lax.cos if cosine else lax.sin, functools.partial(_by_series, cosine), x)


def _by_series(cosine: bool, x: Any) -> Any:
    angle, lag = x.astype(np.float64), 0.5 * cosine
    turns = lax.floor(angle * (1 / math.pi) + (0.5 + lag))
    rest = (angle - (turns - lag) * _PI_HEAD) - (turns - lag) * _PI_TAIL
    square = rest * rest
    sine = rest * functools.reduce(lambda total, term: total * square + term, _SERIES)
    odd = lax.floor(turns * 0.5) != turns * 0.5
    return lax.select(odd, -sine, sine).astype(x.dtype)
