"""Float32 trigonometry as vector code, written in JAX. XLA calls libm for each element.

Each is a series in float64, whose next term is under 1e-9.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from jax import lax

# Up to here, a count of half turns times `_PI_HEAD` is exact in float64.
_MAX_ANGLE = 2.0**20
_PI_HEAD = math.floor(math.pi * 2**30) / 2**30
# The sine of the float nearest to pi is what that float lacks.
_PI_TAIL = (math.pi - _PI_HEAD) + math.sin(math.pi)
# Within a quarter turn.
_SINE = [(-1) ** n / math.factorial(2 * n + 1) for n in reversed(range(7))]
# Within a sixteenth of a turn.
_ARCTANGENT = [(-1) ** n / (2 * n + 1) for n in reversed(range(10))]


def _odd_series(terms: Sequence[float], x: Any) -> Any:
    square = x * x
    return x * functools.reduce(lambda total, term: total * square + term, terms)


def _wave(lag: float, angle: Any) -> Any:
    """The sine, `lag` half turns further on."""
    turns = lax.floor(angle * (1 / math.pi) + (0.5 + lag))
    value = _odd_series(_SINE, (angle - (turns - lag) * _PI_HEAD) - (turns - lag) * _PI_TAIL)
    return lax.select(lax.floor(turns * 0.5) != turns * 0.5, -value, value)


def _unless_huge(native: Callable[[Any], Any], series: Callable[[Any], Any], x: Any) -> Any:
    huge = lax.reduce_max((abs(x) > _MAX_ANGLE).astype(x.dtype), range(x.ndim)) > 0
    return lax.cond(huge, native, lambda x: series(x.astype(np.float64)).astype(x.dtype), x)


sine = functools.partial(_unless_huge, lax.sin, functools.partial(_wave, 0))
cosine = functools.partial(_unless_huge, lax.cos, functools.partial(_wave, 0.5))
tangent = functools.partial(_unless_huge, lax.tan, lambda x: _wave(0, x) / _wave(0.5, x))


def arctangent(y: Any, x: Any) -> Any:
    rise, run = abs(y).astype(np.float64), abs(x).astype(np.float64)
    # Two zeros, or two infinities, have no ratio.
    slope = lax.select(rise == run, lax.sign(rise), lax.min(rise, run) / lax.max(rise, run))
    steep = slope > math.tan(math.pi / 8)
    rest = _odd_series(_ARCTANGENT, lax.select(steep, (slope - 1) / (slope + 1), slope))
    angle = lax.select(steep, math.pi / 4 + rest, rest)
    angle = lax.select(rise > run, math.pi / 2 - angle, angle)
    angle = lax.select(_sign_bit(x), math.pi - angle, angle).astype(y.dtype)
    return lax.select(_sign_bit(y), -angle, angle)


def _sign_bit(x: Any) -> Any:
    return lax.bitcast_convert_type(x, np.int32) < 0
