"""Random ops that draw inside the program, as a hash of a key and each element's position."""

import math
from collections.abc import Sequence
from typing import Any

import torch

from opaque_backend.graph.array import TRACE, Array, Unlowerable, binary, iota, unary, where
from opaque_backend.graph.rules.registry import aten, rule

_GOLDEN_RATIO = 0x9E3779B97F4A7C15
_SIGNIFICAND_BITS = {torch.bfloat16: 8, torch.float16: 11, torch.float32: 24, torch.float64: 53}


def _high_bits(x: Array, count: int) -> Array:
    return binary("shift_right", x, 64 - count) & (2**count - 1)


def _mixed(x: Array) -> Array:
    """SplitMix64's output function."""
    x = (x ^ _high_bits(x, 34)) * 0xBF58476D1CE4E5B9
    x = (x ^ _high_bits(x, 37)) * 0x94D049BB133111EB
    return x ^ _high_bits(x, 33)


def _bits(shape: Sequence[Any], count: int) -> Array:
    trace = TRACE.get()
    if trace.random_key is None:
        raise Unlowerable("it draws from torch's generator")
    key = trace.random_key = _mixed(trace.random_key + _GOLDEN_RATIO)
    positions = iota([math.prod(shape)], 0).reshape(shape)
    return _high_bits(_mixed(key + (positions + 1) * _GOLDEN_RATIO), count)


@rule(aten.rand.default)
def uniform(shape: Sequence[Any], *, dtype: Any = None, **_: Any) -> Array:
    dtype = dtype or torch.get_default_dtype()
    if dtype not in _SIGNIFICAND_BITS:
        raise Unlowerable(f"it draws {dtype}")
    return _bits(shape, _SIGNIFICAND_BITS[dtype]).to(dtype) * 2.0 ** -_SIGNIFICAND_BITS[dtype]


@rule(aten.randn.default)
def normal(shape: Sequence[Any], *, dtype: Any = None, **_: Any) -> Array:
    dtype = dtype or torch.get_default_dtype()
    radius, angle = (uniform(shape, dtype=torch.promote_types(dtype, torch.float32)) for _ in "ra")
    radius = unary("sqrt", -2 * unary("log1p", -radius))
    return (radius * unary("cos", angle * (2 * math.pi))).to(dtype)


@rule(aten.randint.low)
def integers(low: int, high: int, shape: Sequence[Any], *, dtype: Any = None, **_: Any) -> Array:
    if high - low > 2**40:
        raise Unlowerable("its range is too wide to draw evenly from 63 bits")
    return (binary("rem", _bits(shape, 63), high - low) + low).to(dtype or torch.int64)


@rule(aten.randint.default)
def integers_below(high: int, shape: Sequence[Any], **options: Any) -> Array:
    return integers(0, high, shape, **options)


rule(aten.rand_like.default)(lambda x, dtype=None, **_: uniform(x.shape, dtype=dtype or x.dtype))
rule(aten.randn_like.default)(lambda x, dtype=None, **_: normal(x.shape, dtype=dtype or x.dtype))


@rule(aten.uniform.default)
def uniform_between(x: Array, low: float = 0, high: float = 1, **_: Any) -> Array:
    return uniform(x.shape, dtype=x.dtype) * (high - low) + low


@rule(aten.normal_functional.default)
def normal_around(x: Array, mean: float = 0, deviation: float = 1, **_: Any) -> Array:
    return normal(x.shape, dtype=x.dtype) * deviation + mean


@rule(aten.bernoulli.p)
def bernoulli(x: Array, probability: float, **_: Any) -> Array:
    return (_bits(x.shape, 31) < round(probability * 2**31)).to(x.dtype)


@rule(aten.native_dropout.default)
def dropout(x: Array, probability: float, train: bool | None) -> Any:
    if train is False:
        return NotImplemented
    kept = bernoulli(x.to(torch.bool), 1 - probability)
    scale = 0 if probability == 1 else 1 / (1 - probability)
    return where(kept, x * scale, x * 0), kept
